//! Walks a matrix row by row, from a source through the epilogue to the outputs.
//!
//! A *team* of blocks shares each row, and the grid's teams take rows in turn. If a row needs a
//! sum or a maximum, its team is one cluster. Work that needs neither goes by [`Tiles`].

mod held;
mod reduce;
mod streamed;
mod tiled;

pub use held::RegisterResident;
pub(crate) use reduce::butterfly_sum;
pub use reduce::{Reducer, shared_bytes};
pub use streamed::MultiPass;
pub use tiled::{Elementwise, Tiles};

use bytemuck::{Pod, Zeroable};
use warpweld_simt::thread;
use warpweld_simt::warp::WARP_SIZE;

use crate::element::{Element, PACK};
use crate::matrix::{Matrix, PackCoord};
use crate::norm::Epilogue;
use crate::quant::Quantized;

/// Where the packs of `s` come from. A walk takes each slot through these steps, in this order.
///
/// The steps are apart so that a walk can start all its loads before it uses any: a thread stalls
/// at a value's first use, and each stall in a row costs a trip to the cache.
///
/// # Safety
/// Each method needs a slot that is this thread's, and the steps before it to have been taken.
#[allow(clippy::missing_safety_doc)]
pub trait Source<T: Element> {
    /// Whether [`Self::publish`] does anything.
    const PUBLISHES: bool = false;

    /// Starts loading the part of a pack that this GPU already has. It may be repeated, and
    /// gives zeros for a slot that does not exist.
    unsafe fn fetch(&self, at: PackCoord) -> T::Pack;

    /// Starts loading what the later steps need. The whole grid calls it, once.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {}

    /// Gives the fetched part to whoever else needs it.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn publish(&self, _at: PackCoord, _fetched: T::Pack) {}

    /// The whole grid calls this once, when each thread has published all its slots. The walk ends here
    /// if that gives false.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn published(&self) -> bool {
        true
    }

    /// Makes the pack, waiting for other GPUs if need be. It may be repeated.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn complete(&self, _at: PackCoord, fetched: T::Pack) -> T::Pack {
        fetched
    }

    /// What a row's walk calls in its place, for slots that need not exist. A source that has more to
    /// load can then start all its loads together.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn complete_all<const N: usize>(
        &self,
        at: [PackCoord; N],
        mut packs: [T::Pack; N],
    ) -> [T::Pack; N] {
        for i in 0..N {
            if at[i].exists {
                // SAFETY: the caller's duty.
                packs[i] = unsafe { self.complete(at[i], packs[i]) };
            }
        }
        packs
    }

    /// Waits until all ranks are known to have made the same call, or it has failed. The whole block calls
    /// this before it stores anything of a source that publishes, and it is a block barrier.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn confirm(&self) {}

    /// A completed pack, or NaN if the call is known to have failed.
    #[cfg_attr(gpu, inline(always))]
    fn or_nan(&self, pack: T::Pack) -> T::Pack {
        pack
    }

    /// Says that the pack will not be asked for again.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn release(&self, _at: PackCoord) {}

    /// Gives `y` to whoever else needs it, for those of the slots that exist.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn share<const N: usize>(&self, _at: [PackCoord; N], _y: [T::Pack; N]) {}
}

/// How a thread goes through its share of the rows.
pub trait RowSchedule {
    /// Whether the kernel is only launched on whole, aligned packs.
    const WHOLE_PACKS: bool;

    /// Computes and stores every output.
    ///
    /// # Safety
    /// The whole grid calls this, after the kernel before has finished, with a new reducer.
    /// Every matrix has the shape, and the launch suits this walk.
    unsafe fn run<T: Element, S: Source<T>>(rows: &RowParams, source: S, reducer: Reducer);

    /// Does only the row that has this team's number, from a source that publishes nothing.
    ///
    /// # Safety
    /// As for [`Self::run`], except that only this team need call it.
    unsafe fn run_one<T: Element, S: Source<T>>(rows: &RowParams, source: S, reducer: Reducer);
}

/// Everything that happens to a row after its source.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RowParams {
    /// The shape of every matrix, and who works on what.
    pub shape: Shape,
    /// Makes `y`.
    pub epilogue: Epilogue,
    /// Receives `y`, if given.
    pub plain: Matrix,
    /// Receives `y` quantized.
    pub quantized: Quantized,
}

impl RowParams {
    /// Whether a row needs a value that depends on all of it.
    #[cfg_attr(gpu, inline(always))]
    pub fn reduces(&self) -> bool {
        self.epilogue.normalises() || self.quantized.needs_amax()
    }

    /// Whether a thread takes its pack to the quantizer. Lanes that share a scale all have to, even
    /// those past the row's end.
    #[cfg_attr(gpu, inline(always))]
    fn quantizes(&self, at: PackCoord) -> bool {
        let in_step = self.quantized.blocking.spans_lanes();
        if in_step { at.pack / WARP_SIZE * WARP_SIZE < self.shape.packs } else { at.exists }
    }
}

