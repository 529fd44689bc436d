//! One rank's forward pass. warpweld has the all-reduces, the residual, the norms and the SwiGLU, and
//! candle the rest.

use anyhow::{Context, Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use warpweld::{Activation, Bootstrap, GroupOptions};
use warpweld_candle::{Epilogue, Group, Kernels};

use crate::config::Config;
use crate::ranks;
use crate::weights::{Layer, Shard};

/// The most tokens in one pass. A longer prompt is prefilled in chunks.
pub const MAX_TOKENS: usize = 16;

/// The keys and values so far, each `[this rank's KV heads, positions, head size]`.
type KvCache = Option<(Tensor, Tensor)>;

pub struct Model<'a> {
    config: &'a Config,
    shard: &'a Shard,
    kernels: &'a Kernels,
    bootstrap: &'a dyn Bootstrap,
    group: Group,
    caches: Vec<KvCache>,
    position: usize,
}

impl<'a> Model<'a> {
    /// All ranks call this together.
    pub fn join(
        config: &'a Config,
        shard: &'a Shard,
        kernels: &'a Kernels,
        bootstrap: &'a dyn Bootstrap,
    ) -> Result<Self> {
        let options = GroupOptions::new::<f32>(MAX_TOKENS, config.hidden);
        let (group, caches) =
            (Group::new(kernels, bootstrap, &options)?, vec![None; config.layers]);
        Ok(Self { config, shard, kernels, bootstrap, group, caches, position: 0 })
    }

    /// Appends 1 to `MAX_TOKENS` tokens to the sequence, and returns the likeliest next token. All ranks
    /// get the same token, and a tie goes to the lower rank.
    pub fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let last = self.forward(tokens)?.narrow(0, tokens.len() - 1, 1)?;
        let logits = linear(&last, &self.shard.embedding)?.squeeze(0)?;
        let best = logits.argmax(0)?.to_scalar::<u32>()?;
        let logit: f32 = logits.get(best as usize)?.to_scalar()?;
        let token = self.shard.vocabulary.start as u32 + best;

        let own = Tensor::new(&[[logit.to_bits(), token]], logits.device())?;
        let all = self.together(|group| group.all_gather(&own, group.size()))?.to_vec2::<u32>()?;
        let all = all.iter().map(|pair| (f32::from_bits(pair[0]), pair[1]));
        let best = all.reduce(|best, next| if next.0 > best.0 { next } else { best });
        let (logit, token) = best.context("the group has no ranks")?;
        ensure!(logit.is_finite(), "the best logit is {logit}, so the weights are damaged");
        Ok(token)
    }

    /// Returns `[tokens, hidden]` after the last norm. Each all-reduce is fused with the norm of the block
    /// that follows it.
    fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let device = self.kernels.candle_device();
        let positions = Positions::new(self.config, self.position, tokens.len(), device)?;
        let residual = Tensor::zeros((tokens.len(), self.config.hidden), DType::F32, device)?;
        let mut x = self.all_reduce_norm(&self.embed(tokens)?, &residual, 0)?;
        for (index, layer) in self.shard.layers.iter().enumerate() {
            let partial = attention(self.config, layer, &x, &positions, &mut self.caches[index])?;
            x = self.all_reduce_norm(&partial, &residual, 2 * index + 1)?;
            x = self.all_reduce_norm(&self.mlp(layer, &x)?, &residual, 2 * index + 2)?;
        }
        self.position += tokens.len();
        Ok(x)
    }

    /// Adds the sum of the ranks' `partial` to `residual`, and returns that after norm number `norm`.
    fn all_reduce_norm(
        &mut self,
        partial: &Tensor,
        residual: &Tensor,
        norm: usize,
    ) -> Result<Tensor> {
        let norm = Epilogue::rms_norm(&self.shard.norms[norm], self.config.norm_eps);
        self.together(|group| group.all_reduce(partial, norm.add_residual(residual)).launch())
    }

    /// Lets the ranks share a GPU. candle may wait for the whole GPU when it loads a kernel, so it must
    /// be idle on every rank while a collective runs. With a GPU for each rank, an engine only launches.
    fn together(
        &mut self,
        collective: impl FnOnce(&mut Group) -> warpweld_candle::Result<Tensor>,
    ) -> Result<Tensor> {
        ranks::meet(self.bootstrap)?;
        let result = collective(&mut self.group)?;
        self.kernels.synchronize()?;
        Ok(result)
    }

    fn mlp(&self, layer: &Layer, x: &Tensor) -> Result<Tensor> {
        let (gate, up) = (linear(x, &layer.gate)?, linear(x, &layer.up)?);
        linear(
            &self.kernels.gated_activation(Activation::SwiGlu, &gate, &up).launch()?,
            &layer.down,
        )
    }

    /// Returns a partial sum of the embedding, in which the row of another rank's token is zero.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let Shard { vocabulary, embedding, .. } = self.shard;
        let row = |&token: &u32| match token as usize {
            own if vocabulary.contains(&own) => embedding.get(own - vocabulary.start),
            _ => Tensor::zeros(self.config.hidden, embedding.dtype(), embedding.device()),
        };
        Ok(Tensor::stack(&tokens.iter().map(row).collect::<Result<Vec<_>, _>>()?, 0)?)
    }
}

fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Ok(x.matmul(&weight.t()?)?)
}

fn attention(
    config: &Config,
    layer: &Layer,
    x: &Tensor,
    positions: &Positions,
    cache: &mut KvCache,
) -> Result<Tensor> {
    let (tokens, size) = (x.dim(0)?, config.head_size);
    let heads = |weight| -> Result<Tensor> {
        Ok(linear(x, weight)?.reshape((tokens, (), size))?.transpose(0, 1)?.contiguous()?)
    };
    let queries = positions.rotate(&heads(&layer.query)?)?;
    let (mut keys, mut values) = (positions.rotate(&heads(&layer.key)?)?, heads(&layer.value)?);
    if let Some((old_keys, old_values)) = cache {
        keys = Tensor::cat(&[&*old_keys, &keys], 1)?;
        values = Tensor::cat(&[&*old_values, &values], 1)?;
    }
    *cache = Some((keys.clone(), values.clone()));

    // The heads that share a KV head are rows of one product, so no key is repeated.
    let (kv_heads, seen, _) = keys.dims3()?;
    let scores = queries.reshape((kv_heads, (), size))?.matmul(&keys.t()?)?;
    let scores = (scores / (size as f64).sqrt())?.reshape(((), tokens, seen))?;
    let weights = softmax(&scores.broadcast_add(&positions.mask)?)?;
    let mixed = weights.reshape((kv_heads, (), seen))?.matmul(&values)?;
    let mixed = mixed.reshape(((), tokens, size))?.transpose(0, 1)?.reshape((tokens, ()))?;
    linear(&mixed, &layer.output)
}

fn softmax(scores: &Tensor) -> Result<Tensor> {
    let powers = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    Ok(powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?)
}

/// The rotary tables and the causal mask for the tokens of one pass.
struct Positions {
    /// The cosines and the sines are each `[tokens, head size / 2]`.
    cos: Tensor,
    sin: Tensor,
    /// `[tokens, positions]`: minus infinity where a token would see a later one.
    mask: Tensor,
}

impl Positions {
    fn new(config: &Config, first: usize, tokens: usize, device: &Device) -> Result<Self> {
        let (end, pairs) = (first + tokens, config.head_size / 2);
        let table = |columns: usize, entry: &dyn Fn(usize, usize) -> f32| {
            let entries = (first..end).flat_map(|at| (0..columns).map(move |i| entry(at, i)));
            Tensor::from_vec(entries.collect(), (tokens, columns), device)
        };
        let frequency = |pair: usize| config.rope_theta.powf(-(pair as f32) / pairs as f32);
        let angles = table(pairs, &|at, pair| at as f32 * frequency(pair))?;
        let mask = table(end, &|at, other| if other > at { f32::NEG_INFINITY } else { 0.0 })?;
        Ok(Self { cos: angles.cos()?, sin: angles.sin()?, mask })
    }

    /// Applies the rotary embedding to `[heads, tokens, head size]`. It pairs a head's two halves.
    fn rotate(&self, x: &Tensor) -> Result<Tensor> {
        let pairs = self.cos.dim(1)?;
        let (low, high) = (x.narrow(2, 0, pairs)?, x.narrow(2, pairs, pairs)?);
        let new_low = (low.broadcast_mul(&self.cos)? - high.broadcast_mul(&self.sin)?)?;
        let new_high = (high.broadcast_mul(&self.cos)? + low.broadcast_mul(&self.sin)?)?;
        Ok(Tensor::cat(&[new_low, new_high], 2)?)
    }
}
