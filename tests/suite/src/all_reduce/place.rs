//! Lays out a call's tensors in a memory image, with the reference's results as their expected contents.

use warpweld::Element;
use warpweld_reference::{Storage, fused};

use super::call::{Call, EPS, Method, Operand, shard};
use super::experts::PlacedExperts;
use super::steps::{Further, Norm, Plain, Quant, Residual, Steps};
use crate::harness::image::{Contents, Image, Misalignment, TensorLocation};
use crate::quantize::{Expected, PerTensorScale};

/// What scales hold before a call. A GEMM would read it as NaN if it stayed in a layout's padding.
const STALE_SCALE: u8 = 0x7F;

/// Where a call's tensors lie. A shard is placed as the full matrix that it is part of.
pub struct Placement {
    pub input: TensorLocation,
    pub experts: Option<PlacedExperts>,
    pub bias: Option<TensorLocation>,
    pub sandwich: Option<TensorLocation>,
    pub branch: Option<TensorLocation>,
    pub residual: Option<TensorLocation>,
    pub residual_out: Option<TensorLocation>,
    pub gamma: Option<TensorLocation>,
    pub beta: Option<TensorLocation>,
    pub output: Option<TensorLocation>,
    /// The codes, the scales that the call writes, and the scale that it reads.
    pub quantized: Option<[TensorLocation; 3]>,
}

/// Adds one rank's tensors of one call to an image.
pub struct Placer<'a> {
    pub call: &'a Call,
    pub image: &'a mut Image,
    pub label: &'a str,
    pub rank: usize,
    pub world: usize,
}

/// A NaN with every bit set would be mistaken for the filler of untouched memory.
fn rounded<T: Storage>(values: impl IntoIterator<Item = f32>) -> Vec<T> {
    values.into_iter().map(|x| if x.is_nan() { T::nan() } else { T::round_from(x) }).collect()
}

