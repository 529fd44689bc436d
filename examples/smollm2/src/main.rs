//! SmolLM2 split over ranks. Read `collectives.rs` first: it has every call of a warpweld group.

mod args;
mod collectives;
mod config;
mod devices;
mod files;
mod hub;
mod model;
mod progress;
mod ranks;
mod tokenizer;
mod weights;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use warpweld::{Bootstrap, Device};

use args::Args;
use collectives::{Collectives, MAX_TOKENS};
use config::Config;
use files::Files;
use model::Model;
use ranks::Ranks;
use tokenizer::Tokenizer;
use weights::{Checkpoint, Shard};

fn main() -> ExitCode {
    devices::widen_connections();
    let end = Args::parse().and_then(|args| match args {
        Some(args) => run(&args),
        None => say(args::HELP),
    });
    let Err(error) = end else { return ExitCode::SUCCESS };
    note(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

fn run(args: &Args) -> Result<()> {
    let ranks = Ranks::detect(args.ranks)?;
    let files = Files::new(args.folder.as_deref())?;
    let config = files.read("config.json", Config::read)?;
    config.check_ranks(ranks.count())?;
    let devices = devices::open(args.device, ranks.local())?;

    let tokenizer = files.read("tokenizer.json", Tokenizer::read)?;
    let text = if args.raw { args.prompt.clone() } else { conversation(&args.prompt) };
    let prompt = tokenizer.encode(&text)?;
    config.check_prompt(&prompt, args.max_tokens)?;
    let checkpoint = files.read("model.safetensors", Checkpoint::open)?;

    let job = Job { config, checkpoint, prompt, max_tokens: args.max_tokens };
    if let Some(reply) = ranks.run(&devices, |device, bootstrap| job.play(device, bootstrap))? {
        if args.show_tokens {
            say(&format!("prompt: {:?}\nreply: {reply:?}", job.prompt))?;
        }
        say(&tokenizer.decode(&reply))?;
    }
    Ok(())
}

/// The model's chat template, up to where the assistant answers `prompt`.
fn conversation(prompt: &str) -> String {
    let turn = |role, text| format!("<|im_start|>{role}\n{text}<|im_end|>\n");
    let system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";
    turn("system", system) + &turn("user", prompt) + "<|im_start|>assistant\n"
}

/// What every rank is given.
struct Job {
    config: Config,
    checkpoint: Checkpoint,
    prompt: Vec<u32>,
    max_tokens: usize,
}

impl Job {
    /// Is one rank, and gives the reply.
    fn play(&self, device: &Device, bootstrap: &dyn Bootstrap) -> Result<Vec<u32>> {
        let (config, rank, ranks) = (&self.config, bootstrap.rank(), bootstrap.size());
        if rank == 0 {
            note(&format!("Ranks: {ranks}, on {}", device.info()));
        }
        let loading = progress::steps("Loading", config.layers, rank == 0);
        let shard = Shard::load(&self.checkpoint, config, rank, ranks, &loading)?;
        drop(loading);
        let collectives = Collectives::join(device, bootstrap, &shard.norms, config)?;
        let mut model = Model::new(config, &shard, collectives);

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
        model.into_collectives().leave(bootstrap)?;
        Ok(reply)
    }
}

fn say(line: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").context("cannot write to standard output")
}

/// One write, so that the lines of several processes do not mix.
fn note(line: &str) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
