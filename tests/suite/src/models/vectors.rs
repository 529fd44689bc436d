//! Reads the tensors that xtask/vectors/write.py has made with transformers.

use anyhow::{Context, Result, bail};
use bytemuck::pod_collect_to_vec;
use safetensors::{Dtype, SafeTensors};
use warpweld::bf16;

use super::matrix::Matrix;

const FILE: &[u8] = include_bytes!("transformers.safetensors");

/// The tokens of every case.
pub const TOKENS: usize = 8;
/// The `eps` of every norm.
pub const EPS: f32 = 1e-5;

/// Returns a case's tensor, with its last axis as the columns.
pub fn load(case: &str, name: &str) -> Result<Matrix> {
    let (file, name) = (SafeTensors::deserialize(FILE)?, format!("{case}/{name}"));
    let tensor = file.tensor(&name)?;
    let values = match tensor.dtype() {
        Dtype::F32 => pod_collect_to_vec(tensor.data()),
        Dtype::BF16 => pod_collect_to_vec(tensor.data()).into_iter().map(bf16::to_f32).collect(),
        Dtype::I32 => {
            pod_collect_to_vec(tensor.data()).into_iter().map(|index: i32| index as f32).collect()
        }
        other => bail!("`{name}` is {other:?}"),
    };
    Ok(Matrix { values, columns: *tensor.shape().last().context("a scalar is no matrix")? })
}