/// What the host asks of the parameters, so that it keeps no list of the operands itself.
impl RowParams {
    /// Whether the values are quantized.
    #[inline]
    pub fn stores_codes(&self) -> bool {
        self.quantized.codes.is_given()
    }

    /// Whether the input is stored as it is, to `plain`, and nothing else happens.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.epilogue.is_identity() && !self.stores_codes()
    }

    /// Whether a row needs a sum, which takes shared memory in proportion to the row's length.
    #[inline]
    pub fn sums_rows(&self) -> bool {
        self.epilogue.normalises() || self.quantized.sums_rows()
    }

    /// Whether a row can be cut into parts that are launched separately.
    #[inline]
    pub fn can_split_rows(&self) -> bool {
        !(self.epilogue.normalises() || self.stores_codes())
    }

    /// The outputs that have the input's type and shape. Each may be missing.
    #[inline]
    pub fn outputs(&self) -> [Matrix; 2] {
        [self.plain, self.epilogue.residual_out]
    }

    /// The same work on `count` rows from `first` on.
    #[inline]
    pub fn on_rows(&self, first: u32, count: u32) -> Self {
        Self {
            shape: Shape { rows: count, ..self.shape },
            epilogue: self.epilogue.shifted(first, 0),
            plain: self.plain.shifted(first, 0),
            quantized: self.quantized.starting_at_row(first),
        }
    }

    /// The same work on the part of each row that starts `bytes` along, and has this `shape`. It needs
    /// [`Self::can_split_rows`].
    #[inline]
    pub fn on_columns(&self, bytes: usize, shape: Shape) -> Self {
        let (epilogue, plain) = (self.epilogue.shifted(0, bytes), self.plain.shifted(0, bytes));
        Self { shape, epilogue, plain, quantized: self.quantized }
    }

    /// The same work, but storing nothing except the largest finite magnitude of `y`, to which it raises
    /// the quantized tensor's scale.
    #[inline]
    pub fn measuring(&self) -> Self {
        let (epilogue, plain) = (self.epilogue.without_outputs(), Matrix::zeroed());
        Self { shape: self.shape, epilogue, plain, quantized: self.quantized.measuring() }
    }
}

/// The extent of a matrix, and the size of a team.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Shape {
    /// Rows. There are at least as many as teams.
    pub rows: u32,
    /// Elements in a row's last pack.
    pub tail: u32,
    /// Packs in a row, the last of which may be ragged.
    pub packs: u32,
    /// How many of them, from the first, every matrix can move in wide accesses.
    pub whole_packs: u32,
    /// A team has `1 << log2_group_ctas` blocks.
    pub log2_group_ctas: u32,
    /// 1 if a thread that holds several packs asks early for its next row's residual.
    pub prefetches: u32,
}

impl Shape {
    /// Packs in the matrix. The host keeps this below 2^31.
    #[cfg_attr(gpu, inline(always))]
    pub fn total_packs(&self) -> u32 {
        self.rows * self.packs
    }

    /// A pack's slot, as walk `W` would reach it.
    #[cfg_attr(gpu, inline(always))]
    pub fn slot<W: RowSchedule>(&self, row: u32, pack: u32) -> PackCoord {
        self.slot_if_whole(row, pack, W::WHOLE_PACKS)
    }

    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn slot_if_whole(&self, row: u32, pack: u32, all_whole: bool) -> PackCoord {
        let elements = if pack + 1 == self.packs { self.tail } else { PACK as u32 };
        PackCoord {
            row,
            pack,
            pack_index: row.wrapping_mul(self.packs).wrapping_add(pack),
            exists: pack < self.packs,
            elementwise: (!all_whole && pack >= self.whole_packs).then_some(elements),
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn group(&self) -> RowGroup {
        let block = thread::block_idx_x() & ((1 << self.log2_group_ctas) - 1);
        RowGroup {
            first_row: thread::block_idx_x() >> self.log2_group_ctas,
            groups: thread::grid_dim_x() >> self.log2_group_ctas,
            member: block * thread::block_dim_x() + thread::thread_idx_x(),
            members: thread::block_dim_x() << self.log2_group_ctas,
        }
    }
}

/// A thread's team, and its place there.
#[derive(Clone, Copy)]
struct RowGroup {
    first_row: u32,
    groups: u32,
    member: u32,
    members: u32,
}

impl RowGroup {
    /// Visits the team's rows from `row` on.
    #[cfg_attr(gpu, inline(always))]
    fn for_rows_from(self, mut row: u32, shape: &Shape, mut visit: impl FnMut(u32)) {
        while row < shape.rows {
            visit(row);
            row += self.groups;
        }
    }

    /// The same, but seeming to depend on the row, which is below 2^31. The compiler would otherwise
    /// keep every offset of every pack in a register from one row to the next.
    #[cfg_attr(gpu, inline(always))]
    fn anew(self, row: u32) -> Self {
        Self { member: self.member + (row >> 31), ..self }
    }

    /// This thread's pack when the team takes its `turn`th step along a row. It may be past the end.
    #[cfg_attr(gpu, inline(always))]
    fn pack(self, turn: u32) -> u32 {
        turn * self.members + self.member
    }
}
