//! The kernels of the collectives for each element type, from [`warpweld_kernels::table`].

use warpweld_kernels::collective::lamport::{GeneralParams, LamportParams};
use warpweld_kernels::collective::{SumParams, SumRowsParams};
use warpweld_kernels::element::DType;
use warpweld_kernels::table::{Variant, comm, lamport, reduce};
use warpweld_simt::entry::{Entry, Kernel};

use crate::device::{Device, Function, SharedMemory};
use crate::dtype::ElementType;
use crate::error::Result;

/// One kernel that works row by row, in both of its row schedules.
pub(super) struct RowKernels<P: 'static> {
    /// The kernel for aligned rows that fit in the registers of a row group, if the type has one.
    pub resident: Option<&'static Kernel<P>>,
    /// The number of packs that each thread of `resident` keeps.
    pub packs_per_thread: u32,
    /// The kernel for all other rows.
    pub multi_pass: &'static Kernel<P>,
}

impl<P> RowKernels<P> {
    /// The same kernels, but with a more specialised one for aligned rows if there is one.
    pub fn preferring(&self, resident: Option<&'static Kernel<P>>) -> Self {
        Self { resident: resident.or(self.resident), ..*self }
    }

    const fn new(resident: &Variant<P>, multi_pass: &Variant<P>, dtype: DType) -> Self {
        Self {
            resident: resident.get(dtype),
            packs_per_thread: resident.packs,
            multi_pass: multi_pass.of(dtype),
        }
    }

    fn entries(&self) -> [Option<&'static Entry>; 2] {
        [self.resident, Some(self.multi_pass)].map(entry)
    }
}

fn entry<P>(kernel: Option<&'static Kernel<P>>) -> Option<&'static Entry> {
    kernel.map(|kernel| &kernel.entry)
}

/// The Lamport kernels that are compiled for one number of ranks, on aligned rows. `f32` has none.
#[derive(Clone, Copy, Default)]
pub(super) struct FixedWorld {
    /// The one-shot with the epilogue. It lacks the formats with blocks.
    pub one_shot: Option<&'static Kernel<LamportParams>>,
    /// The same with every step of the epilogue.
    pub all_steps_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The same with the MoE finalize and its usual steps, for bf16.
    pub moe_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The two-shot with every step of the epilogue, for bf16. It has the one-shot's formats.
    pub all_steps_two_shot: Option<&'static Kernel<GeneralParams>>,
    /// The one-shot for Gemma's steps, for bf16. It waits for a second sum over the row,
    /// which leaves no time for the tests of every other step. With 8 ranks, the exchange hides those.
    pub gemma_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The same for LayerNorm.
    pub layer_norm_one_shot: Option<&'static Kernel<GeneralParams>>,
    /// The one-shot for the sum alone.
    pub plain_one_shot: Option<&'static Kernel<LamportParams>>,
    /// The two-shot for the sum alone. Two ranks have none, because the one-shot is always better there.
    pub plain_two_shot: Option<&'static Kernel<LamportParams>>,
}

/// The kernels for one element type.
pub(super) struct KernelSet {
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
    /// The sum between barriers, with no epilogue.
    pub sum: &'static Kernel<SumParams>,
    /// The sum and the epilogue between barriers, if the GPU has a thread for every pack.
    pub few_rows: RowKernels<SumRowsParams>,
    /// The sum and the epilogue between barriers, for any number of rows.
    pub many_rows: RowKernels<SumRowsParams>,
    /// The sum, the epilogue and the quantizer between barriers.
    pub quantized_rows: RowKernels<SumRowsParams>,
    /// The same with every step of the epilogue.
    pub all_steps_rows: RowKernels<SumRowsParams>,
}

impl KernelSet {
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
                    all_steps_two_shot: None,
                },
                FixedWorld {
                    one_shot: lamport::one_shot_tp4.get(dtype),
                    all_steps_one_shot: lamport::all_steps_one_shot_tp4.get(dtype),
                    gemma_one_shot: lamport::gemma_one_shot_tp4.get(dtype),
                    layer_norm_one_shot: lamport::layer_norm_one_shot_tp4.get(dtype),
                    moe_one_shot: lamport::moe_one_shot_tp4.get(dtype),
                    plain_one_shot: lamport::plain_one_shot_tp4.get(dtype),
                    all_steps_two_shot: lamport::all_steps_two_shot_tp4.get(dtype),
                    plain_two_shot: lamport::plain_two_shot_tp4.get(dtype),
                },
                FixedWorld {
                    one_shot: lamport::one_shot_tp8.get(dtype),
                    all_steps_one_shot: lamport::all_steps_one_shot_tp8.get(dtype),
                    gemma_one_shot: None,
                    layer_norm_one_shot: None,
                    moe_one_shot: lamport::moe_one_shot_tp8.get(dtype),
                    plain_one_shot: lamport::plain_one_shot_tp8.get(dtype),
                    all_steps_two_shot: lamport::all_steps_two_shot_tp8.get(dtype),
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
            sum: reduce::plain.of(dtype),
            few_rows: RowKernels::new(&reduce::few_rows, &reduce::multi_pass, dtype),
            many_rows: RowKernels::new(&reduce::many_rows, &reduce::multi_pass, dtype),
            all_steps_rows: RowKernels::new(
                &reduce::all_steps,
                &reduce::all_steps_multi_pass,
                dtype,
            ),
            quantized_rows: RowKernels::new(&reduce::quantized, &reduce::multi_pass, dtype),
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
}

/// Loads a kernel, unless it is loaded already.
///
/// Every collective kernel asks for the most shared memory. An SM changes its split between cache and
/// shared memory only while it is empty, so spinning CTAs would otherwise keep out a kernel that wants more.
pub(super) fn load<'a>(device: &'a Device, entry: &Entry) -> Result<&'a Function> {
    device.prepare_with(entry, SharedMemory::Most)
}

/// Every kernel that a call on this type could choose.
pub(super) fn all(element: ElementType, world: usize) -> Vec<&'static Entry> {
    let set = KernelSet::of(element);
    let fixed = set.for_world(world);
    let lists: [&[Option<&'static Entry>]; _] = [
        &set.general_one_shot.entries(),
        &set.general_two_shot.entries(),
        &set.all_steps_rows.entries(),
        &set.quantized_rows.entries(),
        &[set.many_rows.resident, set.few_rows.resident].map(entry),
        &set.one_shot.entries(),
        &set.two_shot.entries(),
        &[Some(&set.sum.entry), Some(&comm::copy_shards.entry)],
        &[fixed.gemma_one_shot, fixed.layer_norm_one_shot].map(entry),
        &[fixed.one_shot, fixed.plain_one_shot, fixed.plain_two_shot].map(entry),
        &[fixed.all_steps_one_shot, fixed.all_steps_two_shot, fixed.moe_one_shot].map(entry),
    ];
    lists.into_iter().flatten().flatten().copied().collect()
}

/// Loads [`all`] kernels.
pub(super) fn prepare(device: &Device, element: ElementType, world: usize) -> Result<()> {
    all(element, world).into_iter().try_for_each(|entry| load(device, entry).map(drop))
}
