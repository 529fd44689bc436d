//! The extent of a matrix, and how the grid's threads share its rows.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::thread;

use crate::element::PACK;
use crate::matrix::PackCoord;

/// The extent of a matrix, and the size of a row group.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Shape {
    /// The number of rows. A grid has no more row groups than that.
    pub rows: u32,
    /// The number of elements in a row's last pack.
    pub tail: u32,
    /// The number of packs in a row. The last pack may be ragged.
    pub packs: u32,
    /// How many packs, from the start of a row, every matrix can move with vector accesses.
    pub whole_packs: u32,
    /// A row group has `1 << log2_group_ctas` CTAs.
    pub log2_group_ctas: u32,
    /// 1 if a thread that holds several packs prefetches the epilogue's inputs for its next row, or if a
    /// tile's thread prefetches its first pack.
    pub prefetches: u32,
}

impl Shape {
    /// The number of packs in the matrix. The host keeps this below 2^31.
    #[cfg_attr(gpu, inline(always))]
    pub fn total_packs(&self) -> u32 {
        self.rows * self.packs
    }

    /// The coordinates of a pack. `all_whole` says that the kernel is only launched on whole, aligned
    /// packs, which removes the code for all others.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn coord(&self, row: u32, pack: u32, all_whole: bool) -> PackCoord {
        let elements = if pack + 1 == self.packs { self.tail } else { PACK as u32 };
        PackCoord {
            row,
            pack,
            constant: 0,
            pack_index: row.wrapping_mul(self.packs).wrapping_add(pack),
            exists: pack < self.packs,
            elementwise: (!all_whole && pack >= self.whole_packs).then_some(elements),
        }
    }

    /// The calling thread's row group.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn group(&self) -> RowGroup {
        let cta = thread::block_idx_x() & ((1 << self.log2_group_ctas) - 1);
        RowGroup {
            first_row: thread::block_idx_x() >> self.log2_group_ctas,
            groups: thread::grid_dim_x() >> self.log2_group_ctas,
            thread: cta * thread::block_dim_x() + thread::thread_idx_x(),
            threads: thread::block_dim_x() << self.log2_group_ctas,
        }
    }
}

/// The CTAs that share a row, as one of their threads sees them.
///
/// At decode sizes, one SM cannot move a row fast enough, so several CTAs take part of it each. If the
/// row needs a sum or a maximum, those CTAs are one cluster. The grid's groups take the rows in turn.
#[derive(Clone, Copy)]
pub(crate) struct RowGroup {
    /// The group's first row, which is also its index in the grid.
    pub first_row: u32,
    /// The number of groups in the grid.
    pub groups: u32,
    /// This thread's index in the group.
    pub thread: u32,
    /// The number of threads in the group.
    pub threads: u32,
}

impl RowGroup {
    /// Visits the group's rows from `row` on.
    #[cfg_attr(gpu, inline(always))]
    pub fn for_rows_from(self, mut row: u32, shape: &Shape, mut visit: impl FnMut(u32)) {
        while row < shape.rows {
            visit(row);
            row += self.groups;
        }
    }

    /// The same group, made to look as if it depended on `row`, which is below 2^31. The compiler would
    /// otherwise hoist every offset of every pack out of the loop over rows, and keep it in a register.
    #[cfg_attr(gpu, inline(always))]
    pub fn not_hoisted(self, row: u32) -> Self {
        Self { thread: self.thread + (row >> 31), ..self }
    }

    /// This thread's pack in the group's `step`th step along a row. It may lie past the row's end.
    #[cfg_attr(gpu, inline(always))]
    pub fn pack(self, step: u32) -> u32 {
        step * self.threads + self.thread
    }

    /// Whether this is the thread that stores the values which a row has only one of.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_leader(self) -> bool {
        self.thread == 0
    }
}
