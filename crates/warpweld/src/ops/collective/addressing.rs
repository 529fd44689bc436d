//! Tells a kernel where rows are: in this rank's own memory, in a symmetric buffer, or in a staging area
//! of the workspace. All three are described by a [`PeerPtrs`].

use bytemuck::Zeroable;
use warpweld_kernels::collective::workspace::WORKSPACES;
use warpweld_kernels::collective::{PeerPtrs, Placement, Side};
use warpweld_kernels::matrix::Matrix;
use warpweld_simt::global::{DevPtr, Line};

use super::settings::WorkspaceLayout;
use crate::comm::workspace::Workspace;

/// The bytes of the widest load or store.
pub(super) const LINE_BYTES: usize = size_of::<Line>();

/// A matrix that lies at the same offset in every rank's copy of a symmetric buffer.
#[derive(Clone, Copy)]
pub(super) struct SymmetricMatrix {
    /// The buffer's number, which is the same on all ranks.
    buffer: u64,
    pub ptrs: PeerPtrs,
}

impl SymmetricMatrix {
    /// Finds a matrix of `rows` rows, each `row_bytes` long, if it lies wholly in a symmetric buffer.
    pub fn find(
        workspace: &Workspace,
        matrix: Matrix,
        rows: u32,
        row_bytes: usize,
    ) -> Option<Self> {
        let start = matrix.base.address();
        let end = start + u64::from(rows.saturating_sub(1)) * matrix.row_bytes + row_bytes as u64;
        let (buffer, region) = workspace.regions.find(start..end)?;
        let multicast = region.multicast.filter(|_| workspace.has_multicast());
        let ptrs = PeerPtrs {
            table: DevPtr::new(region.table),
            offsets: [start - region.bytes.start; 2],
            row_bytes: matrix.row_bytes,
            multicast: DevPtr::new(multicast.unwrap_or(0)),
            ..Zeroable::zeroed()
        };
        Some(Self { buffer: *buffer, ptrs })
    }

    /// What all ranks must agree on: whether a matrix is symmetric, and if so, where it lies.
    pub fn signature(matrix: Option<Self>) -> [u64; 3] {
        matrix.map_or([0; 3], |Self { buffer, ptrs }| [buffer, ptrs.offsets[0], ptrs.row_bytes])
    }
}

/// One of the workspace's two staging areas.
///
/// What is written between two barriers is read between the next two. The areas alternate, so a rank
/// that runs ahead never writes the area that another rank still reads. The kernel works out which
/// area is which from its count of barriers, so that graphs replay.
#[derive(Clone, Copy)]
pub(super) enum Area {
    /// The area to write now, which is read after the next barrier.
    Next,
    /// The area to read now, which was written before the last barrier.
    Last,
}

impl Area {
    /// The area in every rank's workspace, as rows of `row_bytes`.
    pub fn on_all_ranks(
        self,
        workspace: &Workspace,
        layout: &WorkspaceLayout,
        row_bytes: usize,
    ) -> PeerPtrs {
        let [even, odd] = layout.areas;
        PeerPtrs {
            table: workspace.device_comm.local.offset(WORKSPACES),
            offsets: match self {
                Self::Next => [odd, even],
                Self::Last => [even, odd],
            },
            row_bytes: row_bytes as u64,
            multicast: workspace.device_comm.multicast,
            ..Zeroable::zeroed()
        }
    }

    /// The area in this rank's workspace alone.
    pub fn on_this_rank(
        self,
        workspace: &Workspace,
        layout: &WorkspaceLayout,
        row_bytes: usize,
    ) -> PeerPtrs {
        let areas = self.on_all_ranks(workspace, layout, row_bytes).unicast();
        PeerPtrs { table: DevPtr::NULL, ..areas }
            .offset_by(workspace.device_comm.local.address() as i64)
    }
}

/// A matrix in this rank's memory. A kernel reaches the same matrix whichever rank it asks for.
pub(super) fn local(matrix: Matrix) -> PeerPtrs {
    PeerPtrs {
        offsets: [matrix.base.address(); 2],
        row_bytes: matrix.row_bytes,
        ..Zeroable::zeroed()
    }
}

/// A tensor of the caller's, with rows of `row_bytes`, as the source or the destination of a copy.
pub(super) fn tensor_side(ptrs: PeerPtrs, row_bytes: usize) -> Side {
    let whole_lines = if ptrs.is_aligned() { (row_bytes / LINE_BYTES) as u32 } else { 0 };
    Side { ptrs, placement: Placement::WHOLE, whole_lines }
}

/// A staging area as the source or the destination of a copy. Its rows are padded to whole lines.
pub(super) fn area_side(ptrs: PeerPtrs, placement: Placement) -> Side {
    Side { ptrs, placement, whole_lines: (ptrs.row_bytes / LINE_BYTES as u64) as u32 }
}

/// Whether two matrices start at the same address, as an input and an output do in place.
pub(super) fn aliases(one: Matrix, other: Matrix) -> bool {
    one.base.address() == other.base.address()
}

/// The host's helpers for [`PeerPtrs`].
pub(super) trait PeerPtrsExt {
    /// Moves every rank's matrix by this many bytes.
    fn offset_by(self, bytes: i64) -> Self;
    /// Keeps a kernel from using the multicast address.
    fn unicast(self) -> Self;
    /// Makes each store go to this many ranks, starting with the next. This rank comes last.
    fn stored_to(self, ranks: u32) -> Self;
    /// Whether every row starts on a line boundary.
    fn is_aligned(&self) -> bool;
}

impl PeerPtrsExt for PeerPtrs {
    fn offset_by(self, bytes: i64) -> Self {
        Self { offsets: self.offsets.map(|offset| offset.wrapping_add_signed(bytes)), ..self }
    }

    fn unicast(self) -> Self {
        Self { multicast: DevPtr::NULL, ..self }
    }

    fn stored_to(self, ranks: u32) -> Self {
        Self { fan_out: ranks, ..self }
    }

    fn is_aligned(&self) -> bool {
        (self.offsets[0] | self.row_bytes).is_multiple_of(LINE_BYTES as u64)
    }
}
