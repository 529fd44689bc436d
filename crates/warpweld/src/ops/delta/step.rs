//! Chooses the kernel and the grid of a call that runs token by token.

use bytemuck::Pod;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::delta::decode::deferred::DeferredParams;
use warpweld_kernels::delta::decode::{DecodeParams, TILE_CHANNELS};
use warpweld_kernels::delta::layer::Layer;
use warpweld_kernels::element::PACK;
use warpweld_kernels::recurrent::floats::{FloatType, QUAD};
use warpweld_kernels::recurrent::lane::group_lanes;
use warpweld_kernels::recurrent::states::StateType;
use warpweld_kernels::table::delta as table;
use warpweld_simt::entry::Kernel;
use warpweld_simt::global::DevPtr;

use crate::device::{Device, LaunchConfig, Submission};
use crate::dtype::ElementType;
use crate::error::Result;
use crate::ops::recurrent::args::ScanMode;
use crate::ops::recurrent::ring::Rings;
use crate::ops::recurrent::tensors::{kernel_count, rows_aligned};
use crate::tensor::product;

/// How far a step prefetches ahead of its loads. Mamba-2's deferred step gained nothing from half or twice this.
const LOOKAHEAD_BYTES: u32 = 8 << 20;
/// A step on `f32` states prefetches ahead only if it has at most this many waves of CTAs. Its own loads keep the
/// memory busy, except while the first wave reads from L2.
const FEW_WAVES: u32 = 4;

/// A launch that has been checked and chosen. It takes any legal call.
pub(crate) struct Step<P: 'static> {
    kernel: &'static Kernel<P>,
    config: LaunchConfig,
    params: P,
}

/// The parameters and the grid of a layer's decode step, with no prefetch.
fn plan(layer: &Layer, dependent: bool) -> Result<(DecodeParams, LaunchConfig)> {
    let tiles_per_head = layer.value_size.div_ceil(TILE_CHANNELS);
    let tiles = layer.heads * tiles_per_head;
    let quad_bytes = QUAD as u64 * if layer.activations == FloatType::F32 { 4 } else { 2 };
    let blocks = product(&[layer.sequences.count as usize, tiles as usize]);
    let blocks = kernel_count("sequences", "CTAs", blocks)?;
    let params = DecodeParams {
        layer: *layer,
        later_ctas: Divisor::new(tiles.max(2) - 1),
        tiles_per_head: Divisor::new(tiles_per_head),
        tiles,
        log2_group_lanes: group_lanes(layer.key_size, PACK).ilog2(),
        aligned: [layer.q, layer.k].iter().all(|input| rows_aligned(input, quad_bytes)).into(),
        prefetching_ctas: 0,
        lookahead: blocks,
        rounds_every_token: 1,
    };
    let (threads, shared_bytes) = (params.threads(), params.shared_bytes());
    Ok((params, LaunchConfig { blocks, threads, cluster: 1, shared_bytes, dependent }))
}

impl<P: Pod> Step<P> {
    /// The number of CTAs that fit on the GPU at once. Only those can start early.
    fn resident_ctas(&self, device: &Device) -> u32 {
        device.info().multiprocessors * (self.kernel.entry.max_threads / self.config.threads)
    }

    /// Enqueues the kernel, unless the batch has no sequences.
    pub fn enqueue(&self, device: &Device, stream: Submission<'_>) -> Result<()> {
        if self.config.blocks == 0 {
            return Ok(());
        }
        // SAFETY: every operand has been checked, and the grid was chosen for this kernel.
        unsafe { device.launch(stream, self.kernel, self.config, &self.params) }
    }
}

impl Step<DecodeParams> {
    /// The recurrence on plain states.
    pub fn plain(device: &Device, layer: &Layer, mode: ScanMode, dependent: bool) -> Result<Self> {
        let (params, config) = plan(layer, dependent)?;
        let mut step = Self { kernel: kernel_for(&params), config, params };
        step.params.rounds_every_token = (mode == ScanMode::Decode).into();
        let (resident, is_wide) =
            (step.resident_ctas(device), layer.states.element == StateType::F32);
        // The slot of a speculating sequence depends on its count, which the guess does not read.
        if layer.sequences.accepted.is_null() {
            step.params.prefetching_ctas = resident;
        }
        if !is_wide || config.blocks <= FEW_WAVES * resident {
            let tile_bytes = TILE_CHANNELS * layer.key_size * if is_wide { 4 } else { 2 };
            step.params.lookahead = LOOKAHEAD_BYTES / tile_bytes;
        }
        Ok(step)
    }
}

