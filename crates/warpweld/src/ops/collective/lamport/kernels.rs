//! The Lamport kernels for each element type.

use warpweld_kernels::collective::lamport::{GeneralParams, LamportParams};
use warpweld_kernels::element::DType;
use warpweld_kernels::table::lamport;
use warpweld_simt::entry::{Entry, Kernel};

use crate::dtype::ElementType;
use crate::ops::collective::kernels::{RowKernels, entry};

/// The Lamport kernels that are compiled for one number of ranks, on aligned rows and the formats that engines
/// decode with. `f32` has none.
#[derive(Clone, Copy, Default)]
pub(in crate::ops::collective) struct FixedWorld {
    /// The one-shot with the residual and RMSNorm.
    pub one_shot: Option<&'static Kernel<LamportParams>>,
    /// The two-shot with the same.
    pub two_shot: Option<&'static Kernel<LamportParams>>,
    /// The one-shot with every step of the epilogue.
    pub all_steps_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The same with the MoE finalize and its usual steps, for bf16. It lacks the formats with blocks.
    pub moe_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The two-shot with every step of the epilogue, for bf16.
    pub all_steps_two_shot: Option<&'static Kernel<GeneralParams>>,
    /// The one-shot for Gemma's steps, for bf16. It waits for a second sum over the row,
    /// which leaves no time for the tests of every other step. With 8 ranks, the exchange hides those.
    pub gemma_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The same for LayerNorm.
    pub layer_norm_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The two-shot for Gemma's steps, for bf16. It skips the tests of every other step. With 8 ranks,
    /// the polls leave it too few registers.
    pub gemma_two_shot: Option<&'static Kernel<GeneralParams>>,
    /// The same for LayerNorm.
    pub layer_norm_two_shot: Option<&'static Kernel<GeneralParams>>,
    /// The same for a residual in `f32`.
    pub wide_residual_two_shot: Option<&'static Kernel<GeneralParams>>,
    /// The same for a bias, a second branch, a scale or a weight bias.
    pub pointwise_two_shot: Option<&'static Kernel<GeneralParams>>,
    /// The one-shot for the sum alone.
    pub plain_one_shot: Option<&'static Kernel<LamportParams>>,
    /// The two-shot for the sum alone. Two ranks have none, because the one-shot is always better there.
    pub plain_two_shot: Option<&'static Kernel<LamportParams>>,
}

/// The Lamport kernels for one element type.
pub(in crate::ops::collective) struct LamportKernels {
    /// The Lamport one-shot for any number of ranks and any format.
    pub one_shot: RowKernels<LamportParams>,
    /// The Lamport kernels that are compiled for 2, 4 and 8 ranks.
    for_world: [FixedWorld; 3],
    /// The Lamport two-shot.
    pub two_shot: RowKernels<LamportParams>,
    /// The Lamport one-shot with every option.
    pub general_one_shot: RowKernels<GeneralParams>,
    /// The Lamport two-shot with every option.
    pub general_two_shot: RowKernels<GeneralParams>,
}

