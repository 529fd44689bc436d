//! The kernel that moves ranks' parts bit for bit: it scatters, broadcasts, fetches and unpacks.
//! With nothing to move it is a barrier.

use core::cmp::Ordering;

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::warp::{WARP_SIZE, lane_id};
use warpweld_simt::{hint, multimem, thread};

use super::copies::Located;
use super::{Barriers, DeviceComm, LIST_BYTES, Order, Outputs, PeerPtrs, Shards};
use crate::batch::Divisor;
use crate::matrix::Matrix;
use crate::quant::{Padding, ScaleGrid};

const LINE_BYTES: u32 = size_of::<Line>() as u32;
/// Loads that a thread has in flight.
const LINES: usize = 4;
/// Lines of one part that a warp moves at once.
pub const CHUNK: u32 = LINES as u32 * WARP_SIZE;

/// The only argument of [`copy`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CopyParams {
    /// The group.
    pub link: DeviceComm,
    /// Around the work.
    pub barriers: Barriers,
    /// How many ranks' parts are moved.
    pub ranks: Divisor,
    /// They start this many places after the next rank.
    pub first_step: u32,
    /// The rows of a matrix.
    pub lines: LineMove,
    /// Their scales.
    pub scales: ScaleMove,
    /// The scales to zero.
    pub padding: Padding,
    /// All of the call's, in case it fails.
    pub outputs: Outputs,
}

/// One end of a [`LineMove`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Side {
    /// A part is in the copy of its rank, unless these have a fan-out.
    pub copies: PeerPtrs,
    /// Where in the copy.
    pub order: Order,
    /// How many lines of a row, from the first, are whole and aligned.
    pub whole_lines: u32,
}

/// Moves rows of bytes in lines.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct LineMove {
    /// In lines.
    pub parts: Shards,
    /// Read.
    pub from: Side,
    /// Written.
    pub to: Side,
    /// Lines in a row.
    pub row_lines: Divisor,
    /// How many of them the row fills.
    pub full_lines: u32,
    /// Bytes in the line after those. Any further line has none.
    pub tail: u32,
    /// Unused.
    pub padding: u32,
}

/// Moves scales between their layout and the workspace, where they are packed into words.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScaleMove {
    /// In words.
    pub parts: Shards,
    /// The caller's.
    pub grid: ScaleGrid,
    /// Written if they have a fan-out, and else read.
    pub packed: PeerPtrs,
    /// Words in a row.
    pub row_words: Divisor,
    /// Scales in a row.
    pub columns: u32,
}

/// # Safety
/// The parameters describe live memory of their shape, and a block has three times [`LIST_BYTES`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn copy(params: &CopyParams) {
    // SAFETY: the caller's duty.
    unsafe {
        let CopyParams { link, lines, scales, .. } = params;
        let (mut sources, mut targets) =
            (lines.from.copies.list(link, 0), lines.to.copies.list(link, LIST_BYTES));
        let mut words = scales.packed.list(link, 2 * LIST_BYTES);
        let mut passage = params.barriers.approach(link);
        passage.enter();
        if passage.healthy {
            sources.open(&passage);
            targets.open(&passage);
            params.move_lines(sources, targets);
            words.open(&passage);
            params.move_scales(words);
            params.padding.clear_with_whole_grid(&params.scales.grid);
        }
        passage.leave(&params.outputs);
    }
}