impl Step<DeferredParams> {
    /// The decode step on deferred states.
    pub fn deferred(device: &Device, layer: &Layer, rings: Rings, dependent: bool) -> Result<Self> {
        let mut step = Self::on_rings(layer, rings, dependent)?;
        if layer.states.element == StateType::F32 && step.params.step.is_usual() {
            step.kernel = DEFERRED_USUAL[layer.k_by_v as usize];
        }
        let resident = step.resident_ctas(device);
        (step.params.step.prefetching_ctas, step.params.step.lookahead) = (resident, resident / 2);
        Ok(step)
    }

    /// The flush of the slots that the layer's sequences start from.
    pub fn flush(layer: &Layer, rings: Rings, dependent: bool) -> Result<Self> {
        let mut step = Self::on_rings(layer, rings, dependent)?;
        let tables = &mut step.params.step.layer.sequences;
        (tables.offsets, tables.length, tables.checkpoints, tables.zeroes_padding) =
            (DevPtr::NULL, 0, 0, 0);
        // Most states may be plain already, so none is prefetched.
        step.params.flushes = 1;
        Ok(step)
    }

    fn on_rings(layer: &Layer, Rings { pool, layout }: Rings, dependent: bool) -> Result<Self> {
        let (step, config) = plan(layer, dependent)?;
        let params = DeferredParams { step, rings: pool, layout, flushes: 0 };
        let config = LaunchConfig { shared_bytes: params.shared_bytes(), ..config };
        Ok(Self { kernel: DEFERRED_GENERAL[layer.k_by_v as usize], config, params })
    }
}

/// The kernels for a usual call: on `f32` states and then on those of 16 bits, each in `[V, K]` and in `[K, V]`.
static USUAL: [[&Kernel<DecodeParams>; 2]; 2] = [
    [&table::step_v_by_k, &table::step_k_by_v],
    [&table::step_16_bits_v_by_k, &table::step_16_bits_k_by_v],
];
/// The kernels for any other call on states of a float type, in the same order.
static GENERAL: [[&Kernel<DecodeParams>; 2]; 2] = [
    [&table::general_v_by_k, &table::general_k_by_v],
    [&table::general_16_bits_v_by_k, &table::general_16_bits_k_by_v],
];
/// The kernels for a usual call on deferred `f32` states, in `[V, K]` and in `[K, V]`.
static DEFERRED_USUAL: [&Kernel<DeferredParams>; 2] =
    [&table::deferred_v_by_k, &table::deferred_k_by_v];
/// The kernels for any other call on deferred states.
static DEFERRED_GENERAL: [&Kernel<DeferredParams>; 2] =
    [&table::deferred_general_v_by_k, &table::deferred_general_k_by_v];

fn kernel_for(params: &DecodeParams) -> &'static Kernel<DecodeParams> {
    let element = params.layer.states.element;
    let family = match element {
        StateType::INT8 => return &table::int8,
        StateType::E4M3 => return &table::e4m3,
        StateType::F32 | StateType::BF16 if params.is_usual() => &USUAL,
        _ => &GENERAL,
    };
    family[usize::from(element != StateType::F32)][usize::from(params.layer.k_by_v != 0)]
}

/// Loads every kernel of the table that serves these activations.
pub(super) fn load_steps(device: &Device, activations: ElementType) -> Result<()> {
    let has_usual = matches!(activations, ElementType::Bf16);
    let usual = USUAL.iter().filter(|_| has_usual);
    let plain = usual.chain(&GENERAL).flatten().copied().chain([&table::int8, &table::e4m3]);
    let deferred = DEFERRED_USUAL.iter().filter(|_| has_usual).chain(&DEFERRED_GENERAL);
    let deferred = deferred.filter(|_| !matches!(activations, ElementType::F32));
    let mut entries = plain.map(|it| &it.entry).chain(deferred.map(|it| &it.entry));
    entries.try_for_each(|entry| device.prepare(entry).map(drop))
}
