//! The model's sizes, from `config.json`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub struct Config {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    pub positions: usize,
    pub norm_eps: f32,
    pub rope_theta: f32,
    pub end_token: u32,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self> {
        let file: Value = serde_json::from_slice(&std::fs::read(path)?)?;
        // Any other value would load, and give wrong tokens.
        for (key, supported) in [
            ("model_type", json!("llama")),
            ("hidden_act", json!("silu")),
            ("tie_word_embeddings", json!(true)),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("rope_scaling", Value::Null),
        ] {
            let found = &file[key];
            ensure!(*found == supported, "`{key}` is {found}, but only {supported} is supported");
        }
        let whole = |key: &str| file[key].as_u64().and_then(|number| u32::try_from(number).ok());
        let size = |key: &str| {
            let size = whole(key).filter(|&size| size > 0).map(|size| size as usize);
            size.with_context(|| format!("`{key}` is {}, but must be a size from 1", file[key]))
        };
        let real = |key: &str| {
            let real = file[key].as_f64().filter(|&real| real > 0.0).map(|real| real as f32);
            real.with_context(|| format!("`{key}` is {}, but must be above 0", file[key]))
        };
        let (hidden, heads) = (size("hidden_size")?, size("num_attention_heads")?);
        let kv_heads = size("num_key_value_heads")?;
        ensure!(hidden % (2 * heads) == 0, "{hidden} does not split into {heads} even heads");
        ensure!(heads % kv_heads == 0, "{heads} heads cannot share {kv_heads} KV heads evenly");
        Ok(Self {
            layers: size("num_hidden_layers")?,
            hidden,
            intermediate: size("intermediate_size")?,
            heads,
            kv_heads,
            head_size: hidden / heads,
            vocabulary: size("vocab_size")?,
            positions: size("max_position_embeddings")?,
            norm_eps: real("rms_norm_eps")?,
            rope_theta: real("rope_theta")?,
            end_token: whole("eos_token_id").context("`eos_token_id` must be one token")?,
        })
    }

    /// Checks that the ranks divide the KV heads. A KV head and its query heads stay on one rank.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let Self { heads, kv_heads, .. } = *self;
        let fits = |ranks: &usize| kv_heads.is_multiple_of(*ranks);
        ensure!(
            fits(&ranks),
            "{ranks} ranks cannot split {heads} heads and {kv_heads} KV heads; use {} ranks",
            (1..=kv_heads).filter(fits).map(|n| n.to_string()).collect::<Vec<_>>().join(" or ")
        );
        Ok(())
    }

    pub fn check_prompt(&self, prompt: &[u32], max_tokens: usize) -> Result<()> {
        let Self { vocabulary, positions, .. } = *self;
        ensure!(
            prompt.len().saturating_add(max_tokens) <= positions,
            "a prompt of {} tokens and a reply of {max_tokens} exceed the model's {positions} positions",
            prompt.len()
        );
        ensure!(
            prompt.iter().all(|&token| (token as usize) < vocabulary),
            "the tokenizer gives tokens beyond the model's {vocabulary}"
        );
        Ok(())
    }
}
