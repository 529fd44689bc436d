//! An input file. It remembers which names were looked up, so that `unread` can report the rest.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use safetensors::tensor::Metadata;
use safetensors::{SafeTensorError, SafeTensors};

use super::tensor::Tensor;
use super::value::Value;

/// A safetensors file starts with the length of its header, in this many bytes.
pub(super) const LENGTH_BYTES: usize = size_of::<u64>();
/// The metadata key whose JSON object holds the parameters.
const PARAMS: &str = "params";
/// Other tools describe a file under these keys. Their fields supply any parameter that is given
/// nowhere else.
const DESCRIPTIONS: [&str; 2] = ["parameters", "config"];

/// The contents of a safetensors file.
pub struct Input {
    bytes: Vec<u8>,
    data_start: usize,
    header: Metadata,
    pub(super) entries: Vec<Entry>,
    /// Every name that was looked up, and whether the file had it.
    asked: Mutex<BTreeMap<String, bool>>,
}

/// A tensor, a metadata key, or a field of an object in the metadata.
pub(super) struct Entry {
    pub name: String,
    /// For a field, the metadata key of its object.
    object: Option<String>,
    /// The value of a key or a field. A tensor has none.
    pub value: Option<Value>,
    pub is_ignored: bool,
    is_read: AtomicBool,
}

impl Entry {
    pub fn is_read(&self) -> bool {
        self.is_read.load(Ordering::Relaxed)
    }

    /// Whether this is a field of one of the [`DESCRIPTIONS`].
    pub fn is_description(&self) -> bool {
        self.object.as_ref().is_some_and(|key| key != PARAMS)
    }
}

impl Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = self.name.escape_debug();
        match (&self.object, &self.value) {
            (Some(key), _) => write!(f, "`{name}` in `{key}`"),
            (None, Some(_)) => write!(f, "`{name}` in the metadata"),
            (None, None) => write!(f, "`{name}`"),
        }
    }
}

/// Lists the tensors and then the metadata, each in alphabetical order.
fn entries(header: &Metadata, ignored: &[String]) -> Result<Vec<Entry>> {
    let entry = |name: String, object, value| Entry {
        is_ignored: ignored.contains(&name),
        is_read: AtomicBool::new(false),
        name,
        object,
        value,
    };
    let mut names = header.offset_keys();
    names.sort_unstable();
    let mut entries: Vec<_> = names.into_iter().map(|name| entry(name, None, None)).collect();
    for (key, text) in BTreeMap::from_iter(header.metadata().iter().flatten()) {
        let fields = match key.as_str() {
            _ if ignored.contains(key) => None,
            PARAMS => Some(Value::fields(text).context(
                "the metadata's `params` is not a JSON object; write it with `json.dumps`, or give \
                 `--ignore params`",
            )?),
            _ if DESCRIPTIONS.contains(&key.as_str()) => Value::fields(text).ok(),
            _ => None,
        };
        match fields {
            Some(fields) => entries.extend(
                fields.into_iter().map(|(name, value)| entry(name, Some(key.clone()), Some(value))),
            ),
            None => entries.push(entry(key.clone(), None, Some(Value::Text(text.clone())))),
        }
    }
    Ok(entries)
}

