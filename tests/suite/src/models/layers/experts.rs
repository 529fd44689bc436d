//! The routed experts, up to the rows that the all-reduce combines.

use anyhow::Result;
use warpweld::{Activation, Buffer, Experts, bf16};

use super::mlp::{activate, width};
use super::model::Model;
use super::weights::{HIDDEN, generated, product};
use crate::models::matrix::{Matrix, Tensor};
use crate::models::vectors::{self, TOKENS};

const EXPERTS: usize = 4;

/// The operands of the finalize.
pub struct Routed {
    outputs: Tensor,
    indices: Buffer<i32>,
    weights: Tensor<f32>,
    pub factor: f32,
    pub shared: Option<Tensor>,
    /// The shared expert's gate, before its sigmoid.
    pub logits: Option<Tensor>,
}

impl Routed {
    pub fn experts(&self) -> Result<Experts<'_, bf16>> {
        let experts = Experts::new(self.outputs.view(), self.indices.view(self.weights.shape)?);
        let mut experts = experts.weights(self.weights.view()).factor(self.factor);
        if let Some(shared) = &self.shared {
            experts = experts.shared(shared.view());
        }
        Ok(self
            .logits
            .as_ref()
            .map_or(experts, |logits| experts.shared_gate_logits(logits.vector())))
    }
}

/// How the ranks divide the experts.
#[derive(Clone, Copy, PartialEq)]
pub enum Split {
    /// Each rank has a share of every expert's width.
    Width,
    /// Each rank has some whole experts. A choice of any other has the index -1.
    Experts,
}

/// Sorts the tokens into a batch for each expert, and runs those.
pub fn run(
    model: &Model,
    x: &Matrix,
    module: &str,
    activation: Activation,
    split: Split,
) -> Result<Routed> {
    let routing = |part| vectors::load(model.family, &format!("{module}.{part}"));
    let (chosen, weights, width) = (routing("indices")?, routing("weights")?, width(model));
    let (experts, columns) = match split {
        Split::Width => (0..EXPERTS, model.share(width)),
        Split::Experts => (model.share(EXPERTS), 0..width),
    };
    let mut indices = vec![-1; chosen.values.len()];
    let (mut counts, mut batches, mut downs) = (Vec::new(), Vec::new(), Vec::new());
    for (batch, expert) in experts.clone().enumerate() {
        let mut tokens = Vec::new();
        for choice in (0..indices.len()).filter(|&choice| chosen.values[choice] == expert as f32) {
            indices[choice] = (batch * TOKENS + tokens.len()) as i32;
            tokens.push(choice / chosen.columns);
        }
        counts.push(tokens.len() as i32);
        tokens.resize(TOKENS, 0);
        let part = |name, [rows, columns]: [usize; 2]| {
            let all = product(&format!("{module}.{name}"), [EXPERTS * rows, columns]);
            all.take_rows(expert * rows..(expert + 1) * rows)
        };
        let (x, own) = (x.take_rows(tokens), columns.clone());
        batches.push(match activation {
            Activation::ReluSquared => x.times(&part("up_proj", [width, HIDDEN]).take_rows(own)),
            Activation::SwiGlu => {
                let rows = own.clone().chain(own.map(|row| width + row));
                x.times(&part("gate_up_proj", [2 * width, HIDDEN]).take_rows(rows))
            }
            // gpt-oss stores its weights as `[inputs, outputs]`, and its gates alternate with the rest.
            _ => {
                let bias = generated(&format!("{module}.gate_up_proj_bias"), [EXPERTS, 2 * width]);
                let all = x.times(&part("gate_up_proj", [HIDDEN, 2 * width]).transposed());
                all.plus(&bias.take_rows([expert])).take_columns(2 * own.start..2 * own.end)
            }
        });
        let down = match model.family {
            "gpt_oss" => part("down_proj", [width, HIDDEN]).transposed(),
            _ => part("down_proj", [HIDDEN, width]),
        };
        downs.push(down.take_columns(columns.clone()));
    }

    let y = activate(model, activation, &Matrix::stacked(&batches), &counts)?;
    let biases = generated(&format!("{module}.down_proj_bias"), [EXPERTS, HIDDEN]);
    let output = |(batch, expert): (usize, usize)| {
        let y = y.take_rows(batch * TOKENS..(batch + 1) * TOKENS).times(&downs[batch]);
        // Each expert has a bias of its own, so one rank's product adds it.
        let adds_bias = model.family == "gpt_oss" && model.rank.index == 0;
        if adds_bias { y.plus(&biases.take_rows([expert])) } else { y }
    };
    Ok(Routed {
        outputs: model
            .upload(&Matrix::stacked(&Vec::from_iter(experts.enumerate().map(output))))?,
        indices: model.device.upload(&indices)?,
        weights: weights.to(model.device)?,
        factor: 1.0,
        shared: None,
        logits: None,
    })
}
