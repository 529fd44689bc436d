//! Tests `warpweld run delta-rule` against the reference, on files in several forms, and on bad files.

use anyhow::{Error, Result, ensure};
use safetensors::Dtype::{BF16, F32, F64, I8, I32, I64};
use warpweld::bf16;
use warpweld_reference::casts::Code;
use warpweld_reference::delta::{Layer, Tokens, transposed};
use warpweld_reference::ssd::state_values;
use warpweld_reference::{compare, sample};

use super::forms::same_output;
use super::tensors::Tensors;
use super::{Files, once};
use crate::harness::{Machine, Test};

const RUN: &str = "delta-rule";
const TOKENS: usize = 6;
/// The heads of the values, which share one head of keys.
const HEADS: usize = 2;
const K: usize = 16;
const V: usize = 8;

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/delta_rule/prompts", prompts),
        Test::alone("command/delta_rule/steps", steps),
        Test::alone("command/delta_rule/codes", codes).only(once),
        Test::alone("command/delta_rule/forms", forms).only(once),
        Test::alone("command/delta_rule/refusals", refusals).only(once),
    ]
}

/// A layer with Qwen's options, its tokens, and a file of both whose gates are `a` and `b`.
fn qwen() -> (Layer, Tokens, Tensors) {
    let layer = sample::delta_layer(1, [1, HEADS, K, V]);
    let tokens = sample::delta_tokens::<bf16>(1, &layer, TOKENS);
    let mut file = activations(&tokens, ["a", "b"]).noted("use_qk_l2norm_in_kernel", "True");
    for (name, vector) in [("A_log", &layer.a_log), ("dt_bias", &layer.dt_bias)] {
        file = file.with(name, F32, &[HEADS], vector.as_deref().unwrap_or_default());
    }
    (layer, tokens, file)
}

/// A layer whose file has finished gates and unit keys, as FLA's functions take them by default.
fn plain() -> (Layer, Tokens, Tensors) {
    let layer =
        Layer { key_heads: 1, heads: HEADS, key_size: K, value_size: V, ..Layer::default() };
    let tokens = sample::delta_tokens::<bf16>(2, &layer, TOKENS);
    let file = activations(&tokens, ["g", "beta"]);
    (layer, tokens, file)
}

fn activations(tokens: &Tokens, [g, beta]: [&str; 2]) -> Tensors {
    let narrow = |values: &[f32]| Vec::from_iter(values.iter().map(|&it| bf16::from_f32(it)));
    Tensors::default()
        .with("q", BF16, &[TOKENS, 1, K], &narrow(&tokens.q))
        .with("k", BF16, &[TOKENS, 1, K], &narrow(&tokens.k))
        .with("v", BF16, &[TOKENS, HEADS, V], &narrow(&tokens.v))
        .with(g, F32, &[TOKENS, HEADS], &tokens.g)
        .with(beta, F32, &[TOKENS, HEADS], &tokens.beta)
}

/// Gives the tokens of a file two axes.
fn batched(file: &Tensors, batch: [usize; 2]) -> Tensors {
    let mut file = file.clone();
    for tensor in file.by_name.values_mut().filter(|tensor| tensor.shape[0] == TOKENS) {
        tensor.shape.splice(..1, batch);
    }
    file
}

/// Three states of `[HEADS, V, K]`.
fn some_states() -> Vec<f32> {
    sample::activations::<f32>(3, 3 * HEADS * V * K)
}

/// Runs each token on the state of its slot, and checks the file's outputs and its tensor `states`.
fn check(
    (layer, tokens): (&Layer, &Tokens),
    slots: [usize; TOKENS],
    found: &Tensors,
    (states, is_v_first): (&str, bool),
) -> Result<()> {
    let (mut pool, mut o) = (Vec::from_iter(some_states().into_iter().map(f64::from)), Vec::new());
    for (token, slot) in slots.into_iter().enumerate() {
        for (head, state) in pool.chunks_mut(V * K).skip(slot * HEADS).take(HEADS).enumerate() {
            o.extend(layer.recur(tokens, token..token + 1, head, state));
        }
    }
    let found_o = Vec::from_iter(found.values("o")?.into_iter().map(bf16::to_f32));
    compare::near("o", &found_o, &o, 1e-2).map_err(Error::msg)?;
    let pool = if is_v_first { pool } else { transposed(&pool, [V, K]) };
    compare::near(states, &found.values(states)?, &pool, 1e-2).map_err(Error::msg)
}

fn prompts(machine: Machine) -> Result<()> {
    let run = |file: Tensors| {
        Files::new(machine, &file.with("cu_seqlens", I32, &[4], &[0, 4, 4, 6]))?.run(RUN, None)
    };
    let (slots, (layer, tokens, file)) = ([0, 0, 0, 0, 2, 2], plain());
    let k_first = transposed(&some_states(), [V, K]);
    let found = run(file.with("initial_states", F32, &[3, HEADS, K, V], &k_first))?;
    check((&layer, &tokens), slots, &found, ("final_states", false))?;

    let (layer, tokens, file) = qwen();
    let layer = Layer { beta_scale: Some(2.0), scale: Some(0.5), ..layer };
    let params = r#"{"allow_neg_eigval": true, "scale": 0.5, "state_v_first": true}"#;
    let file = file.with("initial_states", F32, &[3, HEADS, V, K], &some_states());
    check((&layer, &tokens), slots, &run(file.noted("params", params))?, ("final_states", true))
}

