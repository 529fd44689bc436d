//! The layer of each family. A hybrid model has one layer of each of its kinds.

use anyhow::Result;
use warpweld::Activation::{ClampedSwiGlu, GeGluTanh, ReluSquared, SwiGlu};

use super::attention::{self, Kind};
use super::experts::{self, Split};
use super::model::Addend::{Experts, Product};
use super::model::{Model, Norm, Step, TOLERANCE};
use super::weights::{HIDDEN, linear};
use super::{delta_net, mamba, mlp};
use crate::harness::Rank;
use crate::models::matrix::Matrix;

const INPUT_NORM: &str = "layers.0.input_layernorm";
const ATTENTION: &str = "layers.0.self_attn";
const ATTENTION_NORM: &str = "layers.0.post_attention_layernorm";
const MLP: &str = "layers.0.mlp";
const EXPERTS: &str = "layers.0.mlp.experts";

/// The first half of most layers. Returns the MLP's input.
fn through_attention<'a>(
    rank: &'a Rank,
    family: &'static str,
    kind: Kind,
) -> Result<(Model<'a>, Matrix)> {
    let (mut model, x) = Model::start(rank, family, Norm::Rms, INPUT_NORM)?;
    let partial = attention::grouped(&model, &x, ATTENTION, kind)?;
    let step =
        if kind == Kind::Sinks { Step::Bias("layers.0.self_attn.o_proj.bias") } else { Step::None };
    let x = model.all_reduce(Product(partial), step, ATTENTION_NORM)?;
    Ok((model, x))
}

fn dense(rank: &Rank, family: &'static str, kind: Kind) -> Result<()> {
    let (mut model, x) = through_attention(rank, family, kind)?;
    let y = model.all_reduce(Product(mlp::dense(&model, &x, MLP, SwiGlu)?), Step::None, "norm")?;
    model.finish(&y, TOLERANCE)
}

pub fn llama(rank: &Rank) -> Result<()> {
    dense(rank, "llama", Kind::Plain)
}

pub fn qwen3(rank: &Rank) -> Result<()> {
    dense(rank, "qwen3", Kind::HeadNorms)
}

pub fn qwen3_moe(rank: &Rank) -> Result<()> {
    let (mut model, x) = through_attention(rank, "qwen3_moe", Kind::HeadNorms)?;
    let routed = experts::run(&model, &x, EXPERTS, SwiGlu, Split::Experts)?;
    let y = model.all_reduce(Experts(routed.into()), Step::None, "norm")?;
    model.finish(&y, TOLERANCE)
}

/// A layer with the delta net, and then one with gated attention.
fn hybrid_qwen(rank: &Rank, family: &'static str) -> Result<()> {
    let (mut model, mut x) = Model::start(rank, family, Norm::Gemma, INPUT_NORM)?;
    for (layer, next_norm) in [("layers.0", "layers.1.input_layernorm"), ("layers.1", "norm")] {
        let partial = match layer {
            "layers.0" => delta_net::block(&model, &x, "layers.0.linear_attn")?,
            _ => attention::grouped(&model, &x, "layers.1.self_attn", Kind::Gated)?,
        };
        x = model.all_reduce(
            Product(partial),
            Step::None,
            &format!("{layer}.post_attention_layernorm"),
        )?;
        let module = format!("{layer}.mlp");
        let addend = if family == "qwen3_next" {
            let mut routed =
                experts::run(&model, &x, &format!("{module}.experts"), SwiGlu, Split::Width)?;
            let shared = mlp::dense(&model, &x, &format!("{module}.shared_expert"), SwiGlu)?;
            let logits = x.times(&linear(&module, "shared_expert_gate", [1, HIDDEN]));
            (routed.shared, routed.logits) =
                (Some(model.upload(&shared)?), Some(model.upload(&logits)?));
            Experts(routed.into())
        } else {
            Product(mlp::dense(&model, &x, &module, SwiGlu)?)
        };
        x = model.all_reduce(addend, Step::None, next_norm)?;
    }
    model.finish(&x, TOLERANCE)
}

pub fn qwen3_next(rank: &Rank) -> Result<()> {
    hybrid_qwen(rank, "qwen3_next")
}

pub fn qwen3_5(rank: &Rank) -> Result<()> {
    hybrid_qwen(rank, "qwen3_5_text")
}

pub fn deepseek_v3(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "deepseek_v3", Norm::Rms, INPUT_NORM)?;
    let partial = attention::latent(&model, &x, ATTENTION)?;
    let x = model.all_reduce(Product(partial), Step::None, ATTENTION_NORM)?;
    let mut routed = experts::run(&model, &x, EXPERTS, SwiGlu, Split::Width)?;
    let shared = mlp::dense(&model, &x, "layers.0.mlp.shared_experts", SwiGlu)?;
    (routed.factor, routed.shared) = (2.5, Some(model.upload(&shared)?));
    let y = model.all_reduce(Experts(routed.into()), Step::None, "norm")?;
    // FP8 has three bits of mantissa, and transformers' model does not quantize.
    model.finish(&y, 0.03)
}

pub fn gpt_oss(rank: &Rank) -> Result<()> {
    let (mut model, x) = through_attention(rank, "gpt_oss", Kind::Sinks)?;
    let activation = ClampedSwiGlu { alpha: 1.702, limit: 1.0 };
    let routed = experts::run(&model, &x, EXPERTS, activation, Split::Width)?;
    let y = model.all_reduce(Experts(routed.into()), Step::None, "norm")?;
    model.finish(&y, TOLERANCE)
}

