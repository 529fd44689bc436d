//! A compact JSON tree of bounded size, and a cursor into it that knows its path.

use std::borrow::Cow;
use std::fmt::{self, Display};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::error::{Error, ErrorKind, Result};
use crate::limits::{MAX_FIELDS, MAX_FILE_BYTES, MAX_NESTING, MAX_VALUES};

/// Several times smaller than `serde_json::Value`, and holds only what a plan can use.
pub(super) enum Json<'a> {
    Null,
    Bool(bool),
    Whole(u64),
    OtherNumber,
    Text(Cow<'a, str>),
    List(Box<[Json<'a>]>),
    Object(Box<[(Cow<'a, str>, Json<'a>)]>),
}

impl<'a> Json<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        if bytes.len() > MAX_FILE_BYTES {
            let message = format_args!("the file is over the limit of {MAX_FILE_BYTES} bytes");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            return Err(Error::new(ErrorKind::Malformed, "the file is UTF-16; save it as UTF-8"));
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let mut text = serde_json::Deserializer::from_slice(bytes);
        let mut parser = Parser { values: 0, depth: 0, path: String::new() };
        let tree = parser.deserialize(&mut text).and_then(|tree| text.end().map(|()| tree));
        tree.map_err(|error| {
            // The parser takes any value, so its only complaints about data are the limits.
            let kind = if error.is_data() { ErrorKind::TooLarge } else { ErrorKind::Malformed };
            Error::new(kind, format_args!("${}: {error}", parser.path))
        })
    }
}

struct Parser {
    values: usize,
    depth: usize,
    /// Filled in from the inside out, as an error unwinds.
    path: String,
}

impl Parser {
    fn enter<E: de::Error>(&mut self) -> std::result::Result<(), E> {
        self.depth += 1;
        if self.depth > MAX_NESTING {
            return Err(E::custom(format_args!("nesting is over the limit of {MAX_NESTING}")));
        }
        Ok(())
    }
}

type Parsed<'a, E> = std::result::Result<Json<'a>, E>;

impl<'a> DeserializeSeed<'a> for &mut Parser {
    type Value = Json<'a>;

    fn deserialize<D: Deserializer<'a>>(self, text: D) -> Parsed<'a, D::Error> {
        self.values += 1;
        if self.values > MAX_VALUES {
            let message = format_args!("the file is over the limit of {MAX_VALUES} values");
            return Err(de::Error::custom(message));
        }
        text.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for &mut Parser {
    type Value = Json<'a>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Parsed<'a, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Parsed<'a, E> {
        Ok(Json::Bool(value))
    }

    fn visit_u64<E>(self, value: u64) -> Parsed<'a, E> {
        Ok(Json::Whole(value))
    }

    fn visit_i64<E>(self, _: i64) -> Parsed<'a, E> {
        Ok(Json::OtherNumber)
    }

    fn visit_f64<E>(self, value: f64) -> Parsed<'a, E> {
        // From 2^53 on, a float may not be the number that was written.
        let whole = value as u64;
        let is_exact = whole < 1 << 53 && whole as f64 == value;
        Ok(if is_exact { Json::Whole(whole) } else { Json::OtherNumber })
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Parsed<'a, E> {
        Ok(Json::Text(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Parsed<'a, E> {
        Ok(Json::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Parsed<'a, A::Error> {
        self.enter()?;
        let mut items = Vec::new();
        while let Some(item) = list
            .next_element_seed(&mut *self)
            .inspect_err(|_| self.path.insert_str(0, &format!("[{}]", items.len())))?
        {
            items.push(item);
        }
        self.depth -= 1;
        Ok(Json::List(items.into()))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Parsed<'a, A::Error> {
        self.enter()?;
        let mut fields = Vec::new();
        while let Some(Json::Text(key)) = object.next_key_seed(&mut *self)? {
            let value = object
                .next_value_seed(&mut *self)
                .inspect_err(|_| self.path.insert_str(0, &format!(".{}", excerpt(&key))))?;
            fields.push((key, value));
            if fields.len() > MAX_FIELDS {
                let message = format_args!("the object is over the limit of {MAX_FIELDS} fields");
                return Err(de::Error::custom(message));
            }
        }
        self.depth -= 1;
        Ok(Json::Object(fields.into()))
    }
}

/// Text from the file, made fit for a message.
fn excerpt(text: &str) -> String {
    text.chars().take(40).flat_map(char::escape_debug).collect()
}

/// A value, or the place where one is missing.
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

    /// A field that is `null` counts as missing, and the last of two with one name wins.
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

    /// This number, as a position among `length` of `what`.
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
