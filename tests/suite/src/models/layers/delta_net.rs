//! The gated delta net of Qwen3-Next and Qwen3.5, up to the product that the ranks sum.

use anyhow::Result;

use super::model::Model;
use super::weights::{generated, linear, vector};
use crate::models::matrix::{Matrix, Tensor, dot};
use crate::models::vectors::{EPS, TOKENS};

const KEY_HEADS: usize = 4;
/// The heads of values that share a head of keys.
const RATIO: usize = 2;
const HEADS: usize = RATIO * KEY_HEADS;
const HEAD: usize = 16;
const QKV: [(usize, usize); 3] = [(KEY_HEADS, HEAD), (KEY_HEADS, HEAD), (HEADS, HEAD)];
const CHANNELS: usize = (2 * KEY_HEADS + HEADS) * HEAD;

pub fn block(model: &Model, x: &Matrix, module: &str) -> Result<Matrix> {
    let (device, stream, heads) = (model.device, model.stream, model.share(HEADS).len());
    let [qkv, z, b, a] = project(model, x, module);
    let weight =
        generated(&format!("{module}.conv1d.weight"), [CHANNELS, 4]).take_rows(model.shares(&QKV));
    let (qkv, weight) = (model.upload(&qkv)?, model.upload(&weight)?);
    let mut mixed = Tensor::new(device, qkv.shape)?;
    device.conv1d(qkv.view(), weight.view(), mixed.view_mut()).launch(stream)?;

    let y = model.upload(&delta_rule(model, module, &mixed.read(stream)?, &b, &a))?;
    let (z, gamma) =
        (model.upload(&z)?, model.upload(&vector(&format!("{module}.norm.weight"), HEAD))?);
    let mut gated = Tensor::new(device, y.shape)?;
    let norm = device.gated_norm(y.view(), z.view()).groups(heads).gate_last(true);
    norm.rms_norm(gamma.vector(), EPS).output(gated.view_mut()).launch(stream)?;
    Ok(model.row_parallel(&gated.read(stream)?, module, "out_proj"))
}

/// Returns this rank's qkv, z, b and a.
fn project(model: &Model, x: &Matrix, module: &str) -> [Matrix; 4] {
    let project = |name, outputs| model.column_parallel(x, module, name, outputs);
    if model.family != "qwen3_next" {
        let qkv = linear(module, "in_proj_qkv", [CHANNELS, x.columns]);
        let qkv = x.times(&qkv.take_rows(model.shares(&QKV)));
        return [
            qkv,
            project("in_proj_z", HEADS * HEAD),
            project("in_proj_b", HEADS),
            project("in_proj_a", HEADS),
        ];
    }
    // Qwen3-Next keeps all that belongs to a head of keys together.
    let split = |fused: Matrix, widths: &[usize]| {
        let (by_head, mut start) = (fused.with_columns(widths.iter().sum()), 0);
        Vec::from_iter(widths.iter().map(|width| {
            start += width;
            by_head.take_columns(start - width..start).with_columns(by_head.rows() / TOKENS * width)
        }))
    };
    let mut qkvz = split(
        project("in_proj_qkvz", CHANNELS + HEADS * HEAD),
        &[HEAD, HEAD, RATIO * HEAD, RATIO * HEAD],
    );
    let mut ba = split(project("in_proj_ba", 2 * HEADS), &[RATIO, RATIO]);
    [Matrix::beside(&qkvz[..3]), qkvz.remove(3), ba.remove(0), ba.remove(0)]
}

/// The gated delta rule, token by token. Each column of a head's state evolves alone.
fn delta_rule(model: &Model, module: &str, qkv: &Matrix, b: &Matrix, a: &Matrix) -> Matrix {
    let (heads, key_heads) = (b.columns, b.columns / RATIO);
    let [a_log, dt_bias] = ["A_log", "dt_bias"]
        .map(|name| vector(&format!("{module}.{name}"), HEADS).take_rows(model.share(HEADS)));
    let unit = |token: usize, head: usize| {
        let values = &qkv.row(token)[head * HEAD..][..HEAD];
        Vec::from_iter(values.iter().map(|value| value / (dot(values, values) + 1e-6).sqrt()))
    };
    let mut y = Matrix::from_fn([TOKENS, heads * HEAD], |_, _| 0.0);
    for column in 0..y.columns {
        let (head, mut state) = (column / HEAD, [0.0; HEAD]);
        for token in 0..TOKENS {
            let (q, k) = (unit(token, head / RATIO), unit(token, key_heads + head / RATIO));
            let step = (a.row(token)[head] + dt_bias.values[head]).exp().ln_1p();
            state = state.map(|old| old * (-a_log.values[head].exp() * step).exp());
            let error = qkv.row(token)[2 * key_heads * HEAD + column] - dot(&state, &k);
            let update = error / (1.0 + (-b.row(token)[head]).exp());
            state = std::array::from_fn(|row| state[row] + k[row] * update);
            y.values[token * y.columns + column] = dot(&state, &q) / (HEAD as f32).sqrt();
        }
    }
    y
}
