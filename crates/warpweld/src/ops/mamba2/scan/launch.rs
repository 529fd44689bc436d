//! Checks a described scan, and enqueues its kernels.

use std::ops::Range;

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::element::PACK;
use warpweld_kernels::mamba2::decode::{self, DecodeParams, QUAD, ROWS};
use warpweld_kernels::mamba2::layer::Layer;
use warpweld_kernels::mamba2::scan::ScanParams;
use warpweld_kernels::recurrent::states::{Pool, StateType, States};
use warpweld_kernels::tile::TILE;
use warpweld_simt::bulk::TensorMap;
use warpweld_simt::global::DevPtr;

use super::{Scan, Skip};
use crate::device::{LaunchConfig, Submission, Uses};
use crate::dtype::ElementType;
use crate::ops::check::product;
use crate::ops::mamba2::heuristics::{self, Split};
use crate::ops::mamba2::states::Given;
use crate::ops::mamba2::tensors::{ALIGNMENT, Sizes, Tensors, aligned, count, rows_aligned};
use crate::ops::mamba2::{Sequences, kernels};
use crate::tensor::Layout;
use crate::{Device, Error, Half, Result, StreamRef, Target};

/// The strides in bytes that a tensor map can hold.
const MAP_STRIDES: Range<u64> = 1..1 << 40;

impl Device {
    /// Enough [scratch](Scan::scratch) for any scan of up to this many sequences and tokens in all.
    /// It is 0 for more than 64 heads. `state` is `[heads, P, N]`.
    pub fn scan_scratch_bytes(
        &self,
        sequences: usize,
        tokens: usize,
        state: [usize; 3],
    ) -> Result<usize> {
        let sizes = Sizes::new([tokens, state[0], state[1]], [tokens, 1, state[2]])?;
        heuristics::n_tiles(state[2])?;
        Ok(Split::new(&sizes, sequences, sizes.tokens, true).scratch_bytes() as usize)
    }
}

