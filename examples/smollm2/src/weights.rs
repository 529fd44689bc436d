//! Cuts one rank's shard out of the checkpoint.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use indicatif::ProgressBar;

use crate::config::Config;

/// One rank's weights, in f32. A matrix is `[outputs, inputs]`.
pub struct Shard {
    /// The tokens whose embedding rows this rank has. The same rows give their logits.
    pub vocabulary: Range<usize>,
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    /// Every norm's weights, whole, in the order of their use.
    pub norms: Vec<Tensor>,
}

/// One layer's shard. `output` and `down` are row-parallel, so their products are partial sums. The
/// other matrices are column-parallel.
pub struct Layer {
    pub query: Tensor,
    pub key: Tensor,
    pub value: Tensor,
    pub output: Tensor,
    pub gate: Tensor,
    pub up: Tensor,
    pub down: Tensor,
}

impl Shard {
    pub fn load(
        checkpoint: &Checkpoint,
        config: &Config,
        (rank, ranks): (usize, usize),
        device: &Device,
        progress: &ProgressBar,
    ) -> Result<Self> {
        let Config { hidden, intermediate, .. } = *config;
        let kv_width = config.kv_heads * config.head_size;
        let share = |length: usize| rank * length / ranks..(rank + 1) * length / ranks;
        let part = |name: &str, shape: &[usize], keep| checkpoint.part(name, shape, keep, device);
        let rows = |name: &str, rows| part(name, &[rows, hidden], [share(rows), 0..hidden]);
        let columns =
            |name: &str, columns| part(name, &[hidden, columns], [0..hidden, share(columns)]);
        let norm = |name: &str| anyhow::Ok(part(name, &[hidden], [0..1, 0..hidden])?.squeeze(0)?);

        let embedding = rows("model.embed_tokens.weight", config.vocabulary)?;
        let (mut layers, mut norms) = (Vec::new(), Vec::new());
        for layer in progress.wrap_iter(0..config.layers) {
            let name = |part: &str| format!("model.layers.{layer}.{part}.weight");
            norms.push(norm(&name("input_layernorm"))?);
            norms.push(norm(&name("post_attention_layernorm"))?);
            layers.push(Layer {
                query: rows(&name("self_attn.q_proj"), hidden)?,
                key: rows(&name("self_attn.k_proj"), kv_width)?,
                value: rows(&name("self_attn.v_proj"), kv_width)?,
                output: columns(&name("self_attn.o_proj"), hidden)?,
                gate: rows(&name("mlp.gate_proj"), intermediate)?,
                up: rows(&name("mlp.up_proj"), intermediate)?,
                down: columns(&name("mlp.down_proj"), intermediate)?,
            });
        }
        norms.push(norm("model.norm.weight")?);
        Ok(Self { vocabulary: share(config.vocabulary), embedding, layers, norms })
    }
}

pub struct Checkpoint(MmapedSafetensors);

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: nothing writes a checkpoint while it is in use. A download replaces it by a rename.
        let file = unsafe { MmapedSafetensors::new(path) };
        file.map(Self).context("it is truncated, or not in the safetensors format")
    }

    /// Keeps some rows and columns of a bf16 matrix that must have this shape. A vector is one row.
    fn part(
        &self,
        name: &str,
        shape: &[usize],
        keep: [Range<usize>; 2],
        device: &Device,
    ) -> Result<Tensor> {
        let whole = self.0.get(name)?;
        let (found, dtype) = (whole.shape(), whole.dtype());
        ensure!(found == shape, "`{name}` is {found:?}, but config.json makes it {shape:?}");
        let is_bf16 = matches!(dtype.try_into(), Ok(DType::BF16));
        ensure!(is_bf16, "`{name}` is {dtype:?}, but only BF16 is supported");

        let ([rows, columns], width) = (keep, shape[shape.len() - 1]);
        let kept = [rows.len(), columns.len()];
        let mut wide = vec![0; 4 * rows.len() * columns.len()];
        for (index, row) in rows.enumerate() {
            let narrow = &whole.data()[2 * (row * width + columns.start)..][..2 * columns.len()];
            widen(narrow, &mut wide[4 * index * columns.len()..]);
        }
        Ok(Tensor::from_raw_buffer(&wide, DType::F32, &kept, device)?)
    }
}

/// A bf16 is the high half of an f32. Unoptimised, this loop is far faster than an iterator or
/// candle's `to_dtype`.
fn widen(narrow: &[u8], zeroed: &mut [u8]) {
    let (mut from, end) = (0, narrow.len());
    while from < end {
        zeroed[2 * from + 2] = narrow[from];
        zeroed[2 * from + 3] = narrow[from + 1];
        from += 2;
    }
}
