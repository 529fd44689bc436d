//! The routed experts of a test call whose addend is a MoE finalize.

use anyhow::Result;
use fastrand::Rng;
use warpweld::{Element, Experts, View, bf16, f16};
use warpweld_reference::{Storage, moe, sample};

use super::call::{Call, Data, TYPES, Type};
use super::place::Placer;
use crate::harness::image::{Misalignment, TensorLocation, Uploaded};

/// Evaluates `$body` with `$name` as the Rust type of a [`Type`].
macro_rules! with_type {
    ($type:expr, $name:ident => $body:expr) => {
        match $type {
            Type::Bf16 => {
                type $name = bf16;
                $body
            }
            Type::F16 => {
                type $name = f16;
                $body
            }
            Type::F32 => {
                type $name = f32;
                $body
            }
        }
    };
}

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// The choices of each token on the even ranks. The odd ranks have one more.
    pub top_k: usize,
    /// Whether there are indices. Without them, each token has consecutive rows.
    pub is_indexed: bool,
    /// Whether the tables are stored as `[top_k, tokens]`, with padded rows.
    pub is_transposed: bool,
    pub weights: Option<Type>,
    pub factor: f32,
    pub has_shared: bool,
    pub gate: Option<Type>,
}

/// One rank's tensors, on the host.
pub struct Operands<T> {
    routing: Routing,
    top_k: usize,
    rows: usize,
    outputs: Vec<T>,
    indices: Vec<i32>,
    weights: Option<Vec<f32>>,
    gate: Option<Vec<f32>>,
}

/// Where those tensors lie.
pub struct PlacedExperts {
    routing: Routing,
    top_k: usize,
    rows: usize,
    outputs: TensorLocation,
    indices: Option<TensorLocation>,
    weights: Option<TensorLocation>,
    gate: Option<TensorLocation>,
}

impl Routing {
    /// The routing of DeepSeek-V3.
    pub const TYPICAL: Self = Self {
        top_k: 8,
        is_indexed: true,
        is_transposed: false,
        weights: Some(Type::F32),
        factor: 2.5,
        has_shared: true,
        gate: None,
    };

    /// The counts of choices lie on both sides of the ends of the kernels' batches.
    pub fn draw(rng: &mut Rng) -> Self {
        let mut any_type = || TYPES.get(rng.usize(..4)).copied();
        let (weights, gate, has_shared) = (any_type(), any_type(), rng.bool());
        Self {
            top_k: [0, 1, 2, 4, 4, 6, 8, 8, 10, 10, 14][rng.usize(..11)],
            is_indexed: rng.u8(..4) > 0,
            is_transposed: rng.bool(),
            weights,
            factor: [1.0, 2.5, -0.3][rng.usize(..3)],
            has_shared,
            gate: gate.filter(|_| has_shared),
        }
    }

    pub fn operands<T: Storage>(self, call: &Call, rank: usize) -> Operands<T> {
        let ([tokens, hidden], top_k) = (call.shape, self.top_k + rank % 2);
        let seed = if let Data::Seeded(seed) = call.data { seed } else { 0 };
        let (mut rng, rows) = (Rng::with_seed(seed.wrapping_mul(64) + rank as u64), tokens * top_k);
        let mut indices = Vec::from_iter(0..rows as i32);
        if self.is_indexed {
            rng.shuffle(&mut indices);
            indices.iter_mut().filter(|_| rng.u8(..4) == 0).for_each(|index| *index = -1);
        }
        let mut floats = |dtype: Option<Type>, len| {
            Some(with_type!(dtype?, F => sample::uniform::<F>(&mut rng, len, [-0.2, 1.0])))
        };
        let (mut weights, gate) = (floats(self.weights, rows), floats(self.gate, tokens));
        // Engines leave any value in the weight of a choice that is passed over.
        for (weight, _) in
            weights.iter_mut().flatten().zip(&indices).filter(|(_, index)| **index == -1)
        {
            *weight = f32::NAN;
        }
        let outputs = sample::activations(rng.u64(..), rows * hidden);
        Operands { routing: self, top_k, rows, outputs, indices, weights, gate }
    }
}

