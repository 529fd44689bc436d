//! The first step of every sum with barriers: bringing the addends within reach.

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::collective::{
    Addends, EntryBarrier, Order, PeerPtrs, Reduction, Shards, Side,
};
use warpweld_kernels::matrix::Matrix;

use super::call::Call;
use super::chain::{BarrierConfig, Launcher, Moves, Whose};
use super::places::{Adjust, Area, LINE_BYTES, Symmetric, callers, local, staged};
use crate::Result;
use crate::comm::options::Accumulation;

/// Which cells a rank sums.
#[derive(Clone, Copy)]
pub(crate) enum Share {
    Everything,
    Part(Shards),
}

impl Launcher<'_> {
    /// Makes the ranks' inputs readable for those who sum them, at their places in the whole matrix.
    /// Also gives the barrier that the kernel which does must first pass.
    pub fn offer(
        &self,
        call: &Call,
        input: Option<Symmetric>,
        share: Share,
    ) -> Result<(Addends, EntryBarrier)> {
        let state = self.state;
        let addends = |copies: PeerPtrs, own: Matrix| Addends {
            copies: if state.load_reduce.is_some() { copies } else { copies.unicast() },
            own,
            reduction: match state.load_reduce {
                Some(Accumulation::Element) => Reduction::IN_ELEMENT_TYPE,
                _ => Reduction::IN_F32,
            },
            holders: Divisor::new(1),
        };
        if let Some(input) = input {
            return Ok((addends(input.copies, Matrix::zeroed()), EntryBarrier::AFTER_OWN_STORES));
        }
        let (cells, whose, order) = match share {
            Share::Everything => {
                (Shards::all(call.rows.shape.total_packs()), Whose::Own, Order::ALONE)
            }
            Share::Part(cells) => (cells, Whose::All, Order::PACKED),
        };
        let (row_bytes, bytes) =
            (call.row_bytes(), |cells: u32| i64::from(cells) * call.pack_bytes() as i64);
        let [start, packed] =
            [Order::WHOLE, order].map(|order| bytes(cells.start(self.rank(), order)));
        let (from, each) =
            (callers(local(call.input), call.exact_row_bytes()), bytes(cells.longest()));
        if state.load_reduce.is_some()
            || each * i64::from(self.world()) > self.config.layout.area as i64
        {
            let to = staged(self.own_area(Area::Next, row_bytes), order);
            let (exit, entry) = self.between(call, EntryBarrier::AFTER_OWN_STORES);
            self.copy(
                BarrierConfig { exit, ..BarrierConfig::NONE },
                whose,
                call.moves(cells, from, to),
            )?;
            let copies = self.areas(Area::Last, row_bytes).moved(packed - start);
            return Ok((addends(copies, Matrix::zeroed()), entry));
        }
        let inboxes = self.areas(Area::Next, row_bytes).moved(each * i64::from(self.rank()));
        let (to, whose) = match share {
            Share::Everything => (inboxes.to_ranks(self.world() - 1), Whose::Own),
            Share::Part(_) => (inboxes.unicast(), Whose::Peers),
        };
        let (exit, entry) = self.between(call, EntryBarrier::AFTER_PUSHES);
        self.copy(
            BarrierConfig { exit, ..BarrierConfig::NONE },
            whose,
            call.moves(cells, from, staged(to, Order::ALONE)),
        )?;
        let copies = PeerPtrs { step: each as u64, ..self.own_area(Area::Last, row_bytes) };
        Ok((addends(copies.moved(-start), call.input), entry))
    }
}

impl Call {
    /// Of `cells` of its matrices.
    pub fn moves(&self, cells: Shards, from: Side, to: Side) -> Moves {
        let lines = (self.pack_bytes() / LINE_BYTES) as u32;
        let row_lines = self.rows.shape.packs * lines;
        Moves::of_lines(cells.times(lines), self.exact_row_bytes(), row_lines, from, to)
    }
}
