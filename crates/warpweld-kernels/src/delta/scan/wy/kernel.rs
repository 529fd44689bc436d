//! The WY pass's entry point, which finds a CTA's chunk and takes each of its heads through the steps.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::async_copy;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::shared::proxy_fence;
use warpweld_simt::thread::{block_idx_x, grid_dim_x, sync_threads, thread_idx_x};

use super::smem::SharedStorage;
use super::solve::Solver;
use super::system::KeyProducts;
use crate::batch::Divisor;
use crate::delta::scan::factors::Method;
use crate::delta::scan::params::ScanParams;
use crate::element::Half;
use crate::recurrent::scheduler::next_checkpoint;
use crate::recurrent::sequences::{Batch, last_where};
use crate::recurrent::tensor::HeadTensor;
use crate::tile::{TILE, uniform, warp_index};

/// About how many CTAs later the one starts whose operands a CTA prefetches. That is most of a wave.
const LOOKAHEAD: u32 = 256;

/// The parameters of [`wy`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WyParams {
    /// The parameters of the scan that follows.
    pub scan: ScanParams,
    /// The number of CTAs for each chunk.
    pub ctas_per_chunk: Divisor,
    /// The number of value heads in each of those, all of one key head.
    pub heads_per_cta: u32,
}

/// How many places the grid has for the chunks of this many tokens and sequences. A sequence's chunks start
/// at the place that the tokens and sequences before it give, so finding one takes no prefix sum.
#[cfg_attr(gpu, inline(always))]
pub fn chunk_places(tokens: u32, sequences: u32) -> u32 {
    tokens / TILE + sequences
}

/// Computes the factors of every chunk.
///
/// # Safety
/// - Every pointer in `params` that is not null is valid for the shape that its field describes.
/// - A CTA is one warpgroup, with [`shared_bytes`](super::shared_bytes) of shared memory and at most
///   [`MAX_HEADS`](super::MAX_HEADS) heads.
/// - The grid has `ctas_per_chunk` CTAs for each of the batch's [`chunk_places`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn wy<T: Half>(params: &WyParams) {
    // The last tokens go first, so that L2 still holds the factors that the scan starts with.
    let (place, part) = params.ctas_per_chunk.split(grid_dim_x() - 1 - block_idx_x());
    // SAFETY: the host has checked the operands. The whole CTA finds the same tokens, which lie within a
    // sequence, so it returns together or passes the same barriers.
    unsafe {
        follow_predecessor();
        let (batch, mut done) = (params.scan.layer.sequences.batch(), 0);
        // Checkpoints seldom divide a place's tokens, so each chunk finds its sequence anew. That frees registers.
        while let Some(Chunk { token, rows, is_last }) =
            Chunk::find(&params.scan, batch, afresh(place, done), done)
        {
            no_unroll();
            factorise::<T>(params, part * params.heads_per_cta, token, rows);
            if is_last {
                return;
            }
            sync_threads();
            done += rows;
        }
    }
}

/// The tokens up to the next checkpoint, or to the end of their place.
struct Chunk {
    /// The first token, counted from the batch's first.
    token: u32,
    rows: u32,
    /// Whether the chunk ends its place.
    is_last: bool,
}

impl Chunk {
    /// Finds the chunk that starts `done` tokens into a place. Returns `None` if the place has no tokens, or
    /// belongs to padding.
    ///
    /// # Safety
    /// The whole warp calls this with the same arguments, and the batch's tables are valid.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn find(params: &ScanParams, batch: Batch, place: u32, done: u32) -> Option<Self> {
        let (count, entries) = (batch.tables.count, batch.tables.checkpoints);
        // SAFETY: the search gives only sequences that exist, and the whole warp takes each branch together.
        unsafe {
            let first_place = |index| chunk_places(batch.offset(index), index);
            let sequence =
                batch.get(uniform(last_where(count, |index| first_place(index) <= place)))?;
            let position = place.wrapping_sub(chunk_places(sequence.start, sequence.index));
            if position >= sequence.length.div_ceil(TILE) {
                return None;
            }
            let (start, end) = (TILE * position + done, sequence.length.min(TILE * (position + 1)));
            let checkpoint = next_checkpoint(params, &sequence, entries..entries, start).0;
            let (token, rows) =
                (uniform(sequence.start + start), uniform(checkpoint.min(end) - start));
            Some(Self { token, rows, is_last: checkpoint >= end })
        }
    }
}

