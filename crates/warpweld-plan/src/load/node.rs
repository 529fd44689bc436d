//! A cursor into the JSON tree. It knows its path, so that every error can say where the mistake is.

use std::fmt::{self, Display};

use super::json::{Json, excerpt};
use crate::error::{Error, ErrorKind, Result};

/// A value with its path. A missing field is a node whose value is `null`.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    value: &'a Json<'a>,
    parent: Option<(&'a Node<'a>, Key)>,
}

#[derive(Clone, Copy)]
enum Key {
    Field(&'static str),
    Index(usize),
}

impl Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.parent {
            None => f.write_str("$"),
            Some((parent, Key::Field(name))) => write!(f, "{parent}.{name}"),
            Some((parent, Key::Index(index))) => write!(f, "{parent}[{index}]"),
        }
    }
}

impl<'a> Node<'a> {
    pub fn root(value: &'a Json<'a>) -> Self {
        Self { value, parent: None }
    }

    pub fn error(&self, kind: ErrorKind, message: &dyn Display) -> Error {
        Error::new(kind, format_args!("{self}: {message}"))
    }

    pub fn invalid(&self, message: impl Display) -> Error {
        self.error(ErrorKind::Invalid, &message)
    }

    pub fn expected(&self, what: &str) -> Error {
        let found = match self.value {
            Json::Null => "nothing".into(),
            Json::Bool(value) => value.to_string(),
            Json::Whole(value) => value.to_string(),
            Json::OtherNumber => "a negative, fractional or inexact number".into(),
            Json::Text(text) => format!("\"{}\"", excerpt(text)),
            Json::List(_) => "a list".into(),
            Json::Object(_) => "an object".into(),
        };
        self.error(ErrorKind::Malformed, &format_args!("expected {what}, found {found}"))
    }

    /// Returns a field of an object. A `null` counts as missing, and the last of two fields with
    /// the same name wins.
    pub fn get(&self, name: &'static str) -> Node<'_> {
        let field = match self.value {
            Json::Object(fields) => fields.iter().rfind(|(key, _)| key == name),
            _ => None,
        };
        let value = field.map_or(&Json::Null, |(_, value)| value);
        Node { value, parent: Some((self, Key::Field(name))) }
    }

    pub fn present(self) -> Option<Self> {
        (!matches!(self.value, Json::Null)).then_some(self)
    }

    pub fn list(&self) -> Result<Vec<Node<'_>>> {
        let Json::List(items) = self.value else { return Err(self.expected("a list")) };
        let node = |(index, value)| Node { value, parent: Some((self, Key::Index(index))) };
        Ok(items.iter().enumerate().map(node).collect())
    }

    pub fn list_or_empty(&self) -> Result<Vec<Node<'_>>> {
        if self.present().is_some() { self.list() } else { Ok(Vec::new()) }
    }

    pub fn list_up_to(&self, limit: u32) -> Result<Vec<Node<'_>>> {
        let items = self.list()?;
        self.within(items.len() as u64, limit)?;
        Ok(items)
    }

    pub fn list_of(&self, length: usize) -> Result<Vec<Node<'_>>> {
        let items = self.list()?;
        if items.len() != length {
            let found = items.len();
            return Err(self.invalid(format_args!("its length must be {length}, not {found}")));
        }
        Ok(items)
    }

    pub fn list_from(&self, least: usize) -> Result<Vec<Node<'_>>> {
        let items = self.list()?;
        if items.len() < least {
            return Err(self.invalid(format_args!("its length must be at least {least}")));
        }
        Ok(items)
    }

    pub fn text(&self) -> Result<&'a str> {
        match self.value {
            Json::Text(text) => Ok(text),
            _ => Err(self.expected("a string")),
        }
    }

    pub fn flag(&self) -> Result<bool> {
        match self.value {
            Json::Bool(value) => Ok(*value),
            _ => Err(self.expected("true or false")),
        }
    }

    pub fn number(&self) -> Result<u64> {
        match self.value {
            Json::Whole(value) => Ok(*value),
            _ => Err(self.expected("a whole number below 2^64")),
        }
    }

    pub fn number_or(&self, default: u64) -> Result<u64> {
        self.present().map_or(Ok(default), |node| node.number())
    }

    /// Returns `count`, or an error at this node if it exceeds `limit`.
    pub fn within(&self, count: u64, limit: u32) -> Result<u32> {
        if count > limit.into() {
            let message = format_args!("{count} is over the limit of {limit}");
            return Err(self.error(ErrorKind::TooLarge, &message));
        }
        Ok(count as u32)
    }

    pub fn count(&self, limit: u32) -> Result<u32> {
        self.within(self.number()?, limit)
    }

    pub fn positive(&self, limit: u32) -> Result<u32> {
        match self.count(limit)? {
            0 => Err(self.invalid("must not be 0")),
            count => Ok(count),
        }
    }

    /// Reads this number as an index into a list of `length` items, which errors call `what`.
    pub fn index(&self, length: usize, what: &str) -> Result<u32> {
        let index = self.number()?;
        if index >= length as u64 {
            return Err(self.invalid(format_args!("{index} is not among the {length} {what}")));
        }
        Ok(index as u32)
    }

    pub fn pick<T: Copy>(&self, items: &[T], what: &str) -> Result<T> {
        Ok(items[self.index(items.len(), what)? as usize])
    }
}
