//! Describes to a kernel the three places where rows can lie: the caller's own memory, a symmetric
//! buffer, and the workspace's areas.

use bytemuck::Zeroable;
use warpweld_kernels::collective::workspace::WORKSPACES;
use warpweld_kernels::collective::{Order, PeerPtrs, Side};
use warpweld_kernels::matrix::Matrix;
use warpweld_simt::global::{DevPtr, Line};

use super::chain::Launcher;
use crate::comm::workspace::Workspace;

pub(crate) const LINE_BYTES: usize = size_of::<Line>();

/// A matrix that lies at the same place in every rank's copy of a symmetric buffer.
#[derive(Clone, Copy)]
pub(crate) struct Symmetric {
    /// Of the buffer.
    number: u64,
    pub copies: PeerPtrs,
}

impl Symmetric {
    /// What all ranks must agree on, of a matrix that may be symmetric.
    pub fn words(place: Option<Self>) -> [u64; 3] {
        place
            .map_or([0; 3], |Self { number, copies }| [number, copies.offsets[0], copies.row_bytes])
    }
}

/// What is written between two barriers is read between the next two. The areas take turns, so a
/// rank that runs ahead never writes the one that another still reads.
#[derive(Clone, Copy)]
pub(crate) enum Area {
    /// The one to be read after the next barrier.
    Next,
    /// The one written before the last barrier.
    Last,
}

impl Workspace {
    /// Where the matrix lies, if it is wholly in a symmetric buffer.
    pub(crate) fn symmetric(
        &self,
        matrix: Matrix,
        rows: u32,
        row_bytes: usize,
    ) -> Option<Symmetric> {
        let start = matrix.base.address();
        let end = start + u64::from(rows.saturating_sub(1)) * matrix.row_bytes + row_bytes as u64;
        let (number, region) = self.regions.find(start..end)?;
        let copies = PeerPtrs {
            table: DevPtr::new(region.table),
            offsets: [start - region.bytes.start; 2],
            row_bytes: matrix.row_bytes,
            multicast: DevPtr::new(region.multicast.filter(|_| self.has_multicast()).unwrap_or(0)),
            ..Zeroable::zeroed()
        };
        Some(Symmetric { number: *number, copies })
    }
}

impl Launcher<'_> {
    /// An area on every rank.
    pub(crate) fn areas(&self, area: Area, row_bytes: usize) -> PeerPtrs {
        let [even, odd] = self.config.layout.areas;
        PeerPtrs {
            table: self.state.device_comm.local.offset(WORKSPACES),
            offsets: match area {
                Area::Next => [odd, even],
                Area::Last => [even, odd],
            },
            row_bytes: row_bytes as u64,
            multicast: self.state.device_comm.multicast,
            ..Zeroable::zeroed()
        }
    }

    /// An area on this rank.
    pub(crate) fn own_area(&self, area: Area, row_bytes: usize) -> PeerPtrs {
        let copies = self.areas(area, row_bytes).unicast();
        PeerPtrs { table: DevPtr::NULL, ..copies }
            .moved(self.state.device_comm.local.address() as i64)
    }
}

/// One matrix, which stands for every rank's.
pub(crate) fn local(matrix: Matrix) -> PeerPtrs {
    PeerPtrs {
        offsets: [matrix.base.address(); 2],
        row_bytes: matrix.row_bytes,
        ..Zeroable::zeroed()
    }
}

/// The caller's matrix, or its symmetric `copies`, as an end of a move.
pub(crate) fn callers(copies: PeerPtrs, row_bytes: usize) -> Side {
    let whole_lines = if is_aligned(copies) { (row_bytes / LINE_BYTES) as u32 } else { 0 };
    Side { copies, order: Order::WHOLE, whole_lines }
}

/// An area as an end of a move. Its rows are padded to whole lines.
pub(crate) fn staged(copies: PeerPtrs, order: Order) -> Side {
    Side { copies, order, whole_lines: (copies.row_bytes / LINE_BYTES as u64) as u32 }
}

pub(crate) trait Adjust {
    fn moved(self, bytes: i64) -> Self;
    fn unicast(self) -> Self;
    fn to_ranks(self, fan_out: u32) -> Self;
}

impl Adjust for PeerPtrs {
    fn moved(self, bytes: i64) -> Self {
        Self { offsets: self.offsets.map(|offset| offset.wrapping_add_signed(bytes)), ..self }
    }

    fn unicast(self) -> Self {
        Self { multicast: DevPtr::NULL, ..self }
    }

    fn to_ranks(self, fan_out: u32) -> Self {
        Self { fan_out, ..self }
    }
}

/// Whether every row starts at a line.
pub(crate) fn is_aligned(copies: PeerPtrs) -> bool {
    (copies.offsets[0] | copies.row_bytes).is_multiple_of(LINE_BYTES as u64)
}
