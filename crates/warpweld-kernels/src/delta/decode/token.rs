//! Loads what a lane needs of one token, and takes its part of the state through that token.

use bytemuck::{Zeroable, cast};
use warpweld_simt::global::Line;
use warpweld_simt::hint::afresh;
use warpweld_simt::math::fma;
use warpweld_simt::thread::thread_idx_x;
use warpweld_simt::warp::warp_reduce_max;

use super::tile::Tile;
use crate::delta::layer::Layer;
use crate::element::{Floats, PACK};
use crate::recurrent::floats::Halves;
use crate::recurrent::lane::ROWS;
use crate::recurrent::math::precise_exp;

/// A token's inputs as they lie in memory. No instruction waits for them until they are widened.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Loaded {
    /// Two quads of `q`, and then two of `k`.
    quads: [Line; 4],
    /// `v` for the lane's own channel.
    v: Halves,
    gates: [Halves; 2],
    /// The head's weights, which there are no registers to keep from token to token.
    weights: [Halves; 2],
}

/// A token's inputs. `q` and `k` are zeros in a lane that has no part of the state.
#[derive(Clone, Copy)]
pub(super) struct Token {
    pub q: Floats,
    pub k: Floats,
    v: f32,
    decay: f32,
    beta: f32,
}

/// The scalars by which a token changes a head's state.
#[derive(Clone, Copy)]
pub(super) struct Factors {
    pub decay: f32,
    /// What normalises the key.
    pub k_factor: f32,
    /// `beta` times that.
    pub strength: f32,
}

impl Loaded {
    /// Starts the loads.
    ///
    /// # Safety
    /// The operands are valid, and have the token.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<const K_BY_V: bool>(tile: &Tile<K_BY_V>, token: u32) -> Self {
        let (layer, lane) = (&tile.params.layer, &tile.lane);
        let (element, key_head) = (layer.activations, layer.heads_per_key.split(lane.head).0);
        let [first, second] = tile.keys.map(|column| element.halves(column));
        let (q, k) = (layer.q.at(token, key_head, 0), layer.k.at(token, key_head, 0));
        let quads = [q.at(first), q.at(second), k.at(first), k.at(second)];
        // ptxas would move numbers that it knows are uniform to uniform registers, which waits for them.
        let head = afresh(lane.head, thread_idx_x());
        // SAFETY: the operands have these elements, and the host has found whether the quads are aligned.
        unsafe {
            Self {
                quads: element.load_quad_bits(quads, tile.params.aligned != 0),
                v: element.load_halves(layer.v.at(
                    token,
                    lane.head,
                    element.halves(lane.own_channel()),
                )),
                gates: layer.load_gates(token, head),
                weights: layer.load_weights(head),
            }
        }
    }

    /// The bits of `v` and of the two quads of `k`, if the activations have 16 bits.
    #[cfg_attr(gpu, inline(always))]
    pub fn narrow_bits(&self) -> (u16, [u64; 2]) {
        let [_, _, first, second] = self.quads;
        (self.v.narrow_bits(), cast([first[0], first[1], second[0], second[1]]))
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn widen<const K_BY_V: bool>(self, tile: &Tile<K_BY_V>) -> Token {
        let layer = &tile.params.layer;
        let gates = layer.gates(self.weights, self.gates);
        let quads = if tile.lane.exists { self.quads } else { [[0; 4]; 4] };
        let [q, k] = cast(layer.activations.widen_quad_bits(quads));
        Token {
            q,
            k,
            v: layer.activations.widen_halves(self.v),
            decay: precise_exp(gates.log_decay),
            beta: gates.beta,
        }
    }
}

#[cfg_attr(gpu, inline(always))]
pub(super) fn dot<const N: usize>(first: [f32; N], second: [f32; N]) -> f32 {
    let mut sum = 0.0;
    for at in 0..N {
        sum = fma(first[at], second[at], sum);
    }
    sum
}

