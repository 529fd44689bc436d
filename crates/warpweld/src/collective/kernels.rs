//! Which kernels serve an element type and a world size.

use warpweld_kernels::collective::AllReduceParams;
use warpweld_kernels::{self as kernels, TWO_SHOT_PACKS};

use crate::element::ElementType;
use crate::{Algorithm, Device, Result};

pub(super) type Kernel = &'static warpweld_simt::entry::Kernel<AllReduceParams>;

/// An algorithm's two kernels.
pub(super) struct Pair {
    /// For aligned rows that a team can keep in registers.
    pub held: Kernel,
    /// How many packs a thread of that one keeps.
    pub held_packs: u32,
    /// For all other rows.
    pub streamed: Kernel,
}

pub(super) fn select(element: ElementType, algorithm: Algorithm, world: usize) -> Pair {
    use ElementType::{Bf16, F16, F32};
    if algorithm == Algorithm::TwoShot {
        let (held, streamed) = match element {
            Bf16 => (&kernels::two_shot_bf16, &kernels::two_shot_streamed_bf16),
            F16 => (&kernels::two_shot_f16, &kernels::two_shot_streamed_f16),
            F32 => (&kernels::two_shot_f32, &kernels::two_shot_streamed_f32),
        };
        return Pair { held, held_packs: TWO_SHOT_PACKS as u32, streamed };
    }
    let held = match (element, world) {
        (Bf16, 2) => &kernels::one_shot_2_bf16,
        (Bf16, 4) => &kernels::one_shot_4_bf16,
        (Bf16, 8) => &kernels::one_shot_8_bf16,
        (Bf16, _) => &kernels::one_shot_bf16,
        (F16, 2) => &kernels::one_shot_2_f16,
        (F16, 4) => &kernels::one_shot_4_f16,
        (F16, 8) => &kernels::one_shot_8_f16,
        (F16, _) => &kernels::one_shot_f16,
        (F32, _) => &kernels::one_shot_f32,
    };
    let streamed = match element {
        Bf16 => &kernels::one_shot_streamed_bf16,
        F16 => &kernels::one_shot_streamed_f16,
        F32 => &kernels::one_shot_streamed_f32,
    };
    Pair { held, held_packs: 1, streamed }
}

/// Loads every kernel that a call of this type could choose.
pub(crate) fn prepare(device: &Device, element: ElementType, world: usize) -> Result<()> {
    for algorithm in [Algorithm::LamportOneShot, Algorithm::TwoShot] {
        let pair = select(element, algorithm, world);
        device.prepare(&pair.held.entry)?;
        device.prepare(&pair.streamed.entry)?;
    }
    Ok(())
}
