//! The dense MLPs, up to the product that the ranks sum.

use anyhow::Result;
use warpweld::{Activation, DecodeScale, E4m3, QuantizedMut};
use warpweld_reference::casts::Code;

use super::model::Model;
use super::weights::{HIDDEN, linear, vector};
use crate::models::matrix::{Matrix, Tensor};
use crate::models::vectors::TOKENS;

const FP8_GROUP: usize = 128;

/// The width of the model's MLPs and experts.
pub fn width(model: &Model) -> usize {
    if model.family == "deepseek_v3" { 4 * FP8_GROUP } else { 96 }
}

/// Applies an activation to each batch of `TOKENS` rows, of which `counts` says how many are valid.
/// Returns what the next product reads. For DeepSeek-V3 that is FP8 in groups, which is decoded here.
pub fn activate(
    model: &Model,
    activation: Activation,
    x: &Matrix,
    counts: &[i32],
) -> Result<Matrix> {
    let (device, stream) = (model.device, model.stream);
    let columns = if activation == Activation::ReluSquared { x.columns } else { x.columns / 2 };
    let (shape, matrix) = ([counts.len(), TOKENS, columns], [x.rows(), columns]);
    let (x, counts) = (model.upload(x)?, device.upload(counts)?);
    let call = device.activation(activation, x.view().reshape([shape[0], TOKENS, x.shape[1]])?);
    let mut call = call.row_counts(counts.view([shape[0]])?);
    if model.family == "falcon_h1" {
        call = call.gate_factor(1.7);
    }
    if model.family != "deepseek_v3" {
        let mut y = Tensor::new(device, matrix)?;
        call.output(y.view_mut().reshape(shape)?).launch(stream)?;
        return y.read(stream);
    }
    let mut codes = device.zeros::<E4m3>(shape.iter().product())?;
    let (groups, mut scales) =
        (codes.len() / FP8_GROUP, device.zeros::<DecodeScale>(codes.len() / FP8_GROUP)?);
    call.quantize(QuantizedMut::fp8_per_group(codes.view_mut(shape)?, scales.view_mut([groups])?))
        .launch(stream)?;
    let (codes, scales) = (codes.read(stream)?, scales.read(stream)?);
    let decode = |at: usize| Code::E4m3.decode(codes[at].0) * scales[at / FP8_GROUP].0;
    Ok(Matrix::from_fn(matrix, |row, column| decode(row * columns + column)))
}

/// An MLP with `up_proj` and `down_proj`, and with `gate_proj` if the activation has a gate.
pub fn dense(model: &Model, x: &Matrix, module: &str, activation: Activation) -> Result<Matrix> {
    let names = &["gate_proj", "up_proj"][usize::from(activation == Activation::ReluSquared)..];
    let parts = Vec::from_iter(
        names.iter().map(|name| model.column_parallel(x, module, name, width(model))),
    );
    let y = activate(model, activation, &Matrix::beside(&parts), &[TOKENS as i32])?;
    Ok(model.row_parallel(&y, module, "down_proj"))
}

/// Granite's shared expert has the gate and the up projection in one.
pub fn of_granite(model: &Model, x: &Matrix, module: &str) -> Result<Matrix> {
    let weights = linear(module, "input_linear", [2 * width(model), HIDDEN]);
    let both = x.times(&weights.take_rows(model.shares(&[(width(model), 1); 2])));
    let y = activate(model, Activation::SwiGlu, &both, &[TOKENS as i32])?;
    Ok(model.row_parallel(&y, module, "output_linear"))
}

/// GPT-2 stores its weights as `[inputs, outputs]`. The activation adds the first product's bias.
pub fn of_gpt_2(model: &Model, x: &Matrix, module: &str) -> Result<Matrix> {
    let (width, own) = (width(model), model.share(width(model)));
    let weights = linear(module, "c_fc", [HIDDEN, width]).transposed().take_rows(own.clone());
    let bias = vector(&format!("{module}.c_fc.bias"), width).take_rows(own.clone());
    let (x, bias) = (model.upload(&x.times(&weights))?, model.upload(&bias)?);
    let mut y = Tensor::new(model.device, x.shape)?;
    let gelu = model.device.activation(Activation::GeluTanh, x.view()).bias(bias.vector());
    gelu.output(y.view_mut()).launch(model.stream)?;
    let weights = linear(module, "c_proj", [width, HIDDEN]).take_rows(own).transposed();
    Ok(y.read(model.stream)?.times(&weights))
}
