//! A parameter's value, whether a file holds it as JSON, as text or as a tensor.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use anyhow::{Result, ensure};
use safetensors::Dtype;
use serde::Deserialize;

use super::tensor::Tensor;

/// The JSON parser recurses for each level of nesting, so this limit bounds its stack.
const MAX_BRACKETS: usize = 1000;

/// A JSON value. Unlike `serde_json::Value`, it can hold the `Infinity` that Python writes.
#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub enum Value {
    Null,
    Flag(bool),
    Number(f64),
    Text(String),
    List(Vec<Value>),
    Object(BTreeMap<String, Value>),
}

impl Value {
    /// Parses a JSON object into its fields.
    pub fn fields(json: &str) -> Result<BTreeMap<String, Self>> {
        let brackets = json.matches(['[', '{']).count();
        ensure!(brackets <= MAX_BRACKETS, "it has over {MAX_BRACKETS} lists and objects");
        Ok(json5::from_str(json)?)
    }

    /// A tensor of one element becomes a flag or a number, and any other becomes a list.
    pub fn of_tensor(tensor: Tensor<'_>) -> Result<Self> {
        Ok(match tensor.numbers()?.collect::<Vec<_>>()[..] {
            [flag] if tensor.dtype == Dtype::BOOL => Self::Flag(flag != 0.0),
            [number] => Self::Number(number),
            ref numbers => Self::List(numbers.iter().copied().map(Self::Number).collect()),
        })
    }

    /// Whether the value is null. Metadata holds only text, so Python's `"None"` counts too.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null) || matches!(self.text().as_deref(), Some("none" | "null"))
    }

    /// The text, trimmed and in lower case, if the value is text.
    pub fn text(&self) -> Option<String> {
        if let Self::Text(text) = self { Some(text.trim().to_lowercase()) } else { None }
    }

    pub fn flag(&self) -> Option<bool> {
        if let Self::Flag(flag) = self { Some(*flag) } else { self.text()?.parse().ok() }
    }

    pub fn number(&self) -> Option<f64> {
        if let Self::Number(number) = self { Some(*number) } else { self.text()?.parse().ok() }
    }

    pub fn float(&self) -> Option<f32> {
        self.number().map(|number| number as f32)
    }

    /// The value as a scale, which must be usable in either direction.
    pub fn scale(&self) -> Option<f32> {
        self.float().filter(|&scale| scale > 0.0 && scale.is_finite() && scale.recip().is_finite())
    }

    /// The value as a whole number that fits in a `u32`.
    pub fn count(&self) -> Option<usize> {
        self.number().filter(|&number| number as u32 as f64 == number).map(|number| number as usize)
    }

    /// Reads each item of a list, or of the text of a Python list or tuple. Any other value is one item.
    pub fn items<T>(&self, read: fn(&Self) -> Option<T>) -> Option<Vec<T>> {
        match self {
            Self::List(items) => items.iter().map(read).collect(),
            Self::Text(text) => {
                let items = text.trim().trim_matches(['[', ']', '(', ')']).split_terminator(',');
                items.map(|item| read(&Self::Text(item.into()))).collect()
            }
            other => read(other).map(|item| vec![item]),
        }
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Flag(flag) => flag.fmt(f),
            Self::Number(number) => write!(f, "{number:?}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::List(items) if items.len() > 4 => write!(f, "a list of {}", items.len()),
            Self::List(items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Object(fields) => write!(f, "an object of {} fields", fields.len()),
        }
    }
}
