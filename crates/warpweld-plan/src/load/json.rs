//! Parses a file into a compact JSON tree, and enforces the [limits](crate::limits) while it does.
//!
//! serde_json does the parsing, but its `Value` is not used. `Value` cannot stop at a limit, and a
//! file within the limits can make it take about 1 GB, seven times as much as this tree. Derived
//! structs would refuse files that must load: those with a repeated key, or with a value of
//! another type in a field that the op does not use.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use crate::error::{Error, ErrorKind, Result};
use crate::limits::{MAX_FIELDS, MAX_FILE_BYTES, MAX_NESTING, MAX_VALUES};

/// A JSON value. It keeps only what a plan can use, so numbers are whole or rejected.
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
            // The visitor accepts any value, so an error about the data can only be a limit.
            let kind = if error.is_data() { ErrorKind::TooLarge } else { ErrorKind::Malformed };
            Error::new(kind, format_args!("${}: {error}", parser.path))
        })
    }
}

/// A serde visitor that builds the tree, and counts values and depth.
struct Parser {
    values: usize,
    depth: usize,
    /// The path to the error. It is built from the inside out as the error propagates.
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

/// Shortens and escapes text from the file, so that an error message can quote it.
pub(super) fn excerpt(text: &str) -> String {
    text.chars().take(40).flat_map(char::escape_debug).collect()
}
