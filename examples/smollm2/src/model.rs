//! One rank's forward pass. candle does everything except the all-reduces, the residual and the norms.

use anyhow::Result;
use candle_core::{D, Device::Cpu, Tensor};

use crate::collectives::Collectives;
use crate::config::Config;
use crate::weights::{Layer, Shard};

/// The keys and values so far, each `[this rank's KV heads, positions, head size]`.
type KvCache = Option<(Tensor, Tensor)>;

pub struct Model<'a> {
    config: &'a Config,
    shard: &'a Shard,
    collectives: Collectives,
    caches: Vec<KvCache>,
    position: usize,
}

impl<'a> Model<'a> {
    pub fn new(config: &'a Config, shard: &'a Shard, collectives: Collectives) -> Self {
        Self { config, shard, collectives, caches: vec![None; config.layers], position: 0 }
    }

    pub fn into_collectives(self) -> Collectives {
        self.collectives
    }

    /// Appends 1 to `MAX_TOKENS` tokens to the sequence, and returns the likeliest next token. All ranks
    /// get the same token.
    pub fn next_token(&mut self, tokens: &[u32]) -> Result<u32> {
        let last = self.forward(tokens)?.narrow(0, tokens.len() - 1, 1)?;
        let logits = linear(&last, &self.shard.embedding)?.squeeze(0)?;
        let best = logits.argmax(0)?.to_scalar::<u32>()?;
        let logit = logits.get(best as usize)?.to_scalar()?;
        self.collectives.best_token(logit, self.shard.vocabulary.start as u32 + best)
    }

    /// Returns `[tokens, hidden]` after the last norm. Each all-reduce is fused with the norm of the block
    /// that follows it.
    fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let positions = Positions::new(self.config, self.position, tokens.len())?;
        let mut x = self.all_reduce_norm(&self.embed(tokens)?, 0)?;
        for (index, layer) in self.shard.layers.iter().enumerate() {
            let partial = attention(self.config, layer, &x, &positions, &mut self.caches[index])?;
            x = self.all_reduce_norm(&partial, 2 * index + 1)?;
            x = self.all_reduce_norm(&mlp(layer, &x)?, 2 * index + 2)?;
        }
        self.position += tokens.len();
        Ok(x)
    }

    fn all_reduce_norm(&mut self, partial: &Tensor, norm: usize) -> Result<Tensor> {
        let normed = self.collectives.all_reduce_norm(&partial.flatten_all()?.to_vec1()?, norm)?;
        Ok(Tensor::from_vec(normed, partial.shape(), &Cpu)?)
    }

    /// Returns a partial sum of the embedding, in which the row of another rank's token is zero.
    fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let Shard { vocabulary, embedding, .. } = self.shard;
        let row = |&token: &u32| match token as usize {
            own if vocabulary.contains(&own) => embedding.get(own - vocabulary.start),
            _ => Tensor::zeros(self.config.hidden, embedding.dtype(), &Cpu),
        };
        Ok(Tensor::stack(&tokens.iter().map(row).collect::<Result<Vec<_>, _>>()?, 0)?)
    }
}

fn linear(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    Ok(x.matmul(&weight.t()?)?)
}

fn mlp(layer: &Layer, x: &Tensor) -> Result<Tensor> {
    linear(&(linear(x, &layer.gate)?.silu()? * linear(x, &layer.up)?)?, &layer.down)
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
    fn new(config: &Config, first: usize, tokens: usize) -> Result<Self> {
        let (end, pairs) = (first + tokens, config.head_size / 2);
        let table = |columns: usize, entry: &dyn Fn(usize, usize) -> f32| {
            let entries = (first..end).flat_map(|at| (0..columns).map(move |i| entry(at, i)));
            Tensor::from_vec(entries.collect(), (tokens, columns), &Cpu)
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