impl LamportKernels {
    const fn new(dtype: DType) -> Self {
        Self {
            one_shot: RowKernels::new(&lamport::one_shot, &lamport::one_shot_multi_pass, dtype),
            for_world: [
                FixedWorld {
                    one_shot: lamport::one_shot_tp2.get(dtype),
                    all_steps_one_shot: lamport::all_steps_one_shot_tp2.get(dtype),
                    gemma_one_shot: lamport::gemma_one_shot_tp2.get(dtype),
                    layer_norm_one_shot: lamport::layer_norm_one_shot_tp2.get(dtype),
                    moe_one_shot: lamport::moe_one_shot_tp2.get(dtype),
                    plain_one_shot: lamport::plain_one_shot_tp2.get(dtype),
                    plain_two_shot: None,
                    two_shot: None,
                    all_steps_two_shot: None,
                    gemma_two_shot: None,
                    layer_norm_two_shot: None,
                    wide_residual_two_shot: None,
                    pointwise_two_shot: None,
                },
                FixedWorld {
                    one_shot: lamport::one_shot_tp4.get(dtype),
                    two_shot: lamport::two_shot_tp4.get(dtype),
                    all_steps_one_shot: lamport::all_steps_one_shot_tp4.get(dtype),
                    gemma_one_shot: lamport::gemma_one_shot_tp4.get(dtype),
                    layer_norm_one_shot: lamport::layer_norm_one_shot_tp4.get(dtype),
                    moe_one_shot: lamport::moe_one_shot_tp4.get(dtype),
                    plain_one_shot: lamport::plain_one_shot_tp4.get(dtype),
                    all_steps_two_shot: lamport::all_steps_two_shot_tp4.get(dtype),
                    gemma_two_shot: lamport::gemma_two_shot_tp4.get(dtype),
                    layer_norm_two_shot: lamport::layer_norm_two_shot_tp4.get(dtype),
                    wide_residual_two_shot: lamport::wide_residual_two_shot_tp4.get(dtype),
                    pointwise_two_shot: lamport::pointwise_two_shot_tp4.get(dtype),
                    plain_two_shot: lamport::plain_two_shot_tp4.get(dtype),
                },
                FixedWorld {
                    one_shot: lamport::one_shot_tp8.get(dtype),
                    two_shot: lamport::two_shot_tp8.get(dtype),
                    all_steps_one_shot: lamport::all_steps_one_shot_tp8.get(dtype),
                    gemma_one_shot: None,
                    layer_norm_one_shot: None,
                    moe_one_shot: lamport::moe_one_shot_tp8.get(dtype),
                    plain_one_shot: lamport::plain_one_shot_tp8.get(dtype),
                    all_steps_two_shot: lamport::all_steps_two_shot_tp8.get(dtype),
                    gemma_two_shot: None,
                    layer_norm_two_shot: None,
                    wide_residual_two_shot: None,
                    pointwise_two_shot: None,
                    plain_two_shot: lamport::plain_two_shot_tp8.get(dtype),
                },
            ],
            two_shot: RowKernels::new(&lamport::two_shot, &lamport::two_shot_multi_pass, dtype),
            general_one_shot: RowKernels::new(
                &lamport::general_one_shot,
                &lamport::general_one_shot_multi_pass,
                dtype,
            ),
            general_two_shot: RowKernels::new(
                &lamport::general_two_shot,
                &lamport::general_two_shot_multi_pass,
                dtype,
            ),
        }
    }

    pub fn of(element: ElementType) -> &'static Self {
        match element {
            ElementType::Bf16 => const { &Self::new(DType::Bf16) },
            ElementType::F16 => const { &Self::new(DType::F16) },
            ElementType::F32 => const { &Self::new(DType::F32) },
        }
    }

    /// The kernels that are compiled for this many ranks, if there are any.
    pub fn for_world(&self, world: usize) -> FixedWorld {
        let index = [2, 4, 8].iter().position(|&ranks| ranks == world);
        index.map_or_else(FixedWorld::default, |index| self.for_world[index])
    }

    /// Every kernel that a call among this many ranks could choose.
    pub fn all(&self, world: usize) -> Vec<&'static Entry> {
        let fixed = self.for_world(world);
        let lists: [&[Option<&'static Entry>]; _] = [
            &self.general_one_shot.entries(),
            &self.general_two_shot.entries(),
            &self.one_shot.entries(),
            &self.two_shot.entries(),
            &[fixed.gemma_two_shot, fixed.layer_norm_two_shot, fixed.wide_residual_two_shot]
                .map(entry),
            &[fixed.gemma_one_shot, fixed.layer_norm_one_shot, fixed.pointwise_two_shot].map(entry),
            &[fixed.one_shot, fixed.two_shot, fixed.plain_one_shot, fixed.plain_two_shot]
                .map(entry),
            &[fixed.all_steps_one_shot, fixed.all_steps_two_shot, fixed.moe_one_shot].map(entry),
        ];
        lists.into_iter().flatten().flatten().copied().collect()
    }
}