/// A lane's addends to the products of its channels with some vectors.
#[cfg_attr(gpu, inline(always))]
pub(super) fn products<const K_BY_V: bool, const N: usize>(
    state: &[Floats; ROWS],
    vectors: [Floats; N],
) -> [Floats; N] {
    let mut sums = [[0.0; PACK]; N];
    for row in 0..ROWS {
        for column in 0..PACK {
            let (channel, key) = if K_BY_V { (column, row) } else { (row, column) };
            for at in 0..N {
                sums[at][channel] = fma(state[row][column], vectors[at][key], sums[at][channel]);
            }
        }
    }
    sums
}

impl Factors {
    /// What a channel receives for each unit of the key. `s_k` is its product with the key, before the decay.
    #[cfg_attr(gpu, inline(always))]
    pub fn update(&self, s_k: f32, v: f32) -> f32 {
        fma(s_k * self.k_factor, -self.decay, v) * self.strength
    }

    /// Decays a lane's part of the state, and adds the `updates` of its channels.
    #[cfg_attr(gpu, inline(always))]
    pub fn advance<const K_BY_V: bool>(
        &self,
        state: &mut [Floats; ROWS],
        updates: Floats,
        k: Floats,
    ) {
        for row in 0..ROWS {
            for column in 0..PACK {
                let (channel, key) = if K_BY_V { (column, row) } else { (row, column) };
                // In this order, both instructions work in place. In the other, ptxas spills the products.
                state[row][column] = fma(updates[channel], k[key], state[row][column] * self.decay);
            }
        }
    }
}

impl Token {
    /// The factors of the state's update and that of the output, from the sums of squares of `k` and `q`.
    #[cfg_attr(gpu, inline(always))]
    pub fn factors(&self, layer: &Layer, k_k: f32, q_q: f32) -> (Factors, f32) {
        let k_factor = layer.inverse_norm(k_k);
        let factors = Factors { decay: self.decay, k_factor, strength: self.beta * k_factor };
        (factors, layer.inverse_norm(q_q) * layer.scale)
    }

    /// The token, or if its sequence has `failed` one that makes the state and the output NaN.
    #[cfg_attr(gpu, inline(always))]
    pub fn or_nan(self, failed: bool) -> Self {
        Self { decay: if failed { f32::NAN } else { self.decay }, ..self }
    }

    /// A word that differs from token to token, for the dither of a state that hardly changes.
    #[cfg_attr(gpu, inline(always))]
    pub fn hash(&self) -> u32 {
        self.k[0].to_bits().rotate_left(16) ^ self.q[0].to_bits()
    }

    /// Advances the state, and stores the output as that of `token`. Returns whether the warp's part of
    /// the new state may hold NaN.
    ///
    /// # Safety
    /// The whole CTA calls this, with the next `token` each time. The operands are valid, and have it.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn apply<const K_BY_V: bool>(
        self,
        tile: &Tile<K_BY_V>,
        token: u32,
        state: &mut [Floats; ROWS],
    ) -> bool {
        let (layer, Self { q, k, v, decay, .. }) = (&tile.params.layer, self);
        let products = products::<K_BY_V, 2>(state, [k, q]);
        // SAFETY: the whole CTA is here, and the output has the token.
        unsafe {
            let [s_k, s_q, k_k, q_q, k_q] =
                tile.sum(products, [dot(k, k), dot(q, q), dot(k, q)], token);
            let (factors, q_factor) = self.factors(layer, k_k, q_q);
            let update = factors.update(s_k, v);
            let updates = tile.gather(update);
            tile.lane.store_output(layer, token, || fma(update, k_q, decay * s_q) * q_factor);
            factors.advance::<K_BY_V>(state, updates, k);
            // Whatever is not finite in the old state, the key or the gates has reached the update.
            warp_reduce_max((!update.is_finite()).into()) != 0
        }
    }
}