impl Input {
    /// Reads a file. Entries that have one of the `ignored` names count as absent.
    pub(super) fn read(path: &Path, ignored: &[String]) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (header_bytes, header) = SafeTensors::read_metadata(&bytes).map_err(|error| {
            use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
            let (path, len) = (path.display(), bytes.len());
            match error {
                HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => anyhow!(
                    "{path} is truncated or damaged: its {len} bytes are not what its header promises"
                ),
                other => anyhow!("{path} is not a valid safetensors file: {other}"),
            }
        })?;
        let (entries, data_start) = (entries(&header, ignored)?, LENGTH_BYTES + header_bytes);
        Ok(Self { bytes, data_start, header, entries, asked: Mutex::default() })
    }

    pub(super) fn asked(&self) -> MutexGuard<'_, BTreeMap<String, bool>> {
        self.asked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Finds the entries of this name that are `wanted`, and marks them as read.
    fn take(&self, name: &str, wanted: impl Fn(&Entry) -> bool) -> Vec<&Entry> {
        let named = self.entries.iter().filter(|entry| entry.name == name && !entry.is_ignored);
        let taken: Vec<_> = named.filter(|entry| wanted(entry)).collect();
        taken.iter().for_each(|entry| entry.is_read.store(true, Ordering::Relaxed));
        *self.asked().entry(name.into()).or_default() |= !taken.is_empty();
        taken
    }

    /// Whether the file has this tensor. Unlike [`Self::tensor`], this does not mark it as read.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.entries
            .iter()
            .any(|entry| entry.name == name && entry.value.is_none() && !entry.is_ignored)
    }

    /// Finds a tensor and marks it as read. Ask only for tensors that will be used, because one that is
    /// marked is neither refused nor listed.
    pub fn tensor<'a>(&'a self, name: &'a str) -> Option<Tensor<'a>> {
        self.take(name, |entry| entry.value.is_none()).first()?;
        let info = self.header.info(name)?;
        let bytes = &self.bytes[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        Some(Tensor { name, dtype: info.dtype, shape: &info.shape, bytes })
    }

    /// As [`Self::tensor`], but a missing tensor is an error that lists those that the file has.
    pub fn required<'a>(&'a self, name: &'a str) -> Result<Tensor<'a>> {
        self.tensor(name).with_context(|| {
            let tensors = self.entries.iter().filter(|entry| entry.value.is_none());
            let names: Vec<_> = tensors.map(Entry::to_string).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            format!("the input has no tensor `{name}`; it has {names}")
        })
    }

    /// The text under a key of the metadata.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.take(key, |entry| entry.value.is_some() && entry.object.is_none()).first()?;
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// Reads a parameter from a field of `params`, a metadata key or a tensor. If the file has several of
    /// those, they must agree. `read` parses a value, and `what` tells the user which values it takes.
    pub fn parameter<T: PartialEq>(
        &self,
        name: &str,
        what: &str,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut given = self.take(name, |entry| !entry.is_description());
        if given.is_empty() {
            given = self.take(name, |entry| entry.value.as_ref().and_then(&read).is_some());
        }
        let mut first: Option<(&Entry, Value, T)> = None;
        for entry in given {
            let value = match &entry.value {
                Some(value) if value.is_null() => continue,
                Some(value) => value.clone(),
                None => Value::of_tensor(self.required(name)?)?,
            };
            let found = read(&value).with_context(|| format!("{entry} is {value}, not {what}"))?;
            match &first {
                Some((other, shown, known)) => {
                    ensure!(*known == found, "{other} is {shown}, but {entry} is {value}");
                }
                None => first = Some((entry, value, found)),
            }
        }
        Ok(first.map(|(.., found)| found))
    }

    /// Whether an earlier look-up of this name found an entry, even a null one.
    pub fn has_read(&self, name: &str) -> bool {
        self.asked().get(name) == Some(&true)
    }

    /// A boolean parameter, which is false if absent. 1 and 0 also serve.
    pub fn flag(&self, name: &str) -> Result<bool> {
        let bit = |value: &Value| value.count().filter(|&bit| bit <= 1).map(|bit| bit == 1);
        let flag = self.parameter(name, "true or false", |value| value.flag().or(bit(value)))?;
        Ok(flag.unwrap_or(false))
    }

    pub fn number(&self, name: &str) -> Result<Option<f32>> {
        self.parameter(name, "a number", Value::float)
    }

    /// A parameter that holds a lower and an upper bound.
    pub fn bounds(&self, name: &str) -> Result<Option<[f32; 2]>> {
        self.parameter(name, "[low, high], of shape [2]", |value| {
            value.items(Value::float)?.try_into().ok().filter(|[low, high]: &[f32; 2]| low <= high)
        })
    }

    /// A parameter that can serve as a scale in either direction.
    pub fn scale(&self, name: &str) -> Result<Option<f32>> {
        self.parameter(
            name,
            "one positive number that is finite, as its reciprocal is",
            Value::scale,
        )
    }

    /// A parameter that holds any number of scales, each as in [`Self::scale`].
    pub fn scales(&self, name: &str) -> Result<Option<Vec<f32>>> {
        let what = "made of positive numbers that are finite, as their reciprocals are";
        self.parameter(name, what, |value| value.items(Value::scale))
    }

    pub fn required_scale(&self, name: &str) -> Result<f32> {
        self.scale(name)?.with_context(|| format!("the input has no `{name}`"))
    }
}
