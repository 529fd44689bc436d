//! The attention blocks, up to the product that the ranks sum. RoPE is left out on both sides.

use anyhow::Result;
use warpweld::Activation;

use super::model::Model;
use super::weights::{HIDDEN, linear, product, vector};
use crate::models::matrix::{Matrix, Tensor, dot};
use crate::models::vectors::TOKENS;

const HEADS: usize = 8;
const KV_HEADS: usize = 4;
const HEAD: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// The heads of q and k are normalised.
    HeadNorms,
    /// As that, and each head of q is followed by a gate for its result.
    Gated,
    /// gpt-oss's: the products have biases, and each head has a sink.
    Sinks,
}

pub fn grouped(model: &Model, x: &Matrix, module: &str, kind: Kind) -> Result<Matrix> {
    let (heads, kv_heads) = (model.share(HEADS).len(), model.share(KV_HEADS).len());
    let q_head = if kind == Kind::Gated { 2 * HEAD } else { HEAD };
    let project = |(name, outputs)| {
        let y = model.column_parallel(x, module, name, outputs);
        let bias =
            || vector(&format!("{module}.{name}.bias"), outputs).take_rows(model.share(outputs));
        if kind == Kind::Sinks { y.plus(&bias()) } else { y }
    };
    let parts =
        [("q_proj", HEADS * q_head), ("k_proj", KV_HEADS * HEAD), ("v_proj", KV_HEADS * HEAD)];
    let mut qkv = model.upload(&Matrix::beside(&parts.map(project)))?;
    let (q_end, k_end) = (heads * q_head, heads * q_head + kv_heads * HEAD);
    if matches!(kind, Kind::HeadNorms | Kind::Gated) {
        let q = qkv.view_mut().narrow(1, 0..q_end)?.reshape([TOKENS, heads, q_head])?;
        model.norm_in_place(q.narrow(2, 0..HEAD)?, &format!("{module}.q_norm"))?;
        let k = qkv.view_mut().narrow(1, q_end..k_end)?.reshape([TOKENS, kv_heads, HEAD])?;
        model.norm_in_place(k, &format!("{module}.k_norm"))?;
    }

    let host = qkv.read(model.stream)?;
    let q = host.take_columns(0..q_end).with_columns(q_head).take_columns(0..HEAD);
    let [k, v] =
        [q_end..k_end, k_end..host.columns].map(|part| host.take_columns(part).with_columns(HEAD));
    let sinks = vector(&format!("{module}.sinks"), HEADS).take_rows(model.share(HEADS));
    let mut y = attend(&q, &k, &v, (kind == Kind::Sinks).then_some(&sinks.values));
    if kind == Kind::Gated {
        let (up, mut gated) =
            (model.upload(&y)?, Tensor::new(model.device, [TOKENS, heads * HEAD])?);
        let q = qkv.view().narrow(1, 0..q_end)?.reshape([TOKENS, heads, q_head])?;
        let gate = model.device.activation(Activation::SigmoidGate, q.narrow(2, HEAD..q_head)?);
        let gate = gate.up(up.view().reshape([TOKENS, heads, HEAD])?);
        gate.output(gated.view_mut()).launch(model.stream)?;
        y = gated.read(model.stream)?;
    }
    Ok(model.row_parallel(&y, module, "o_proj"))
}

/// DeepSeek's multi-head latent attention. Every rank normalises both latents, inside one fused row.
pub fn latent(model: &Model, x: &Matrix, module: &str) -> Result<Matrix> {
    let [q_rank, kv_rank, rope] = [48, 32, 8];
    let parts = [("q_a_proj", q_rank), ("kv_a_proj_with_mqa", kv_rank + rope)];
    let parts = parts.map(|(name, outputs)| x.times(&linear(module, name, [outputs, HIDDEN])));
    let mut latents = model.upload(&Matrix::beside(&parts))?;
    let (of_q, of_kv) = (0..q_rank, q_rank..q_rank + kv_rank);
    for (name, columns) in [("q_a_layernorm", &of_q), ("kv_a_layernorm", &of_kv)] {
        model.norm_in_place(
            latents.view_mut().narrow(1, columns.clone())?,
            &format!("{module}.{name}"),
        )?;
    }

    let latents = latents.read(model.stream)?;
    let k_rope = latents.take_columns(of_kv.end..latents.columns);
    let q = model.column_parallel(
        &latents.take_columns(of_q),
        module,
        "q_b_proj",
        HEADS * (HEAD + rope),
    );
    let kv =
        model.column_parallel(&latents.take_columns(of_kv), module, "kv_b_proj", HEADS * 2 * HEAD);
    let (kv, heads) = (kv.with_columns(2 * HEAD), model.share(HEADS).len());
    let k = Matrix::beside(&[
        kv.take_columns(0..HEAD),
        k_rope.take_rows((0..kv.rows()).map(|row| row / heads)),
    ]);
    let y = attend(&q.with_columns(HEAD + rope), &k, &kv.take_columns(HEAD..2 * HEAD), None);
    Ok(model.row_parallel(&y, module, "o_proj"))
}

/// GPT-2 stores its weights as `[inputs, outputs]`, with q, k and v in one.
pub fn of_gpt_2(model: &Model, x: &Matrix, module: &str) -> Matrix {
    let own = model.shares(&[(HEADS, HEAD); 3]);
    let weights =
        linear(module, "c_attn", [HIDDEN, 3 * HIDDEN]).transposed().take_rows(own.clone());
    let qkv = x
        .times(&weights)
        .plus(&vector(&format!("{module}.c_attn.bias"), 3 * HIDDEN).take_rows(own));
    let width = qkv.columns / 3;
    let [q, k, v] =
        [0, 1, 2].map(|part| qkv.take_columns(part * width..(part + 1) * width).with_columns(HEAD));
    let weights = product(&format!("{module}.c_proj.weight"), [HIDDEN, HIDDEN]);
    attend(&q, &k, &v, None).times(&weights.take_rows(model.share(HIDDEN)).transposed())
}

/// Causal attention. The inputs have a row for each token and head, and the result one for each token.
fn attend(q: &Matrix, k: &Matrix, v: &Matrix, sinks: Option<&Vec<f32>>) -> Matrix {
    let (heads, kv_heads, scale) =
        (q.rows() / TOKENS, k.rows() / TOKENS, (q.columns as f32).sqrt());
    let y = Matrix::from_fn([q.rows(), v.columns], |row, column| {
        let (token, head) = (row / heads, row % heads);
        let (mut sum, mut total) = (0.0, sinks.map_or(0.0, |sinks| sinks[head].exp()));
        for earlier in (0..=token).map(|token| token * kv_heads + head * kv_heads / heads) {
            let weight = (dot(q.row(row), k.row(earlier)) / scale).exp();
            (sum, total) = (sum + weight * v.row(earlier)[column], total + weight);
        }
        sum / total
    });
    y.with_columns(heads * v.columns)
}
