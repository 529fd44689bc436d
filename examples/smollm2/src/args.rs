//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use lexopt::prelude::*;

use crate::devices::Kind;

pub const HELP: &str = "\
Answers a prompt with SmolLM2-135M-Instruct, split over ranks.

Usage: warpweld-smollm2 [OPTIONS] [PROMPT]

Options:
      --ranks N        How many ranks run as threads [default: 3, or the launcher's processes]
      --device DEVICE  auto, cuda or sim. `auto` takes the simulator only if there is no GPU at all
                       [default: auto]
      --folder FOLDER  Reads config.json, tokenizer.json and model.safetensors from here, in place
                       of huggingface.co
      --max-tokens N   The longest reply [default: 16]
      --raw            Continues the prompt as it is, without the chat template
      --show-tokens    Also prints the tokens of the prompt and of the reply
  -h, --help           Prints this";

const DEFAULT_PROMPT: &str = "What is gravity?";

pub struct Args {
    pub prompt: String,
    pub ranks: Option<usize>,
    pub device: Kind,
    pub folder: Option<PathBuf>,
    pub max_tokens: usize,
    pub raw: bool,
    pub show_tokens: bool,
}

impl Args {
    /// Returns `None` if the user asks for help.
    pub fn parse() -> Result<Option<Self>> {
        let (mut prompt, mut ranks, mut folder) = (None, None, None);
        let (mut device, mut max_tokens, mut raw, mut show_tokens) = (Kind::Auto, 16, false, false);
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Long("ranks") => ranks = Some(count(&mut parser, "--ranks")?),
                Long("device") => device = parser.value()?.string()?.parse()?,
                Long("folder") => folder = Some(parser.value()?.into()),
                Long("max-tokens") => max_tokens = count(&mut parser, "--max-tokens")?,
                Long("raw") => raw = true,
                Long("show-tokens") => show_tokens = true,
                Short('h') | Long("help") => return Ok(None),
                Value(text) if prompt.is_none() => prompt = Some(text.string()?),
                Value(_) => bail!("there is more than one prompt; put its words in quotes"),
                _ => bail!("{}; see --help", argument.unexpected()),
            }
        }
        let prompt = prompt.unwrap_or_else(|| DEFAULT_PROMPT.into());
        ensure!(!prompt.trim().is_empty(), "the prompt is empty");
        Ok(Some(Self { prompt, ranks, device, folder, max_tokens, raw, show_tokens }))
    }
}

fn count(parser: &mut lexopt::Parser, option: &str) -> Result<usize> {
    let text = parser.value()?.string()?;
    let count = text.parse().ok().map(NonZeroUsize::get);
    count.with_context(|| format!("{option} is `{text}`, but must be a whole number from 1"))
}