impl<T: Element + Storage> Operands<T> {
    pub fn finalize(&self, shape: [usize; 2], shared: &[T]) -> Vec<T> {
        moe::finalize(&moe::Experts {
            shape,
            outputs: &self.outputs,
            indices: &self.indices,
            weights: self.weights.as_deref(),
            factor: self.routing.factor,
            shared: self.routing.has_shared.then_some(shared),
            gate: self.gate.as_deref(),
        })
    }

    pub fn place(&self, placer: &mut Placer<'_>) -> PlacedExperts {
        let (&Self { routing, top_k, rows, .. }, hidden) = (self, placer.call.shape[1]);
        let mut floats = |name, dtype: Option<Type>, values: &Option<Vec<f32>>, columns| {
            Some(with_type!(dtype?, F => {
                let values = Vec::from_iter(values.iter().flatten().map(|&value| F::round_from(value)));
                self.table(placer, name, &values, columns)
            }))
        };
        PlacedExperts {
            routing,
            top_k,
            rows,
            weights: floats("weights", routing.weights, &self.weights, top_k),
            gate: floats("gate", routing.gate, &self.gate, 1),
            indices: routing
                .is_indexed
                .then(|| self.table(placer, "indices", &self.indices, top_k)),
            // The ranks' experts differ in size, so they cannot share a symmetric buffer.
            outputs: placer.bytes(
                "outputs",
                [rows, hidden],
                (placer.spot(0).0, false),
                [Some(&self.outputs), None],
            ),
        }
    }

    fn table<E: bytemuck::Pod>(
        &self,
        placer: &mut Placer<'_>,
        name: &str,
        values: &[E],
        columns: usize,
    ) -> TensorLocation {
        let (tokens, padding) = (placer.call.shape[0], placer.spot(1).0.padding);
        let spot = (Misalignment { shift: 1, padding }, false);
        if !self.routing.is_transposed {
            return placer.bytes(name, [tokens, columns], spot, [Some(values), None]);
        }
        let transposed =
            Vec::from_iter((0..values.len()).map(|at| values[at % tokens * columns + at / tokens]));
        placer.bytes(name, [columns, tokens], spot, [Some(&transposed), None])
    }
}

impl PlacedExperts {
    /// # Safety
    /// The tensors were placed in `memory` for `T` and for the shape of `shared`, and stay allocated until the
    /// call has run.
    pub unsafe fn experts<'a, T: Element>(
        &self,
        memory: &Uploaded,
        shared: View<'a, T, 2>,
    ) -> Result<Experts<'a, T>> {
        let (&Self { routing, top_k, rows, .. }, [tokens, hidden]) = (self, shared.shape());
        let strides = |table: TensorLocation| {
            if routing.is_transposed { [1, table.stride] } else { [table.stride, 1] }
        };
        let (outputs, stride) = (memory.address(self.outputs)?, self.outputs.stride);
        // SAFETY: the caller has promised that each location holds a live tensor of this shape and type.
        unsafe {
            let mut experts = match self.indices {
                Some(indices) => Experts::new(
                    View::from_raw_strided(outputs, [rows, hidden], [stride, 1]),
                    View::from_raw_strided(
                        memory.address(indices)?,
                        [tokens, top_k],
                        strides(indices),
                    ),
                ),
                None => Experts::by_token(View::from_raw_strided(
                    outputs,
                    [tokens, top_k, hidden],
                    [top_k * stride, stride, 1],
                )),
            };
            if let Some((dtype, weights)) = routing.weights.zip(self.weights) {
                let (address, shape, strides) =
                    (memory.address(weights)?, [tokens, top_k], strides(weights));
                experts = with_type!(dtype, F => experts.weights(View::<F, 2>::from_raw_strided(address, shape, strides)));
            }
            if let Some((dtype, gate)) = routing.gate.zip(self.gate) {
                let (address, stride) = (memory.address(gate)?, [strides(gate)[0]]);
                experts = with_type!(dtype, F => experts.shared_gate(View::<F, 1>::from_raw_strided(address, [tokens], stride)));
            }
            Ok(if routing.has_shared { experts.shared(shared) } else { experts }
                .factor(routing.factor))
        }
    }
}