fn steps(machine: Machine) -> Result<()> {
    let (layer, tokens, file) = qwen();
    let file = file.with("pool_before", F32, &[3, HEADS, V, K], &some_states());
    let run = |file: Tensors, kind| {
        Files::new(machine, &file.noted("state_v_first", "1").noted("kind", kind))?.run(RUN, None)
    };
    let found = run(batched(&file, [3, 2]).with("slots", I32, &[2], &[2, 0]), "decode")?;
    check((&layer, &tokens), [2, 0, 2, 0, 2, 0], &found, ("pool_after", true))?;

    // Only the last token's state is kept, in the slot that the sequence starts from.
    let table = file.with("slots", I32, &[1, TOKENS], &[0, -1, -1, -1, -1, 1]);
    let found = run(table.with("num_accepted_tokens", I32, &[1], &[TOKENS as i32]), "speculate")?;
    let (mut pool, each) = (found.values::<f32>("pool_after")?, HEADS * V * K);
    ensure!(pool[..each] != some_states()[..each], "the first token's state was not stored");
    pool[..each].copy_from_slice(&some_states()[..each]);
    let found = found.with("pool_after", F32, &[pool.len()], &pool);
    check((&layer, &tokens), [1; TOKENS], &found, ("pool_after", true))
}

/// States of 8 bits have a scale for each value channel, even where that is their last axis.
fn codes(machine: Machine) -> Result<()> {
    let file = qwen().2;
    let exact = Files::new(machine, &file)?.run(RUN, None)?.values::<f32>("final_states")?;
    let found = Files::new(machine, &file.noted("state_dtype", "i8"))?.run(RUN, None)?;
    let (codes, scales) = (found.get("final_states")?, found.get("final_scales")?);
    ensure!(codes.dtype == I8 && codes.shape == [1, HEADS, K, V] && scales.shape == [1, HEADS, V]);
    let codes = transposed(&found.values::<u8>("final_states")?, [K, V]);
    let states = state_values(Code::Int8, &codes, &found.values("final_scales")?);
    let exact = Vec::from_iter(transposed(&exact, [K, V]).into_iter().map(f64::from));
    compare::near("final_states", &states, &exact, 2e-2).map_err(Error::msg)
}

/// The arguments of FLA's function, as PyTorch and numpy save them, give the results of the simplest file.
fn forms(machine: Machine) -> Result<()> {
    let (layer, tokens, file) = qwen();
    let states = &some_states()[..2 * HEADS * K * V];
    let packed = file.with("cu_seqlens", I32, &[3], &[0, 3, 6]);
    let simplest = packed.with("initial_states", F32, &[2, HEADS, K, V], states);
    let a_log = Vec::from_iter(layer.a_log.into_iter().flatten().map(f64::from));
    let fla = activations(&tokens, ["g", "beta"])
        .with("A_log", F64, &[HEADS], &a_log)
        .with("dt_bias", F32, &[1, HEADS], &file.values::<f32>("dt_bias")?)
        .with("initial_states", F32, &[2, HEADS, K, V], states)
        .with("scale", F64, &[1], &[0.25f64])
        .noted("use_gate_in_kernel", "True")
        .noted("params", r#"{"use_beta_sigmoid_in_kernel": 1, "use_qk_l2norm_in_kernel": true}"#);
    let found = same_output(machine, RUN, &simplest, &batched(&fla, [2, 3]))?;
    ensure!(found.get("o")?.shape == [2, 3, HEADS, V], "`o` lost the axes of `v`");
    let varlen = batched(&fla, [1, TOKENS]).with("cu_seqlens", I64, &[3], &[0i64, 3, 6]);
    same_output(machine, RUN, &simplest, &varlen)?;

    let (_, mut tokens, file) = plain();
    tokens.g[5 * HEADS] = 7.0;
    let [clean, padded] =
        [file, activations(&tokens, ["g", "beta"])].map(|it| it.noted("lens", "5"));
    same_output(machine, RUN, &clean, &padded).map(drop)
}

fn refusals(machine: Machine) -> Result<()> {
    let (plain, qwen) = (plain().2, qwen().2);
    let with = |name| plain.with(name, F32, &[HEADS], &[0.5f32; HEADS]);
    for (input, cause) in [
        (plain.noted("kind", "train"), &["`train`"][..]),
        (with("pool_before"), &["`kind`", "`decode`"]),
        (plain.with("g", F32, &[TOKENS, HEADS], &[0.9f32; TOKENS * HEADS]), &["`g`", "logarithm"]),
        (with("A_log"), &["`A_log`", "`use_gate_in_kernel`"]),
        (plain.noted("use_gate_in_kernel", "true"), &["no tensor `A_log`"]),
        (qwen.noted("use_gate_in_kernel", "false"), &["`a`", "`g`"]),
        (plain.noted("allow_neg_eigval", "true"), &["`use_beta_sigmoid_in_kernel`"]),
        (plain.noted("l2norm", "true"), &["`l2norm`", "`use_qk_l2norm_in_kernel`"]),
        (plain.noted("transpose_state_layout", "true"), &["`state_v_first`"]),
        (with("initial_state"), &["`initial_states`"]),
        (with("gk"), &["`gk`"]),
        (plain.with("initial_states", F32, &[1, HEADS, V, K], &[0f32; HEADS * V * K]), &["shape"]),
        (plain.viewed("beta", F32, &[HEADS, TOKENS]), &["`beta`", "6 tokens"]),
    ] {
        Files::new(machine, &input)?.refuses(RUN, cause)?;
    }
    Ok(())
}