impl Placer<'_> {
    pub fn place<T: Element + Storage>(mut self) -> Placement {
        let Self { call, rank, world, .. } = self;
        let (Steps { plain, quant, .. }, [tokens, _]) = (call.steps, call.shape);
        let inputs: Vec<Vec<T>> =
            (0..world).map(|rank| call.values(Operand::Input { rank })).collect();
        let addend = |rank: usize| match call.experts {
            Some(routing) => routing.operands(call, rank).finalize(call.shape, &inputs[rank]),
            None => inputs[rank].clone(),
        };
        let sum = if call.method == Method::Alone {
            addend(rank)
        } else {
            fused::sum((0..world).map(addend))
        };
        let epilogue = self.epilogue::<T>();
        let (z, y) = if sum.is_empty() { Default::default() } else { epilogue.apply(&sum) };
        let y: Vec<T> = rounded(y.into_iter().map(T::widen));

        let filler = vec![T::with_bits(u32::MAX); y.len()];
        let before = if plain == Plain::OverInput { &inputs[rank] } else { &filler };
        let after = match call.method {
            Method::ReduceScatter => self.own_rows(&y, before),
            Method::AllGather => {
                (0..world).flat_map(|rank| &inputs[rank][self.shard(rank)]).copied().collect()
            }
            Method::Barrier => before.clone(),
            _ => y.clone(),
        };
        let over_input = (plain == Plain::OverInput).then_some(&after[..]);
        let input = self.floats(0, "input", tokens, Some(&inputs[rank]), over_input);
        let [residual, residual_out] = match call.further {
            Further::Gpt2 => self.residuals::<f32>(epilogue.residual.clone(), z),
            _ => self.residuals::<T>(epilogue.residual.clone(), z),
        };
        let mut read = |number, name, rows, operand, is_given: bool| {
            is_given
                .then(|| self.floats(number, name, rows, Some(&call.values::<T>(operand)), None))
        };
        Placement {
            input,
            residual,
            residual_out,
            gamma: read(3, "gamma", 1, Operand::Gamma, epilogue.norm.is_some()),
            beta: read(4, "beta", 1, Operand::Beta, epilogue.beta.is_some()),
            bias: read(3, "bias", 1, Operand::Bias, epilogue.bias.is_some()),
            sandwich: read(4, "sandwich", 1, Operand::Sandwich, epilogue.sandwich_norm.is_some()),
            branch: read(2, "branch", tokens, Operand::Branch, epilogue.branch.is_some()),
            output: match plain {
                Plain::Off => None,
                Plain::Apart => Some(self.floats(5, "output", tokens, None, Some(&after))),
                Plain::OverInput => Some(input),
            },
            quantized: quant.map(|quant| self.quantized(quant, &y)),
            experts: call.experts.map(|routing| routing.operands::<T>(call, rank).place(&mut self)),
        }
    }

    fn epilogue<T: Storage>(&self) -> fused::Epilogue {
        let Call { steps: Steps { residual, norm, .. }, further, .. } = *self.call;
        let wide = |operand| self.call.values::<T>(operand).into_iter().map(T::widen).collect();
        let (reads, [own, other, both]) =
            (!matches!(residual, Residual::Off | Residual::OnlyWritten), Further::FACTORS);
        fused::Epilogue {
            bias: (further == Further::Gpt2).then(|| wide(Operand::Bias)),
            sandwich_norm: (further == Further::Gemma).then(|| (wide(Operand::Sandwich), EPS)),
            branch: (further == Further::FalconH1).then(|| (wide(Operand::Branch), own, other)),
            scale: (further == Further::FalconH1).then_some(both),
            residual: reads.then(|| wide(Operand::Residual)),
            f32_z: further == Further::Gpt2 && residual != Residual::Off,
            norm: (norm != Norm::Off).then(|| (wide(Operand::Gamma), EPS)),
            layer_norm: further == Further::Gpt2,
            weight_bias: if further == Further::Gemma { 1.0 } else { 0.0 },
            beta: (norm == Norm::GammaBeta).then(|| wide(Operand::Beta)),
        }
    }

    /// Adds the residual and `residual_out`, as far as the call has them.
    fn residuals<Z: Element + Storage>(
        &mut self,
        old: Option<Vec<f32>>,
        z: Vec<f32>,
    ) -> [Option<TensorLocation>; 2] {
        let (residual, tokens, z) = (self.call.steps.residual, self.call.shape[0], rounded::<Z>(z));
        let filler = vec![Z::with_bits(u32::MAX); z.len()];
        let old_and_new = old.map(rounded::<Z>).map(|old| match residual {
            Residual::InPlace => (old, Some(z.clone())),
            Residual::Sharded => (self.own_rows(&old, &filler), Some(self.own_rows(&z, &filler))),
            Residual::Gathered => (self.own_rows(&old, &filler), Some(z.clone())),
            _ => (old, None),
        });
        [
            old_and_new
                .map(|(old, new)| self.floats(1, "residual", tokens, Some(&old), new.as_deref())),
            matches!(residual, Residual::Apart | Residual::OnlyWritten)
                .then(|| self.floats(2, "residual_out", tokens, None, Some(&z))),
        ]
    }

    fn quantized<T: Element + Storage>(&mut self, quant: Quant, y: &[T]) -> [TensorLocation; 3] {
        let shape @ [tokens, hidden] = self.call.shape;
        let Expected { code, codes, scales, .. } = Expected::new(&quant.case(shape), y);
        let (codes, stale) = (code.pack(&codes), vec![STALE_SCALE; scales.len()]);
        let given = match quant.scale {
            PerTensorScale::Encode(scale) | PerTensorScale::Decode(scale) => scale.to_ne_bytes(),
            _ => [0; 4],
        };
        let (row_bytes, spot, dense) =
            (codes.len().checked_div(tokens), self.spot(6), Default::default());
        [
            self.bytes("codes", [tokens, row_bytes.unwrap_or(hidden)], spot, [None, Some(&codes)]),
            self.bytes("scales", [1, scales.len()], dense, [Some(&stale), Some(&scales)]),
            self.bytes("scale", [1, 4], dense, [Some(&given), None]),
        ]
    }

    /// The elements of a rank's rows.
    fn shard(&self, rank: usize) -> std::ops::Range<usize> {
        let [tokens, hidden] = self.call.shape;
        let rows = shard(tokens, rank, self.world);
        rows.start * hidden..rows.end * hidden
    }

    fn own_rows<E: Copy>(&self, own: &[E], others: &[E]) -> Vec<E> {
        let mut all = others.to_vec();
        all[self.shard(self.rank)].copy_from_slice(&own[self.shard(self.rank)]);
        all
    }

    /// The misalignment of the operand with this number, and whether it is symmetric.
    pub fn spot(&self, number: usize) -> (Misalignment, bool) {
        let (skew, only) = self.call.skew;
        let symmetric = self.call.symmetric[usize::from(number > 0)];
        // Only symmetric operands need the same layout on all ranks, so rank 1 differs in the others.
        let is_skewed = only.is_none_or(|only| only == number) && (symmetric || self.rank != 1);
        (if is_skewed { skew } else { Misalignment::default() }, symmetric)
    }

    fn floats<E: Element + Storage>(
        &mut self,
        number: usize,
        name: &str,
        rows: usize,
        before: Option<&[E]>,
        after: Option<&[E]>,
    ) -> TensorLocation {
        let is_nan = |bytes: &[u8]| bytemuck::pod_read_unaligned::<E>(bytes).is_nan();
        let (name, spot) = (format!("`{name}` of {}", self.label), self.spot(number));
        self.image.place_at(
            name,
            [rows, self.call.shape[1]],
            spot,
            Contents { before, after, is_nan },
        )
    }

    /// Adds a tensor that is compared byte for byte.
    pub fn bytes<E: bytemuck::Pod>(
        &mut self,
        name: &str,
        shape: [usize; 2],
        spot: (Misalignment, bool),
        [before, after]: [Option<&[E]>; 2],
    ) -> TensorLocation {
        let name = format!("`{name}` of {}", self.label);
        self.image.place_at(name, shape, spot, Contents { before, after, is_nan: |_| false })
    }
}
