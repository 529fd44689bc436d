//! One rank's part of a model: its share of the weights, the residual, and the calls that update that.

use std::ops::Range;

use anyhow::{Error, Result};
use warpweld::{AllReduce, Device, Element, Group, Stream, ViewMut, bf16};
use warpweld_reference::compare;

use super::experts::Routed;
use super::weights::{HIDDEN, generated, linear, vector};
use crate::harness::Rank;
use crate::models::matrix::{Matrix, Tensor};
use crate::models::vectors::{self, EPS, TOKENS};

/// The relative error that bf16 leaves after a few layers.
pub const TOLERANCE: f64 = 0.015;

#[derive(Clone, Copy, PartialEq)]
pub enum Norm {
    Rms,
    /// RMSNorm with `1 + w`.
    Gemma,
    Layer,
    LayerWithBeta,
}

/// What a rank adds to an all-reduce.
pub enum Addend {
    Product(Matrix),
    Experts(Box<Routed>),
}

/// What a model does between the sum and the residual.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    None,
    Bias(&'a str),
    Sandwich(&'a str),
    Scale(f32),
    Branch(&'a Matrix, [f32; 2]),
}

enum Residual {
    Bf16(Tensor),
    F32(Tensor<f32>),
}

impl Step<'_> {
    fn add_to<'a, I>(
        self,
        call: AllReduce<'a, bf16, I>,
        operand: &'a Option<Tensor>,
    ) -> AllReduce<'a, bf16, I> {
        match (self, operand) {
            (Self::Bias(_), Some(bias)) => call.bias(bias.vector()),
            (Self::Sandwich(_), Some(gamma)) => call.sandwich_norm(gamma.vector(), EPS),
            (Self::Branch(_, [own, other]), Some(branch)) => {
                call.add_branch(branch.view(), own, other)
            }
            (Self::Scale(factor), _) => call.scale(factor),
            _ => call,
        }
    }
}

impl Residual {
    fn add_to<'a, I>(&'a mut self, call: AllReduce<'a, bf16, I>) -> AllReduce<'a, bf16, I> {
        match self {
            Self::Bf16(residual) => call.add_residual(residual.view_mut()),
            Self::F32(residual) => call.add_residual_f32(residual.view_mut()),
        }
    }
}

pub struct Model<'a> {
    pub rank: &'a Rank<'a>,
    pub device: &'a Device,
    pub stream: &'a Stream,
    /// transformers' name of the model's type.
    pub family: &'static str,
    norm: Norm,
    group: Group,
    residual: Residual,
}

/// Ends any builder with the model's norm.
macro_rules! with_norm {
    ($call:expr, $norm:expr, $weights:expr) => {{
        let [gamma, beta] = $weights.each_ref().map(Tensor::vector);
        match $norm {
            Norm::Rms => $call.rms_norm(gamma, EPS),
            Norm::Gemma => $call.rms_norm(gamma, EPS).weight_bias(1.0),
            Norm::Layer => $call.layer_norm(gamma, EPS),
            Norm::LayerWithBeta => $call.layer_norm(gamma, EPS).beta(beta),
        }
    }};
}

impl<'a> Model<'a> {
    /// Returns the model, and the result of its first norm, which needs no group.
    pub fn start(
        rank: &'a Rank,
        family: &'static str,
        norm: Norm,
        name: &str,
    ) -> Result<(Self, Matrix)> {
        let (device, stream, input) =
            (&rank.device, &rank.stream, generated("input", [TOKENS, HIDDEN]));
        let group = rank.group(TOKENS * HIDDEN * size_of::<f32>())?;
        let residual = match family {
            "mamba2" => Residual::F32(input.to(device)?),
            _ => Residual::Bf16(input.to(device)?),
        };
        let model = Self { rank, device, stream, family, norm, group, residual };
        let mut x = model.upload(&input)?;
        model.norm_in_place(x.view_mut(), name)?;
        Ok((model, x.read(stream)?))
    }

    pub fn upload(&self, matrix: &Matrix) -> Result<Tensor> {
        matrix.to(self.device)
    }