/// Starts to bring a later CTA's gates, and two tiles of its keys and queries, into L2. A CTA has nothing to do
/// while it waits for its own.
///
/// # Safety
/// The operands are valid, and have the head and the token.
#[cfg_attr(gpu, inline(always))]
unsafe fn prefetch(params: &WyParams, head: u32, token: u32) {
    // Hoisted out of the loop over a place's chunks, the addresses would spill.
    let [head, thread, ctas] = [head, thread_idx_x(), LOOKAHEAD].map(|it| afresh(it, token));
    let (layer, distance) = (&params.scan.layer, TILE * (params.ctas_per_chunk.split(ctas).0 + 1));
    let key_head = layer.heads_per_key.split(head).0;
    let Some(first) = token.checked_sub(distance) else { return };
    let (token, column) = (first + thread / 2, TILE * (thread % 2));
    // SAFETY: each thread's token lies before the chunk, and only columns that the keys have are prefetched.
    unsafe {
        layer.k.at(token, key_head, column).prefetch_if(column < layer.key_size);
        layer.q.at(token, key_head, column).prefetch_if(column < layer.key_size);
        layer.g.at(token, head, 0).prefetch_if(column == 0);
        layer.beta.at(token, head, 0).prefetch_if(column == 0);
    }
}

/// Computes the factors of the chunk of `rows` tokens from `token` on, for the CTA's heads.
///
/// # Safety
/// The whole CTA calls this, and no thread is using its shared memory. The batch has those tokens.
#[cfg_attr(gpu, inline(always))]
unsafe fn factorise<T: Half>(params: &WyParams, first_head: u32, token: u32, rows: u32) {
    let (layer, factors) = (&params.scan.layer, &params.scan.factors);
    // Told that there is a tile, the compiler zeroes the products only once.
    let (key_head, k_tiles) =
        (layer.heads_per_key.split(first_head).0, layer.key_size.div_ceil(TILE).max(1));
    let keys = |tensor: &HeadTensor| tensor.global_tile(token, key_head, rows, layer.key_size);
    // SAFETY: a barrier follows the loads, each head's system, and each use of the tiles that the next system
    // overwrites. Only the chunk's own tokens are read and written.
    unsafe {
        let (smem, warp_tile) = (SharedStorage::<T>::new(), warp_index());
        for tile in 0..k_tiles {
            no_unroll();
            let (q, k) = smem.queries_and_keys(tile);
            keys(&layer.k).right(TILE * tile).load_async(k, warp_tile);
            keys(&layer.q).right(TILE * tile).load_async(q, warp_tile);
        }
        async_copy::commit();
        if warp_tile < params.heads_per_cta {
            smem.gates(warp_tile).write(layer, first_head + warp_tile, token, rows);
        }
        prefetch(params, first_head, token);
        async_copy::wait::<0>();
        proxy_fence();
        sync_threads();
        let mut products = KeyProducts::new(layer, smem, k_tiles, warp_tile);
        for index in 0..params.heads_per_cta {
            no_unroll();
            // Hoisted out of the loop, the addresses of the warp's rows would spill.
            let warp_tile = afresh(warp_tile, index);
            let (head, gates) = (first_head + index, smem.gates(index));
            let tokens = products.tokens(gates, warp_tile);
            smem.conditioning().write_terms(&tokens, warp_tile);
            sync_threads();
            products.write_system(smem, gates, &tokens, warp_tile);
            sync_threads();
            // A short chunk has too few tokens to average the rounding of the diagonal of `Z`.
            let allows_one_term = Method::has_one_term::<T>() && (k_tiles <= 2) & (rows == TILE);
            let method = smem.conditioning().method(allows_one_term);
            let own = products.rows::<T>(gates, method, warp_tile);
            own.write_records(
                factors.records(token, head, layer.sequences.tokens),
                rows,
                warp_tile,
            );
            let (solver, matrices) = (
                Solver { smem, diagonal: own.diagonal, warp_tile },
                factors.matrices(token, head, rows),
            );
            if Method::has_one_term::<T>() && uniform(method.0) == Method::ONE_TERM.0 {
                solver.run::<false>(matrices, &mut products);
            } else {
                solver.run::<true>(matrices, &mut products);
            }
        }
    }
}
