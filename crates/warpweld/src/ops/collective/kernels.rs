//! Which kernels serve an element type and a world size.

use warpweld_kernels::collective::lamport::LamportParams;
use warpweld_kernels::collective::{SumParams, SumRowsParams};
use warpweld_kernels::element::DType;
use warpweld_kernels::table::{Variant, comm, lamport, reduce};
use warpweld_simt::entry::{Entry, Kernel};

use crate::device::{Function, SharedMemory};
use crate::dtype::ElementType;
use crate::{Device, Result};

/// The kernels of one algorithm that walk rows.
pub(super) struct Walkers<P: 'static> {
    /// For aligned rows that a team can keep in registers.
    pub held: &'static Kernel<P>,
    /// How many packs a thread of that one keeps.
    pub held_packs: u32,
    /// For all other rows.
    pub streamed: &'static Kernel<P>,
}

pub(super) struct Family {
    pub one_shot: Walkers<LamportParams>,
    /// For 2, 4 and 8 ranks, and no format with blocks.
    one_shot_for: [Option<&'static Kernel<LamportParams>>; 3],
    pub two_shot: Walkers<LamportParams>,
    pub sum: &'static Kernel<SumParams>,
    pub few_rows: Walkers<SumRowsParams>,
    pub many_rows: Walkers<SumRowsParams>,
    pub quantized_rows: Walkers<SumRowsParams>,
}

impl<P> Walkers<P> {
    const fn new(resident: &Variant<P>, multi_pass: &Variant<P>, dtype: DType) -> Self {
        Self {
            held: resident.of(dtype),
            held_packs: resident.packs,
            streamed: multi_pass.of(dtype),
        }
    }
}

impl Family {
    const fn new(dtype: DType) -> Self {
        use lamport::{one_shot_tp2, one_shot_tp4, one_shot_tp8};
        Self {
            one_shot: Walkers::new(&lamport::one_shot, &lamport::one_shot_multi_pass, dtype),
            one_shot_for: [
                one_shot_tp2.get(dtype),
                one_shot_tp4.get(dtype),
                one_shot_tp8.get(dtype),
            ],
            two_shot: Walkers::new(&lamport::two_shot, &lamport::two_shot_multi_pass, dtype),
            sum: reduce::plain.of(dtype),
            few_rows: Walkers::new(&reduce::few_rows, &reduce::multi_pass, dtype),
            many_rows: Walkers::new(&reduce::many_rows, &reduce::multi_pass, dtype),
            quantized_rows: Walkers::new(&reduce::quantized, &reduce::multi_pass, dtype),
        }
    }

    pub fn of(element: ElementType) -> &'static Self {
        match element {
            ElementType::Bf16 => const { &Self::new(DType::Bf16) },
            ElementType::F16 => const { &Self::new(DType::F16) },
            ElementType::F32 => const { &Self::new(DType::F32) },
        }
    }

    /// The one-shot that is fastest for this many ranks. It lacks some formats.
    pub fn fastest_one_shot(&self, world: usize) -> Walkers<LamportParams> {
        let own = [2, 4, 8].iter().position(|&ranks| ranks == world);
        let held = own.and_then(|index| self.one_shot_for[index]).unwrap_or(self.one_shot.held);
        Walkers { held, ..self.one_shot }
    }
}

pub(super) fn load<'a>(device: &'a Device, entry: &Entry) -> Result<&'a Function> {
    device.prepare_with(entry, SharedMemory::Most)
}

/// Every kernel that a call of this type could choose.
pub(super) fn all(element: ElementType, world: usize) -> [&'static Entry; 11] {
    let family @ Family { one_shot, two_shot, sum, few_rows, many_rows, .. } = Family::of(element);
    [
        &family.quantized_rows.held.entry,
        &many_rows.held.entry,
        &many_rows.streamed.entry,
        &few_rows.held.entry,
        &one_shot.streamed.entry,
        &one_shot.held.entry,
        &two_shot.streamed.entry,
        &two_shot.held.entry,
        &sum.entry,
        &comm::copy_shards.entry,
        &family.fastest_one_shot(world).held.entry,
    ]
}

pub(super) fn prepare(device: &Device, element: ElementType, world: usize) -> Result<()> {
    all(element, world).into_iter().try_for_each(|entry| load(device, entry).map(drop))
}