impl CopyParams {
    /// Gives this thread a rank, and the first unit of a `chunk` of its part, until all are done.
    /// Warps take the ranks in turn, which keeps every link busy.
    #[cfg_attr(gpu, inline(always))]
    fn for_chunks(&self, parts: &Shards, chunk: u32, mut visit: impl FnMut(u32, u32)) {
        let chunks = parts.longest().div_ceil(chunk) * self.ranks.value();
        let mut next = thread::index_1d() / WARP_SIZE;
        while next < chunks {
            hint::no_unroll();
            let (turn, step) = self.ranks.split(next);
            visit(self.link.rank_after(self.first_step + step), turn * chunk + lane_id());
            next += thread::num_threads() / WARP_SIZE;
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn move_lines(&self, sources: Located<'_>, targets: Located<'_>) {
        let lines @ LineMove { parts, from, to, row_lines, .. } = &self.lines;
        let place =
            |side: &Side, rank, index| row_lines.split(parts.start(rank, side.order) + index);
        let all_whole = from.whole_lines.min(to.whole_lines) == row_lines.value();
        // SAFETY: the caller's duty. Only lines inside a part are touched.
        self.for_chunks(parts, CHUNK, |rank, first| unsafe {
            let index = |i: usize| first + i as u32 * WARP_SIZE;
            let (source, len) = (sources.of(rank), parts.len(rank));
            let multicast = targets.multicast();
            let for_targets = |visit: &mut dyn FnMut(Matrix)| match to.copies.fan_out {
                0 => visit(targets.of(rank)),
                _ => targets.for_each(visit),
            };
            let ends_whole = || {
                let last = place(from, rank, index(LINES - 1));
                let whole = from.whole_lines.min(to.whole_lines);
                last.0 == 0 && last.1 < whole && place(to, rank, index(LINES - 1)) < (0, whole)
            };
            if all_whole || ends_whole() {
                let (mut bits, mut at) = ([[0; 4]; LINES], [(0, 0); LINES]);
                for i in 0..LINES {
                    bits[i] = address(source, place(from, rank, index(i))).load_if(index(i) < len);
                    at[i] = place(to, rank, index(i));
                }
                match multicast {
                    Some(view) => (0..LINES).filter(|&i| index(i) < len).for_each(|i| {
                        multimem::store_line(address(view, at[i]), bits[i]);
                    }),
                    None => for_targets(&mut |target| {
                        for i in 0..LINES {
                            if index(i) < len {
                                address(target, at[i]).store(bits[i]);
                            }
                        }
                    }),
                }
                return;
            }
            let mut index = first;
            while index < len.min(first + CHUNK) {
                hint::no_unroll();
                let bits = lines.load(source, place(from, rank, index));
                let at = place(to, rank, index);
                match multicast.filter(|_| at.1 < to.whole_lines) {
                    Some(view) => multimem::store_line(address(view, at), bits),
                    None => for_targets(&mut |target| lines.store(target, at, bits)),
                }
                index += WARP_SIZE;
            }
        });
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn move_scales(&self, words: Located<'_>) {
        let ScaleMove { parts, grid, packed, row_words, columns } = &self.scales;
        let per_word = if grid.scale_bytes == 1 { 4 } else { 1 };
        // SAFETY: the caller's duty. Only words inside a part, and columns of the grid, are touched.
        self.for_chunks(parts, WARP_SIZE, |rank, index| unsafe {
            if index >= parts.len(rank) {
                return;
            }
            let (row, word) = row_words.split(parts.start(rank, Order::WHOLE) + index);
            let at =
                |copy: Matrix| copy.base.cast::<u32>().at(parts.start(rank, Order::PACKED) + index);
            let scale = |i: u32| {
                let column = word * per_word + i;
                (i < per_word && column < *columns).then(|| grid.column(grid.row(row), column))
            };
            if packed.fan_out == 0 {
                let bits = at(words.of(rank)).load();
                for i in 0..4 {
                    if let Some(to) = scale(i) {
                        grid.store(to, bits >> (8 * i));
                    }
                }
                return;
            }
            let mut bits = 0;
            for i in 0..4 {
                bits |= scale(i).map_or(0, |from| grid.load(from)) << (8 * i);
            }
            match words.multicast() {
                Some(view) => multimem::store_word(at(view), bits),
                None => words.for_each(|copy| at(copy).store(bits)),
            }
        });
    }
}

#[cfg_attr(gpu, inline(always))]
fn address(matrix: Matrix, (row, line): (u32, u32)) -> DevPtr<Line> {
    matrix.base.offset::<Line>(u64::from(row) * matrix.row_bytes).at(line)
}

impl LineMove {
    #[cfg_attr(gpu, inline(always))]
    fn bytes(&self, line: u32) -> u32 {
        match line.cmp(&self.full_lines) {
            Ordering::Less => LINE_BYTES,
            Ordering::Equal => self.tail,
            Ordering::Greater => 0,
        }
    }

    /// # Safety
    /// The matrix has this line. Bytes past the row's end are given as 0.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, source: Matrix, at: (u32, u32)) -> Line {
        let (from, mut bytes) = (address(source, at), [0u8; LINE_BYTES as usize]);
        // SAFETY: the caller's duty.
        unsafe {
            if at.1 < self.from.whole_lines {
                return from.load();
            }
            for i in 0..LINE_BYTES {
                if i < self.bytes(at.1) {
                    bytes[i as usize] = from.cast::<u8>().at(i).load();
                }
            }
        }
        cast(bytes)
    }

    /// # Safety
    /// The matrix has this line.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store(&self, target: Matrix, at: (u32, u32), bits: Line) {
        let (to, bytes): (_, [u8; LINE_BYTES as usize]) = (address(target, at), cast(bits));
        // SAFETY: the caller's duty.
        unsafe {
            if at.1 < self.to.whole_lines {
                return to.store(bits);
            }
            for i in 0..LINE_BYTES {
                if i < self.bytes(at.1) {
                    to.cast::<u8>().at(i).store(bytes[i as usize]);
                }
            }
        }
    }
}
