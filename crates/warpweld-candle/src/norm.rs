//! The norms, and the epilogue that they share with the all-reduce.

use candle_core::Tensor;
use warpweld::TensorMut;
use warpweld::untyped::{EpilogueArgs, Norm, NormArgs, Residual};

use crate::call::Call;
use crate::error::Result;
use crate::kernels::Kernels;
use crate::pending::Pending;

/// What follows a norm's input or an all-reduce's sum: `norm(input + bias + residual) + beta`.
///
/// Each step is optional, and the default has none. Vectors and the residual have the input's type, or `F32`.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Epilogue<'a> {
    bias: Option<&'a Tensor>,
    residual: Option<&'a Tensor>,
    gamma: Option<&'a Tensor>,
    eps: f32,
    subtracts_mean: bool,
    weight_bias: f32,
    beta: Option<&'a Tensor>,
}

impl<'a> Epilogue<'a> {
    /// An RMSNorm of each row.
    pub fn rms_norm(gamma: &'a Tensor, eps: f32) -> Self {
        Self { gamma: Some(gamma), eps, ..Self::default() }
    }

    /// A LayerNorm of each row.
    pub fn layer_norm(gamma: &'a Tensor, eps: f32) -> Self {
        Self { subtracts_mean: true, ..Self::rms_norm(gamma, eps) }
    }

    /// Adds a vector to each row first.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Adds `residual` before the norm, and overwrites it with that sum. Its clones change with it.
    pub fn add_residual(self, residual: &'a Tensor) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Adds a number to the norm's weights. Gemma's is 1.
    pub fn weight_bias(self, weight_bias: f32) -> Self {
        Self { weight_bias, ..self }
    }

    /// Adds a vector to each row after the norm.
    pub fn beta(self, beta: &'a Tensor) -> Self {
        Self { beta: Some(beta), ..self }
    }

    pub(crate) fn lend<'c>(
        self,
        call: &'c Call<'_>,
        output: Option<TensorMut<'c>>,
    ) -> Result<EpilogueArgs<'c>> {
        let Self { bias, residual, gamma, eps, subtracts_mean, weight_bias, beta } = self;
        let mut args = EpilogueArgs::default();
        args.norm = call.read_some("gamma", gamma)?.map(|gamma| {
            if subtracts_mean { Norm::Layer { gamma, eps } } else { Norm::Rms { gamma, eps } }
        });
        (args.bias, args.beta) = (call.read_some("bias", bias)?, call.read_some("beta", beta)?);
        args.residual =
            residual.map(|it| call.write("residual", it)).transpose()?.map(Residual::InPlace);
        (args.weight_bias, args.output) = (weight_bias, output);
        Ok(args)
    }
}

impl Kernels {
    /// Applies an epilogue to the rows of `input`, which are its last axis.
    pub fn norm<'a>(&'a self, input: &'a Tensor, epilogue: Epilogue<'a>) -> Pending<'a> {
        Pending::new(self, input, input.shape(), move |call, (output, quantized)| {
            let mut args = NormArgs::new(call.read("input", input)?);
            (args.epilogue, args.quantized) = (epilogue.lend(call, output)?, quantized);
            Ok(args.launch(call.device(), call.stream())?)
        })
    }

    /// Returns `input / sqrt(mean(input²) + eps) * gamma`.
    pub fn rms_norm(&self, input: &Tensor, gamma: &Tensor, eps: f32) -> Result<Tensor> {
        self.norm(input, Epilogue::rms_norm(gamma, eps)).launch()
    }
}
