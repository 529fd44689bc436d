//! The Lamport algorithms, each of which is one kernel.

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::collective::lamport::{LamportParams, Phases};
use warpweld_kernels::quant::{Blocking, Code, Quantized};
use warpweld_kernels::row::RowParams;

use super::Algorithm;
use super::call::{Call, Room};
use super::chain::Launcher;
use super::heuristics;
use super::kernels::{Family, Walkers};
use crate::Result;

impl Launcher<'_> {
    pub fn lamport_one_shot(&self, call: &Call) -> Result<()> {
        let (family, Quantized { code, blocking, restricts_scales, .. }) =
            (Family::of(call.element), call.rows.quantized);
        let fastest = family.fastest_one_shot(self.world() as usize);
        let simple = (code, blocking, restricts_scales) == (Code::E4M3, Blocking::NONE, 0);
        let walkers = if simple { &fastest } else { &family.one_shot };
        let room = in_slots(call, self.config.layout.one_shot);
        let chain = self.signed([Algorithm::LamportOneShot as u64]);
        call.in_pieces(room, |piece| chain.lamport(walkers, piece, Phases::BOTH))
    }

    pub fn lamport_two_shot(&self, call: &Call) -> Result<()> {
        let room = in_slots(call, self.config.layout.two_shot);
        call.in_pieces(room, |piece| self.two_shot_phases(piece, Phases::BOTH))
    }

    /// The two-shot up to where every rank has sent its sums.
    pub fn lamport_exchange(&self, call: &Call) -> Result<()> {
        let room = in_slots(call, self.config.layout.two_shot);
        if call.bytes() > room.bytes {
            return Err(call.too_large(room, call.tokens()));
        }
        let rows = RowParams { shape: call.rows.shape, ..Zeroable::zeroed() };
        let exchange = Call::plain(call.element, call.columns, call.input, rows);
        self.two_shot_phases(&exchange, Phases::EXCHANGE)
    }

    /// The rest of it.
    pub fn lamport_finish(&self, call: &Call) -> Result<()> {
        let finish = Call { input: Zeroable::zeroed(), ..*call };
        self.two_shot_phases(&finish, Phases::FINISH)
    }

    fn two_shot_phases(&self, call: &Call, phases: Phases) -> Result<()> {
        let chain = self.signed([Algorithm::LamportTwoShot as u64]);
        chain.lamport(&Family::of(call.element).two_shot, call, phases)
    }

    fn lamport(&self, walkers: &Walkers<LamportParams>, call: &Call, phases: Phases) -> Result<()> {
        let mut params = LamportParams {
            link: self.state.device_comm,
            input: call.input,
            slots: self.config.layout.slots,
            signature: self.signature.into(),
            rows: call.rows,
            padding: call.padding,
            sums: self.config.layout.sums,
            world: Divisor::new(self.world()),
            phases,
        };
        let (kernel, config) = heuristics::by_rows(walkers, &mut params.rows, &self.budget);
        self.launch(kernel, config, &params)
    }
}

fn in_slots(call: &Call, bytes: usize) -> Room {
    Room { bytes, row_bytes: call.row_bytes(), in_slots: true }
}
