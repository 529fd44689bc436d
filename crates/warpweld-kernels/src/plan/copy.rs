//! Copies between a caller's buffer and the padded one that a plan runs on.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::warp::WARP_SIZE;
use warpweld_simt::{hint, thread};

/// Lines that a thread loads before it uses the first.
pub const LINES_IN_FLIGHT: usize = 4;
const LINE_BYTES: u64 = size_of::<Line>() as u64;
/// What a warp moves in one access.
const WARP_BYTES: u64 = WARP_SIZE as u64 * LINE_BYTES;

/// A thread's lines, at one offset in any number of runs. They are a warp's access apart, which
/// keeps their distances constant.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    at: u64,
    /// The bytes from there to the end, as far as they matter.
    left: u32,
}

impl Lines {
    /// Visits this thread's lines between two offsets, if `threads` share them.
    #[cfg_attr(gpu, inline(always))]
    pub fn for_each(
        [start, end]: [u64; 2],
        [thread, threads]: [u32; 2],
        mut visit: impl FnMut(Self),
    ) {
        let (lane, each) = (thread % WARP_SIZE, LINES_IN_FLIGHT as u64 * LINE_BYTES);
        let mut at = start + u64::from(thread - lane) * each + u64::from(lane) * LINE_BYTES;
        while at < end {
            hint::no_unroll();
            visit(Self { at, left: (end - at).min(u32::MAX.into()) as u32 });
            at += u64::from(threads) * each;
        }
    }

    /// The address of a line, and whether it is before the end.
    #[cfg_attr(gpu, inline(always))]
    pub fn line(self, run: DevPtr<u8>, index: usize) -> (DevPtr<Line>, bool) {
        let distance = index as u64 * WARP_BYTES;
        (run.offset::<u8>(self.at).offset(distance), index == 0 || (distance as u32) < self.left)
    }

    /// # Safety
    /// The run is readable between the offsets.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(self, run: DevPtr<u8>) -> [Line; LINES_IN_FLIGHT] {
        let mut lines = [[0; 4]; LINES_IN_FLIGHT];
        for index in 0..LINES_IN_FLIGHT {
            let (from, wanted) = self.line(run, index);
            // SAFETY: the caller's duty.
            lines[index] = unsafe { from.load_if(wanted) };
        }
        lines
    }

    /// # Safety
    /// The run is writable between the offsets.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(self, run: DevPtr<u8>, lines: [Line; LINES_IN_FLIGHT]) {
        for index in 0..LINES_IN_FLIGHT {
            if let (to, true) = self.line(run, index) {
                // SAFETY: the caller's duty.
                unsafe { to.store(lines[index]) };
            }
        }
    }
}

/// Of [`copy_parts`]. Addresses, strides and the length are even.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PlanCopyParams {
    /// The first part to read.
    pub from: DevPtr<u8>,
    /// The first to write.
    pub to: DevPtr<u8>,
    /// Bytes between the starts of those that are read.
    pub from_stride: u64,
    /// The same for those that are written.
    pub to_stride: u64,
    /// The length of each.
    pub bytes: u64,
    /// How many there are.
    pub parts: u64,
}

/// # Safety
/// The parts are live, and none that is written overlaps another.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn copy_parts(params: &PlanCopyParams) {
    let threads = [thread::index_1d(), thread::num_threads()];
    for part in 0..params.parts {
        hint::no_unroll();
        let from = params.from.offset::<u8>(part * params.from_stride);
        let to = params.to.offset::<u8>(part * params.to_stride);
        let aligned = (from.address() | to.address()).is_multiple_of(LINE_BYTES);
        let whole = if aligned { params.bytes / LINE_BYTES * LINE_BYTES } else { 0 };
        // SAFETY: the caller's duty.
        Lines::for_each([0, whole], threads, |lines| unsafe { lines.store(to, lines.load(from)) });
        let mut at = whole + 2 * u64::from(threads[0]);
        while at < params.bytes {
            hint::no_unroll();
            // SAFETY: the caller's duty.
            unsafe { to.offset::<u16>(at).store(from.offset::<u16>(at).load()) };
            at += 2 * u64::from(threads[1]);
        }
    }
}