pub fn gemma_3(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "gemma3_text", Norm::Gemma, INPUT_NORM)?;
    let partial = attention::grouped(&model, &x, ATTENTION, Kind::HeadNorms)?;
    let sandwich = Step::Sandwich("layers.0.post_attention_layernorm.weight");
    let x = model.all_reduce(Product(partial), sandwich, "layers.0.pre_feedforward_layernorm")?;
    let sandwich = Step::Sandwich("layers.0.post_feedforward_layernorm.weight");
    let y = model.all_reduce(Product(mlp::dense(&model, &x, MLP, GeGluTanh)?), sandwich, "norm")?;
    model.finish(&y, TOLERANCE)
}

pub fn nemotron_h(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "nemotron_h", Norm::Rms, "layers.0.norm")?;
    let partial = mamba::mixer(&mut model, &x, "layers.0.mixer", mamba::Kind::Groups)?;
    let x = model.all_reduce(Product(partial), Step::None, "layers.1.norm")?;
    let partial = mlp::dense(&model, &x, "layers.1.mixer", ReluSquared)?;
    let x = model.all_reduce(Product(partial), Step::None, "layers.2.norm")?;
    let partial = attention::grouped(&model, &x, "layers.2.mixer", Kind::Plain)?;
    let x = model.all_reduce(Product(partial), Step::None, "layers.3.norm")?;
    let mut routed =
        experts::run(&model, &x, "layers.3.mixer.experts", ReluSquared, Split::Experts)?;
    let shared = mlp::dense(&model, &x, "layers.3.mixer.shared_experts", ReluSquared)?;
    (routed.factor, routed.shared) = (2.5, Some(model.upload(&shared)?));
    let y = model.all_reduce(Experts(routed.into()), Step::None, "norm_f")?;
    model.finish(&y, TOLERANCE)
}

pub fn granite_4_h(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "granitemoehybrid", Norm::Rms, INPUT_NORM)?;
    let partial = mamba::mixer(&mut model, &x, "layers.0.mamba", mamba::Kind::OneGroup)?;
    let x = model.all_reduce(Product(partial), Step::Scale(0.22), ATTENTION_NORM)?;
    let mut routed =
        experts::run(&model, &x, "layers.0.block_sparse_moe.experts", SwiGlu, Split::Width)?;
    routed.shared = Some(model.upload(&mlp::of_granite(&model, &x, "layers.0.shared_mlp")?)?);
    let y = model.all_reduce(Experts(routed.into()), Step::Scale(0.22), "norm")?;
    model.finish(&y, TOLERANCE)
}

pub fn falcon_h1(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "falcon_h1", Norm::Rms, INPUT_NORM)?;
    let mut branch = model.upload(&attention::grouped(&model, &x, ATTENTION, Kind::Plain)?)?;
    model.sum(branch.view_mut())?;
    let partial = mamba::mixer(&mut model, &x, "layers.0.mamba", mamba::Kind::BareGate)?;
    let both = Step::Branch(&branch.read(model.stream)?, [0.7, 1.3]);
    let x = model.all_reduce(Product(partial), both, "layers.0.pre_ff_layernorm")?;
    let partial = mlp::dense(&model, &x, "layers.0.feed_forward", SwiGlu)?;
    let y = model.all_reduce(Product(partial), Step::Scale(0.6), "final_layernorm")?;
    model.finish(&y, TOLERANCE)
}

/// Attention and the MLP run side by side, so each rank adds its two products, and one all-reduce is enough.
pub fn command_r(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "cohere", Norm::Layer, INPUT_NORM)?;
    let mut both = model.upload(&attention::grouped(&model, &x, ATTENTION, Kind::Plain)?)?;
    let of_mlp = model.upload(&mlp::dense(&model, &x, MLP, SwiGlu)?)?;
    model.device.norm(of_mlp.view()).add_residual(both.view_mut()).launch(model.stream)?;
    let y = model.all_reduce(Product(both.read(model.stream)?), Step::None, "norm")?;
    model.finish(&y, TOLERANCE)
}

pub fn gpt_2(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "gpt2", Norm::LayerWithBeta, "h.0.ln_1")?;
    let partial = attention::of_gpt_2(&model, &x, "h.0.attn");
    let x = model.all_reduce(Product(partial), Step::Bias("h.0.attn.c_proj.bias"), "h.0.ln_2")?;
    let partial = mlp::of_gpt_2(&model, &x, "h.0.mlp")?;
    let y = model.all_reduce(Product(partial), Step::Bias("h.0.mlp.c_proj.bias"), "ln_f")?;
    model.finish(&y, TOLERANCE)
}

/// transformers' Mamba2, whose residual is `f32`.
pub fn mamba2(rank: &Rank) -> Result<()> {
    let (mut model, x) = Model::start(rank, "mamba2", Norm::Rms, "layers.0.norm")?;
    let partial = mamba::mixer(&mut model, &x, "layers.0.mixer", mamba::Kind::OneGroup)?;
    let y = model.all_reduce(Product(partial), Step::None, "norm_f")?;
    model.finish(&y, TOLERANCE)
}