impl<'a, T: Half> Scan<'a, T> {
    /// Checks the call and enqueues it: one kernel, or two if a sequence may be split.
    ///
    /// It allocates nothing and waits for nothing, once [prepared](Device::prepare_mamba2). A refused
    /// call has touched no output. A bad entry in a [table](Sequences) is found on the device, and
    /// reported by the next wait.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let uses = &Uses::new(self.device);
        let (stream, tensors) = (uses.on(stream.into())?, Tensors(uses));
        let sizes = Sizes::new(self.x.shape, self.c.shape)?;
        let n_tiles = heuristics::n_tiles(sizes.state_size as usize)?;
        let layer = self.layer(tensors, &sizes)?;
        match (layer.sequences.count, self.by_chunks) {
            (0, _) => Ok(()),
            (_, true) => self.launch_chunks(stream, &sizes, layer, n_tiles),
            (_, false) => self.launch_tokens(stream, layer),
        }
    }

    fn batch(&self) -> Sequences<'a> {
        let default = if self.by_chunks { 1 } else { self.x.shape[0] };
        self.options.sequences.unwrap_or(Sequences::equal(default))
    }

    fn layer(&self, tensors: Tensors, sizes: &Sizes) -> Result<Layer> {
        let options = &self.options;
        let (by_head @ [tokens, heads, channels], by_group) = (sizes.by_head(), sizes.by_group());
        let [dt_min, dt_max] = options.dt_limits.unwrap_or([0.0, f32::INFINITY]);
        if !(0.0 <= dt_min && dt_min <= dt_max && dt_min.is_finite()) {
            let problem = format!(
                "are {dt_min} and {dt_max}, but 0 <= min <= max is needed, with min finite"
            );
            return Err(Error::argument("dt_limits", problem));
        }
        let Layout { address, shape, strides: [token, head], owner } = self.dt;
        tensors.strided("dt", &self.dt, [tokens, heads], size_of::<T>())?;
        let dt =
            Layout { address, shape: [shape[0], shape[1], 1], strides: [token, head, 1], owner };
        Ok(Layer {
            x: tensors.heads("x", Some(self.x), by_head)?,
            dt: tensors.heads("dt", Some(dt), dt.shape)?,
            b: tensors.heads("b", Some(self.b), by_group)?,
            c: tensors.heads("c", Some(self.c), by_group)?,
            z: tensors.heads("z", options.z, by_head)?,
            y: tensors.output("y", self.y, by_head)?,
            a: tensors.dense("a", Some(self.a), [heads])?,
            dt_bias: tensors.dense("dt_bias", options.dt_bias, [heads])?,
            d: match options.skip {
                None => DevPtr::NULL,
                Some(Skip::PerHead(d)) => tensors.dense("d", Some(d), [heads])?,
                Some(Skip::PerChannel(d)) => tensors.dense("d", Some(d), [heads, channels])?,
            },
            sequences: self.batch().check(self.device, tensors, sizes.tokens)?,
            states: self.states(tensors, [0, heads, channels, by_group[2]])?,
            heads: sizes.heads,
            channels: sizes.channels,
            state_size: sizes.state_size,
            heads_per_group: Divisor::new(sizes.heads / sizes.groups),
            d_per_channel: matches!(options.skip, Some(Skip::PerChannel(_))).into(),
            softplus: options.softplus.into(),
            dt_min,
            dt_max,
        })
    }

    fn states(&self, tensors: Tensors, shape: [usize; 4]) -> Result<States> {
        let (states, mut first) = (&self.options.states, None);
        let pools @ [initial, last, checkpoint] = states.check(tensors, &self.batch(), shape)?;
        for (given, pool) in states.roles().into_iter().zip(pools) {
            let Some(Given { name, mut layout, element }) = given else { continue };
            let (other, expected) = *first.get_or_insert((name, element));
            if element != expected {
                let problem =
                    format!("holds {}, but `{other}` holds {}", element.name(), expected.name());
                return Err(Error::argument(name, problem));
            }
            layout.shape[0] = layout.shape[0].min(1);
            layout.flat(name)?;
            aligned(name, "an address", layout.address)?;
            aligned(name, "a slot stride", pool.slot_bytes)?;
        }
        let element = match first {
            Some((_, ElementType::Bf16)) => StateType::BF16,
            Some((_, ElementType::F16)) => StateType::F16,
            _ => StateType::F32,
        };
        Ok(States { initial, last, checkpoint, element, padding: 0 })
    }

    fn launch_tokens(&self, stream: Submission<'_>, layer: Layer) -> Result<()> {
        let lanes = (layer.state_size / PACK as u32).max(ROWS as u32).next_power_of_two();
        let teams = layer.channels / ROWS as u32;
        let each = (layer.heads * teams * lanes).div_ceil(decode::THREADS);
        let inputs = [layer.x, layer.b, layer.c];
        let params = DecodeParams {
            layer,
            blocks: Divisor::new(each),
            teams: Divisor::new(teams),
            log2_group_ctas: lanes.ilog2(),
            aligned: inputs.iter().all(|input| rows_aligned(input, 2 * QUAD as u64)).into(),
        };
        let config = self.config([layer.sequences.count, each], decode::THREADS, 0)?;
        // SAFETY: every operand has been checked, and each sequence has its blocks.
        unsafe { self.device.launch(stream, kernels::decode::<T>(), config, &params) }
    }

    fn launch_chunks(
        &self,
        stream: Submission<'_>,
        sizes: &Sizes,
        layer: Layer,
        n_tiles: u32,
    ) -> Result<()> {
        let longest = self.batch().length(sizes.tokens).unwrap_or(sizes.tokens);
        let split = Split::new(sizes, self.batch().count(), longest, !self.options.never_splits);
        let scratch = self.checked_scratch(Tensors(stream.uses), split.scratch_bytes())?;
        let maps = self.tensor_maps(sizes, &layer)?;
        let kernel = kernels::scan::<T>(self.device, n_tiles)?;
        let threads = match self.device.info().target {
            Target::Sm90a => kernel.entry.max_threads_on_sm90a,
            _ => kernel.entry.max_threads,
        };
        let pass = |has_outputs: bool, items: u32| {
            let room = heuristics::room(
                n_tiles,
                has_outputs,
                layer.z.is_given(),
                self.device.info().shared_bytes,
            );
            let params = ScanParams {
                maps: maps.unwrap_or([TensorMap::zeroed(); 3]),
                layer,
                partial_states: Pool {
                    base: scratch,
                    slot_bytes: split.state_bytes,
                    slots: split.segments,
                    limit: split.segments,
                },
                partial_decays: scratch.offset(split.decays_at()),
                tiles_per_head: Divisor::new(sizes.channels.div_ceil(TILE)),
                head_tiles: Divisor::new(split.head_tiles),
                max_segments: split.max_segments,
                stages: room.pipeline.stages,
                use_tma: maps.is_some().into(),
                has_outputs: has_outputs.into(),
            };
            self.config([items, split.head_tiles], threads, room.bytes()).map(|it| (it, params))
        };
        let passes =
            [pass(false, split.segments)?, pass(true, split.segments + layer.sequences.count)?];
        for (config, params) in passes.iter().filter(|(config, _)| config.blocks > 0) {
            // SAFETY: every operand has been checked, and the scratch has room for every segment.
            unsafe { self.device.launch(stream, kernel, *config, params) }?;
        }
        Ok(())
    }

    fn config(&self, blocks: [u32; 2], threads: u32, shared_bytes: u32) -> Result<LaunchConfig> {
        let blocks = count("sequences", "blocks", product(&blocks.map(|count| count as usize)))?;
        Ok(LaunchConfig {
            blocks,
            threads,
            cluster: 1,
            shared_bytes,
            dependent: !self.options.independent,
        })
    }

    fn checked_scratch(&self, tensors: Tensors, needed: u64) -> Result<DevPtr<u8>> {
        let bytes = self.options.scratch.map_or(0, |scratch| scratch.shape[0]);
        if (bytes as u64) < needed {
            let problem = format!(
                "has {bytes} bytes, but splitting long sequences needs {needed}; size it by \
                 `Device::scan_scratch_bytes`, or turn `split` off"
            );
            return Err(Error::argument("scratch", problem));
        }
        let scratch = tensors.dense("scratch", self.options.scratch, [bytes])?;
        aligned("scratch", "an address", scratch.address()).map(|()| scratch)
    }

    /// `None` if the copy engine cannot read the tensors. Ordinary copies give the same bits.
    fn tensor_maps(&self, sizes: &Sizes, layer: &Layer) -> Result<Option<[TensorMap; 3]>> {
        if self.device.info().target != Target::Sm90a
            || self.options.never_in_bulk
            || sizes.tokens < TILE
        {
            return Ok(None);
        }
        let shapes = [sizes.by_head(), sizes.by_group(), sizes.by_group()];
        let mut maps = [TensorMap::zeroed(); 3];
        for ((map, tensor), shape) in maps.iter_mut().zip([layer.x, layer.b, layer.c]).zip(shapes) {
            let shape = shape.map(|size| size as u64);
            let strides =
                [tensor.token_bytes, if shape[1] > 1 { tensor.head_bytes } else { 2 * shape[2] }];
            if !rows_aligned(&tensor, ALIGNMENT)
                || !strides.iter().all(|it| MAP_STRIDES.contains(it))
            {
                return Ok(None);
            }
            *map = self.device.backend().tensor_map(tensor.base.address(), shape, strides)?;
        }
        Ok(Some(maps))
    }
}
