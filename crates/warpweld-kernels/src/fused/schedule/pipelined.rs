//! The row schedule of an all-reduce at decode sizes, where the time follows the instructions that a thread
//! runs and its dependent trips to memory.

use bytemuck::Zeroable;
use warpweld_simt::warp::{lane_id, sync_warp};
use warpweld_simt::{arch, grid, hint, thread};

use crate::element::Half;
use crate::fused::epilogue::steps::{Basic, StepSet, Steps};
use crate::fused::epilogue::{EpiloguePhases, RowStats, Z};
use crate::fused::params::RowParams;
use crate::fused::reduce::Reducer;
use crate::fused::shape::RowGroup;
use crate::fused::sink::Sink;
use crate::matrix::{Matrix, PackCoord};
use crate::quant::{DecodeFormat, Factors, TensorScales};

/// A CTA with this many threads keeps its SM's stores busy, so it starts its resets ahead of the epilogue. In a
/// narrower one they would only delay the barrier.
const WIDE_CTA: u32 = 256;

/// A [`Transport`](crate::fused::Transport) whose wait for a pack comes in two halves, for a thread that has
/// one pack of each row. The schedule calls the phases in the order in which they are declared here.
///
/// # Safety
/// Every method needs the earlier phases to have run, and a pack to be this thread's. It need not exist.
pub(crate) trait Exchange<T: Half> {
    /// What a thread has seen so far of the packs that make up one pack of `s`.
    type Polls: Copy;
    /// Whether the sums are made in [`Self::finish_sending`], which then takes the registers that the polls
    /// otherwise take.
    const SUMS_FIRST: bool;

    /// Starts the handshake. The whole grid calls this once, after the previous kernel has finished.
    unsafe fn open(&mut self);

    /// Sends a pack of `x` to the ranks that need it.
    unsafe fn send(&self, at: PackCoord, x: T::Pack);

    /// Ends the sending. The whole grid calls this once.
    unsafe fn finish_sending(&self);

    /// Issues the first loads for a pack of `s`.
    unsafe fn poll(&self, at: PackCoord, x: T::Pack) -> Self::Polls;

    /// Waits for that pack, and for this thread's part of the handshake. A pack that does not exist is zeros.
    unsafe fn complete(&self, at: PackCoord, polls: Self::Polls) -> T::Pack;

    /// Returns `s`, or NaN if a thread of the CTA has failed. The whole CTA calls this, because it is a barrier.
    unsafe fn confirm(&self, s: T::Pack) -> T::Pack;

    /// Frees the memory that a pack arrived in.
    unsafe fn release(&self, at: PackCoord);
}

/// Each thread keeps one pack of a row. All packs must be whole and aligned, and the row group must have enough
/// threads to cover the row.
pub(crate) struct Pipelined<'a> {
    pub rows: &'a RowParams,
    pub input: Matrix,
    /// The format of `rows`.
    pub format: DecodeFormat,
    /// Whether a thread polls for its next row while it finishes one. That takes a second set of registers.
    pub overlaps: bool,
    /// As [`StepSet::LATE_INPUTS`].
    pub late_inputs: bool,
}

