//! Which kernels serve an element type and a world size.

use warpweld_kernels as kernels;
use warpweld_kernels::collective::lamport::LamportParams;
use warpweld_kernels::collective::{SumParams, SumRowsParams};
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

macro_rules! family {
    ($one:ident $one_streamed:ident $two:ident $two_streamed:ident $sum:ident
        $spread:ident $rows:ident $quantized:ident $streamed:ident, $one_for:expr) => {
        Family {
            one_shot: Walkers {
                held: &kernels::$one,
                held_packs: 1,
                streamed: &kernels::$one_streamed,
            },
            one_shot_for: $one_for,
            two_shot: Walkers {
                held: &kernels::$two,
                held_packs: 1,
                streamed: &kernels::$two_streamed,
            },
            sum: &kernels::$sum,
            few_rows: Walkers {
                held: &kernels::$spread,
                held_packs: 1,
                streamed: &kernels::$streamed,
            },
            many_rows: Walkers {
                held: &kernels::$rows,
                held_packs: 2,
                streamed: &kernels::$streamed,
            },
            quantized_rows: Walkers {
                held: &kernels::$quantized,
                held_packs: kernels::quant::kernels::ROW_PACKS as u32,
                streamed: &kernels::$streamed,
            },
        }
    };
}

static BF16: Family = family!(
    lamport_one_bf16 lamport_one_streamed_bf16 lamport_two_bf16 lamport_two_streamed_bf16 sum_bf16
    sum_rows_spread_bf16 sum_rows_bf16 sum_rows_quantized_bf16 sum_rows_streamed_bf16,
    [Some(&kernels::lamport_one_2_bf16), Some(&kernels::lamport_one_4_bf16), Some(&kernels::lamport_one_8_bf16)]
);
static F16: Family = family!(
    lamport_one_f16 lamport_one_streamed_f16 lamport_two_f16 lamport_two_streamed_f16 sum_f16
    sum_rows_spread_f16 sum_rows_f16 sum_rows_quantized_f16 sum_rows_streamed_f16,
    [Some(&kernels::lamport_one_2_f16), Some(&kernels::lamport_one_4_f16), Some(&kernels::lamport_one_8_f16)]
);
static F32: Family = family!(
    lamport_one_f32 lamport_one_streamed_f32 lamport_two_f32 lamport_two_streamed_f32 sum_f32
    sum_rows_spread_f32 sum_rows_f32 sum_rows_quantized_f32 sum_rows_streamed_f32,
    [None; 3]
);

impl Family {
    pub fn of(element: ElementType) -> &'static Self {
        match element {
            ElementType::Bf16 => &BF16,
            ElementType::F16 => &F16,
            ElementType::F32 => &F32,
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
        &kernels::copy_parts.entry,
        &family.fastest_one_shot(world).held.entry,
    ]
}

pub(super) fn prepare(device: &Device, element: ElementType, world: usize) -> Result<()> {
    all(element, world).into_iter().try_for_each(|entry| load(device, entry).map(drop))
}
