//! Tensor-parallel SmolLM2. Read `model.rs` first: it has every call of warpweld's kernels.

mod args;
mod config;
mod console;
mod devices;
mod files;
mod model;
mod progress;
mod ranks;
mod weights;

use std::process::ExitCode;

use anyhow::{Error, Result};
use tokenizers::{DecodeOptions, EncodeOptions};
use warpweld::Bootstrap;
use warpweld_candle::Kernels;

use args::Args;
use config::Config;
use console::{note, say};
use files::Files;
use model::{MAX_TOKENS, Model};
use ranks::Ranks;
use weights::{Checkpoint, Shard};

fn main() -> ExitCode {
    devices::raise_max_connections();
    let outcome = Args::parse().and_then(|args| match args {
        Some(args) => run(&args),
        None => say(args::HELP),
    });
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    note(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

fn run(args: &Args) -> Result<()> {
    let ranks = Ranks::detect(args.ranks)?;
    let files = Files::new(args.folder.as_deref())?;
    let config = files.read("config.json", Config::read)?;
    config.check_ranks(ranks.count())?;
    let devices = devices::open(args.device, ranks.local())?;

    let tokenizer = files
        .read("tokenizer.json", |path| tokenizers::from_file(path).map_err(Error::from_boxed))?;
    let text = if args.raw { args.prompt.clone() } else { conversation(&args.prompt) };
    let encodings = tokenizer.encode(text.as_str(), &EncodeOptions::default()).wait();
    let prompt = encodings.map_err(Error::from_boxed)?[0].ids().to_vec();
    config.check_prompt(&prompt, args.max_tokens)?;
    let checkpoint = files.read("model.safetensors", Checkpoint::open)?;

    let job = Job { config, checkpoint, prompt, max_tokens: args.max_tokens };
    if let Some(reply) =
        ranks.run(&devices, |kernels, bootstrap| job.generate(kernels, bootstrap))?
    {
        if args.show_tokens {
            say(&format!("prompt: {:?}\nreply: {reply:?}", job.prompt))?;
        }
        say(&tokenizer.decode(&reply, &DecodeOptions::default()).map_err(Error::from_boxed)?)?;
    }
    Ok(())
}

/// Applies the model's chat template, up to where the assistant answers `prompt`.
fn conversation(prompt: &str) -> String {
    let turn = |role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
    let system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";
    turn("system", system) + &turn("user", prompt) + "<|im_start|>assistant\n"
}

/// The model and the prompt, which are the same on every rank.
struct Job {
    config: Config,
    checkpoint: Checkpoint,
    prompt: Vec<u32>,
    max_tokens: usize,
}

impl Job {
    /// Runs one rank of the model, and returns the tokens of the reply.
    fn generate(&self, kernels: &Kernels, bootstrap: &dyn Bootstrap) -> Result<Vec<u32>> {
        let (config, rank, ranks) = (&self.config, bootstrap.rank(), bootstrap.size());
        if rank == 0 {
            note(&format!("Ranks: {ranks}, on {}", kernels.device().info()));
        }
        let loading = progress::steps("Loading", config.layers, rank == 0);
        let shard = Shard::load(
            &self.checkpoint,
            config,
            (rank, ranks),
            kernels.candle_device(),
            &loading,
        )?;
        drop(loading);
        let mut model = Model::join(config, &shard, kernels, bootstrap)?;

        let tokens = self.prompt.len() + self.max_tokens - 1;
        let generating = progress::steps("Generating", tokens, rank == 0);
        let mut feed =
            |piece: &[u32]| model.next_token(piece).inspect(|_| generating.inc(piece.len() as u64));
        let mut next = config.end_token;
        for piece in self.prompt.chunks(MAX_TOKENS) {
            next = feed(piece)?;
        }
        let mut reply = vec![next];
        while next != config.end_token && reply.len() < self.max_tokens {
            next = feed(&[next])?;
            reply.push(next);
        }
        Ok(reply)
    }
}