impl Pipelined<'_> {
    /// Waits for the previous kernel, and computes and stores every output. The grid's row groups take the rows
    /// in turn.
    ///
    /// # Safety
    /// The whole grid calls this, and there is a row for each group. Every operand has the shape in `rows`, and
    /// the conditions of [`RowParams::reducer_for`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn run<T: Half, E: StepSet, X: Exchange<T>>(&self, mut exchange: X) {
        let Self { rows, input, overlaps, late_inputs, .. } = *self;
        let (shape, group) = (&rows.shape, rows.shape.group());
        let (epilogue, mut row) = (rows.epilogue.phases::<T, E>(), group.first_row);
        let coord_in = |group: RowGroup, row: u32| shape.coord(row, group.thread, true);
        let coord = |row| coord_in(group, row);
        let if_any = |at: PackCoord| PackCoord { exists: at.exists & (at.row < shape.rows), ..at };
        // A kernel that takes `f32` operands has no registers for what is not needed yet.
        let has_room = !E::POSSIBLE.contains(Steps::F32_WEIGHTS);
        let (sends_two, inputs_follow_polls) =
            (overlaps || X::SUMS_FIRST, late_inputs && !X::SUMS_FIRST);
        let releases_early = thread::block_dim_x() >= WIDE_CTA;
        // The start of the next kernel takes issue slots, which a grid that has several rows for each CTA is short of.
        let triggers_late = E::POSSIBLE != Steps::NONE && group.groups < shape.rows;
        // SAFETY: all threads of a group go through the same rows, and each warp touches only its own packs.
        // It stores only packs that it has sent and loaded before a barrier, so an output may be the input.
        unsafe {
            let mut reducer = rows.reducer_for::<E>();
            if E::POSSIBLE != Steps::NONE {
                reducer.keep_base();
            }
            let (first, second) = (coord(row), if_any(coord(row + group.groups)));
            epilogue.prefetch_any_weights(first);
            // These make ptxas compute the addresses before the wait. One lane is enough to look up their pages.
            if arch::has_sm90() {
                let leader = PackCoord { exists: first.exists & (lane_id() == 0), ..first };
                input.address::<T>(leader).cast::<u16>().prefetch_if(leader.exists);
                epilogue.prefetch_for_others(leader);
            }
            grid::wait_for_predecessor();

            let inputs_if = |wanted: bool, at| {
                if wanted { epilogue.load_inputs(at) } else { Zeroable::zeroed() }
            };
            // Sums that are made first no longer need `x`.
            let reload = |at| if X::SUMS_FIRST { Zeroable::zeroed() } else { input.load::<T>(at) };
            let x = input.load::<T>(first);
            let mut next_x = if sends_two { input.load::<T>(second) } else { Zeroable::zeroed() };
            let (mut inputs, scales) =
                (inputs_if(!late_inputs, first), rows.quantized.load_scales());
            // ptxas would otherwise issue the load of `x` only once the handshake's load has returned.
            sync_warp();
            exchange.open();
            exchange.send(first, x);
            if second.row < shape.rows {
                let mut unsent = second.row;
                if sends_two {
                    exchange.send(coord(unsent), next_x);
                    unsent += group.groups;
                }
                while unsent < shape.rows {
                    hint::no_unroll();
                    let at = [coord(unsent), if_any(coord(unsent + group.groups))];
                    let x = [input.load::<T>(at[0]), input.load::<T>(at[1])];
                    exchange.send(at[0], x[0]);
                    if at[1].row < shape.rows {
                        exchange.send(coord(at[1].row), x[1]);
                    }
                    unsent += 2 * group.groups;
                }
            }
            reducer.wait_for_cluster();
            exchange.finish_sending();
            let early_factors = if Basic::serves(E::POSSIBLE) && arch::has_sm90() {
                Some(self.factors::<T>(scales))
            } else {
                None
            };

            // The pack's index would otherwise be kept while the sums take the registers.
            let first =
                if X::SUMS_FIRST { coord_in(group.not_hoisted(shape.rows), row) } else { first };
            if late_inputs && !inputs_follow_polls {
                inputs = epilogue.load_inputs(first);
            }
            let mut polls = exchange.poll(first, x);
            loop {
                hint::no_unroll();
                let group = group.not_hoisted(row);
                let coord = |row| coord_in(group, row);
                let (at, next) = (coord(row), coord(row + group.groups));
                let (s, is_last) = (exchange.complete(at, polls), next.row >= shape.rows);
                if inputs_follow_polls {
                    inputs = epilogue.load_inputs(at);
                }
                let mut weights = Zeroable::zeroed();
                if has_room {
                    weights = epilogue.load_weights(at);
                }
                if releases_early {
                    exchange.release(at);
                }
                let s = exchange.confirm(s);
                // If PDL released the next kernel any sooner, its CTAs could take the SMs that a rank on
                // the same GPU, or a second group, needs while this kernel still waits for that rank.
                if is_last & !triggers_late {
                    grid::launch_dependents();
                }

                let mut s = epilogue.add_bias(at, s, inputs);
                if epilogue.has_sandwich() {
                    let weights = epilogue.load_sandwich(at);
                    reducer.add(group, 0, epilogue.sandwich_term(s));
                    let stats = epilogue.sandwich_stats(reducer.sum(group, 1));
                    if at.exists {
                        s = epilogue.sandwich(at, s, &stats, weights);
                    }
                }
                let z = epilogue.compute_z(at, s, inputs);
                if epilogue.has_norm() {
                    reducer.add(group, 0, epilogue.stats_term(&RowStats::new(), at, z));
                }

                // These accesses overlap with the exchange of the partial sums. A load would queue behind a store.
                if !has_room {
                    weights = epilogue.load_weights(at);
                }
                let mut upcoming = None;
                if overlaps && !is_last {
                    let polls = exchange.poll(next, next_x);
                    let x = reload(if_any(coord(next.row + group.groups)));
                    upcoming = Some((polls, inputs_if(!inputs_follow_polls, next), x));
                }
                epilogue.store_z_by_warp(at, shape.packs, z);
                if !releases_early {
                    exchange.release(at);
                }

                let mut y = epilogue.round_z(z);
                if epilogue.has_norm() {
                    let stats = row_stats(&epilogue, (&mut reducer, group), at, z);
                    if at.exists {
                        y = epilogue.normalise(at, z, &stats, weights);
                    }
                }
                if is_last & triggers_late {
                    grid::launch_dependents();
                }
                let factors = match early_factors {
                    Some(factors) => factors,
                    None => self.factors::<T>(scales.afresh(row)),
                };
                self.store::<T>(factors, (&mut reducer, group), at, y);
                if !overlaps && !is_last {
                    let (x, inputs) = (reload(next), inputs_if(!inputs_follow_polls, next));
                    upcoming = Some((exchange.poll(next, x), inputs, next_x));
                }
                let Some(loaded) = upcoming else { break };
                (row, (polls, inputs, next_x)) = (next.row, loaded);
            }
        }
    }

    /// The factors of the tensor. Only two formats have any, so the others skip the divisions.
    #[cfg_attr(gpu, inline(always))]
    fn factors<T: Half>(&self, scales: TensorScales) -> Factors {
        let quantized = &self.rows.quantized;
        match self.format {
            DecodeFormat::STATIC => quantized.known_as(DecodeFormat::STATIC).factors::<T>(scales),
            DecodeFormat::NVFP4 => quantized.known_as(DecodeFormat::NVFP4).factors::<T>(scales),
            _ => Factors::zeroed(),
        }
    }

    /// Stores a pack of `y`. Each format has code of its own, without the tests for the others.
    ///
    /// # Safety
    /// The whole row group calls this, each thread with its own pack, or with zeros if that does not exist.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store<T: Half>(
        &self,
        factors: Factors,
        group: (&mut Reducer, RowGroup),
        at: PackCoord,
        y: T::Pack,
    ) {
        use DecodeFormat as F;
        // SAFETY: the pack is this thread's, and the whole group takes the same branch.
        unsafe {
            if at.exists {
                self.rows.output.store_if_given::<T>(at, y);
            }
            // ptxas would turn a third test of the format into a jump table, which costs a dependent load.
            if self.format.has_blocks() {
                match self.format {
                    F::GROUP => self.quantize::<T>(F::GROUP, factors, group, at, y),
                    _ => self.quantize::<T>(F::NVFP4, factors, group, at, y),
                }
            } else if self.format == F::STATIC {
                self.quantize::<T>(F::STATIC, factors, group, at, y);
            } else if self.rows.stores_codes() {
                self.quantize::<T>(F::PER_TOKEN, factors, group, at, y);
            }
        }
    }

    /// # Safety
    /// The conditions of [`Self::store`] hold, and there are codes of this format.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn quantize<T: Half>(
        &self,
        format: DecodeFormat,
        factors: Factors,
        (reducer, group): (&mut Reducer, RowGroup),
        at: PackCoord,
        y: T::Pack,
    ) {
        let quantized = self.rows.quantized.known_as(format);
        let mut sink = Sink::with_factors(&self.rows.output, &quantized, factors);
        let scales = quantized.grid.entry_row(0, quantized.grid.first_row + at.row);
        // SAFETY: the whole group is here, so each warp is too, and the pack is this thread's.
        unsafe {
            if sink.needs_amax() {
                let amax = reducer.max(group, sink.amax::<T, 1>([y]));
                sink.set_row_scale::<T>(group, at.row, amax);
            }
            sink.store_codes::<T, 1>(at, [y], scales);
        }
    }
}

/// Collects the norm's first sum, and takes as many more as it needs.
///
/// # Safety
/// The whole row group calls this, and has added its terms of the first sum.
#[cfg_attr(gpu, inline(always))]
unsafe fn row_stats<T: Half, E: StepSet>(
    epilogue: &EpiloguePhases<'_, T, E>,
    (reducer, group): (&mut Reducer, RowGroup),
    at: PackCoord,
    z: Z<T>,
) -> RowStats {
    let mut stats = RowStats::new();
    // SAFETY: the whole group is here, and all its threads have the same statistics.
    unsafe {
        // The second sum stands outside the loop, so that ordinary rows run straight-line code.
        if epilogue.update_stats(&mut stats, reducer.sum(group, 1)) {
            reducer.add(group, 0, epilogue.stats_term(&stats, at, z));
            let mut again = epilogue.update_stats(&mut stats, reducer.sum(group, 1));
            while again {
                hint::no_unroll();
                reducer.add(group, 0, epilogue.stats_term(&stats, at, z));
                again = epilogue.update_stats(&mut stats, reducer.sum(group, 1));
            }
        }
    }
    stats
}