    /// This rank's share of `len` rows or columns.
    pub fn share(&self, len: usize) -> Range<usize> {
        let each = len / self.rank.world;
        self.rank.index * each..(self.rank.index + 1) * each
    }

    /// This rank's share of each of the sections that a fused projection has. A section of one head,
    /// given as `(1, width)`, is on every rank.
    pub fn shares(&self, sections: &[(usize, usize)]) -> Vec<usize> {
        let (mut rows, mut start) = (Vec::new(), 0);
        for &(heads, width) in sections {
            let own = if heads == 1 { 0..width } else { self.share(heads * width) };
            rows.extend(own.map(|row| start + row));
            start += heads * width;
        }
        rows
    }

    /// The product that gives this rank its share of `outputs`.
    pub fn column_parallel(&self, x: &Matrix, module: &str, name: &str, outputs: usize) -> Matrix {
        x.times(&linear(module, name, [outputs, x.columns]).take_rows(self.share(outputs)))
    }

    /// The product of this rank's share of the inputs, which the ranks must then sum.
    pub fn row_parallel(&self, x: &Matrix, module: &str, name: &str) -> Matrix {
        let inputs = x.columns * self.rank.world;
        x.times(&linear(module, name, [HIDDEN, inputs]).take_columns(self.share(inputs)))
    }

    fn norm_weights(&self, name: &str, len: usize) -> Result<[Tensor; 2]> {
        let part = |part| self.upload(&vector(&format!("{name}.{part}"), len));
        Ok([part("weight")?, part("bias")?])
    }

    pub fn norm_in_place<const N: usize>(&self, x: ViewMut<bf16, N>, name: &str) -> Result<()> {
        let weights = self.norm_weights(name, x.shape()[N - 1])?;
        with_norm!(self.device.norm_in_place(x), self.norm, weights).launch(self.stream)?;
        Ok(self.stream.synchronize()?)
    }

    /// Sums the ranks' addends, applies `step`, updates the residual, and returns the norm `name` of it.
    pub fn all_reduce(&mut self, addend: Addend, step: Step, name: &str) -> Result<Matrix> {
        let weights = self.norm_weights(name, HIDDEN)?;
        let operand = match step {
            Step::Bias(name) | Step::Sandwich(name) => Some(self.upload(&vector(name, HIDDEN))?),
            Step::Branch(branch, _) => Some(self.upload(branch)?),
            Step::None | Step::Scale(_) => None,
        };
        let mut y = Tensor::new(self.device, [TOKENS, HIDDEN])?;
        let (norm, residual) = (self.norm, &mut self.residual);
        // The builders of the two addends have different types.
        macro_rules! launch {
            ($call:expr) => {{
                let call = with_norm!(residual.add_to(step.add_to($call, &operand)), norm, weights);
                together(self.rank, || call.output(y.view_mut()).launch(self.stream))?
            }};
        }
        match addend {
            Addend::Product(x) => {
                let x = x.to(self.device)?;
                launch!(self.group.all_reduce(x.view()));
            }
            Addend::Experts(routed) => launch!(self.group.all_reduce_moe(routed.experts()?)),
        }
        y.read(self.stream)
    }

    /// Sums a tensor over the ranks, and does nothing else.
    pub fn sum<T: Element>(&mut self, x: ViewMut<T, 2>) -> Result<()> {
        together(self.rank, || self.group.all_reduce_in_place(x).launch(self.stream))
    }

    /// Compares the result of the last norm with transformers'.
    pub fn finish(mut self, y: &Matrix, tolerance: f64) -> Result<()> {
        self.group.synchronize(self.stream)?;
        let expected = vectors::load(self.family, "output")?.values;
        let expected = Vec::from_iter(expected.into_iter().map(f64::from));
        compare::near(self.family, &y.values, &expected, tolerance).map_err(Error::msg)
    }
}

/// Ranks that share a GPU must neither free memory nor load kernels while another's kernel waits for them.
fn together(rank: &Rank, launch: impl FnOnce() -> warpweld::Result<()>) -> Result<()> {
    rank.host_barrier()?;
    launch()?;
    Ok(rank.stream.synchronize()?)
}
