//! Text to tokens and back: byte-level BPE, as SmolLM2's `tokenizer.json` describes it.
//!
//! The `tokenizers` crate does the same for any model, but is as slow to build as candle.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use unicode_properties::{GeneralCategoryGroup, UnicodeGeneralCategory};

pub struct Tokenizer {
    /// Each token by its spelling, which has a [`letter`] for each byte.
    tokens: HashMap<String, u32>,
    /// The place of each merge, by its two spellings with a space between.
    merges: HashMap<String, usize>,
    /// Texts that are one token wherever they stand, such as `<|im_end|>`.
    special: Vec<(String, u32)>,
}

impl Tokenizer {
    pub fn read(path: &Path) -> Result<Self> {
        let file: Value = serde_json::from_slice(&std::fs::read(path)?)?;
        let steps = &file["pre_tokenizer"]["pretokenizers"];
        let is_known = file["normalizer"].is_null()
            && steps[0]["individual_digits"] == true
            && steps[1]["type"] == "ByteLevel"
            && steps[1]["add_prefix_space"] == false;
        ensure!(is_known, "it splits text in another way than SmolLM2's");
        Self::from_json(&file).context("its vocabulary, merges or added tokens are malformed")
    }

    fn from_json(file: &Value) -> Option<Self> {
        let token = |id: &Value| u32::try_from(id.as_u64()?).ok();
        let merge = |merge: &Value| match merge.as_str() {
            Some(joined) => Some(joined.into()),
            None => Some(format!("{} {}", merge[0].as_str()?, merge[1].as_str()?)),
        };
        let special = |added: &Value| {
            let text = added["content"].as_str().filter(|text| !text.is_empty())?;
            Some((text.into(), token(&added["id"])?))
        };
        let tokens = file["model"]["vocab"].as_object()?.iter();
        let merges = file["model"]["merges"].as_array()?.iter().zip(0..);
        Some(Self {
            tokens: tokens
                .map(|(text, id)| Some((text.clone(), token(id)?)))
                .collect::<Option<_>>()?,
            merges: merges
                .map(|(pair, place)| Some((merge(pair)?, place)))
                .collect::<Option<_>>()?,
            special: file["added_tokens"].as_array()?.iter().map(special).collect::<Option<_>>()?,
        })
    }

    pub fn encode(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let found =
                self.special.iter().filter_map(|special| Some((text.find(&special.0)?, special)));
            let (end, special) = found.min().unzip();
            let (plain, rest) = text.split_at(end.unwrap_or(text.len()));
            for part in words(plain).into_iter().flat_map(|word| self.merge(word)) {
                let unknown = "the prompt has a character for which the model has no token";
                tokens.push(*self.tokens.get(&part).context(unknown)?);
            }
            tokens.extend(special.map(|(_, token)| token));
            text = &rest[special.map_or(0, |(spelling, _)| spelling.len())..];
        }
        Ok(tokens)
    }

    /// Leaves out the special tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: HashMap<_, _> = (0..=u8::MAX).map(|byte| (letter(byte), byte)).collect();
        let spellings: HashMap<_, _> = self.tokens.iter().map(|(text, id)| (id, text)).collect();
        let plain = tokens.iter().filter(|&token| self.special.iter().all(|(_, id)| id != token));
        let letters = plain.filter_map(|token| spellings.get(token)).flat_map(|text| text.chars());
        let bytes: Vec<u8> = letters.filter_map(|letter| bytes.get(&letter).copied()).collect();
        String::from_utf8_lossy(&bytes).into()
    }

    /// Joins a word's bytes, always by the earliest merge that applies.
    fn merge(&self, word: &str) -> Vec<String> {
        let mut parts: Vec<String> = word.bytes().map(|byte| letter(byte).into()).collect();
        loop {
            let place = |at: usize| Some((self.merges.get(&parts[at - 1..=at].join(" "))?, at));
            let Some((_, at)) = (1..parts.len()).filter_map(place).min() else { return parts };
            let right = parts.remove(at);
            parts[at - 1] += &right;
        }
    }
}

/// A byte that is visible in Latin-1 stands for itself. The others are numbered from U+0100.
fn letter(byte: u8) -> char {
    let number = match byte {
        0..=32 => byte,
        127..=160 => byte - 127 + 33,
        173 => 67,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(number)).expect("it is below the surrogates")
}

/// No token crosses these words' ends. Each digit is a word.
fn words(text: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for run in text.split_inclusive(char::is_numeric) {
        let (mut rest, digit) = run.split_at(run.trim_end_matches(char::is_numeric).len());
        while !rest.is_empty() {
            let (word, after) = rest.split_at(word_length(rest));
            words.push(word);
            rest = after;
        }
        words.extend((!digit.is_empty()).then_some(digit));
    }
    words
}

/// GPT-2's rule, for text with no digits: a contraction, or letters or symbols with the space before
/// them, or white space.
fn word_length(text: &str) -> usize {
    let contractions = ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d"];
    if let Some(contraction) = contractions.iter().find(|&&ending| text.starts_with(ending)) {
        return contraction.len();
    }
    let is_letter = |c: char| c.general_category_group() == GeneralCategoryGroup::Letter;
    let body = text.strip_prefix(' ').unwrap_or(text);
    if let Some(first) = body.chars().next().filter(|first| !first.is_whitespace()) {
        let is_alike = |c: char| !c.is_whitespace() && is_letter(c) == is_letter(first);
        return text.len() - body.trim_start_matches(is_alike).len();
    }
    // The last of several blanks is left for the word after it.
    let blanks = text.len() - text.trim_start().len();
    let last = text.floor_char_boundary(blanks - 1);
    if blanks < text.len() && last > 0 { last } else { blanks }
}
