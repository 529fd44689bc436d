//! The strings by which both formats name channel types, ops and buffers.

use super::node::Node;
use crate::error::Result;
use crate::program::Area;

/// How an op reaches other ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Memory,
    Port,
    Switch,
    Local,
}

impl Kind {
    pub fn read(node: &Node) -> Result<Self> {
        match node.present().map_or(Ok("none"), |node| node.text())? {
            "memory" | "sm" => Ok(Self::Memory),
            "port" | "proxy" => Ok(Self::Port),
            "switch" | "nvls" => Ok(Self::Switch),
            "none" => Ok(Self::Local),
            _ => Err(node.expected("a channel type")),
        }
    }

    fn name(self) -> &'static str {
        ["memory", "port", "switch", "none"][self as usize]
    }
}

pub(super) const LOCAL: &[Kind] = &[Kind::Local];
pub(super) const MEMORY: &[Kind] = &[Kind::Memory];
pub(super) const PORT: &[Kind] = &[Kind::Port];
pub(super) const SWITCH: &[Kind] = &[Kind::Switch];
pub(super) const PAIRED: &[Kind] = &[Kind::Memory, Kind::Port];

/// An op's name and its kind of channel, if `known` lists them together.
pub(super) fn identify(
    op: &Node,
    kind_field: &'static str,
    known: &[(&[&'static str], &[Kind])],
) -> Result<(&'static str, Kind)> {
    let (name, kind_node) = (op.get("name"), op.get(kind_field));
    let text = name.text()?;
    let (name, kinds) = known
        .iter()
        .find_map(|(names, kinds)| Some((*names.iter().find(|name| **name == text)?, *kinds)))
        .ok_or_else(|| name.expected("an op of this format"))?;
    let kind = match kinds {
        [only] if kind_node.present().is_none() => *only,
        _ => Kind::read(&kind_node)?,
    };
    if !kinds.contains(&kind) {
        let kind = kind.name();
        return Err(kind_node.invalid(format_args!("`{name}` cannot have channel type {kind}")));
    }
    Ok((name, kind))
}

pub(super) fn read_buffer(node: &Node) -> Result<Area> {
    match node.text() {
        Ok("i") => Ok(Area::Input),
        Ok("o") => Ok(Area::Output),
        Ok("s") => Ok(Area::Scratch),
        _ => Err(node.expected("\"i\", \"o\" or \"s\"")),
    }
}
