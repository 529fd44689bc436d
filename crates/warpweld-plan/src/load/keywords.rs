//! The strings by which both formats name channel types, ops and buffers.

use super::node::Node;
use crate::error::Result;
use crate::program::BufferType;

/// The type of channel through which an op reaches other ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ChannelType {
    Memory,
    Port,
    Switch,
    Local,
}

impl ChannelType {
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

/// The sets of channel types that an op may allow.
pub(super) const LOCAL: &[ChannelType] = &[ChannelType::Local];
pub(super) const MEMORY: &[ChannelType] = &[ChannelType::Memory];
pub(super) const PORT: &[ChannelType] = &[ChannelType::Port];
pub(super) const SWITCH: &[ChannelType] = &[ChannelType::Switch];
pub(super) const PAIRED: &[ChannelType] = &[ChannelType::Memory, ChannelType::Port];

/// Reads an op's name and channel type, and checks that `known` allows that combination.
pub(super) fn identify(
    op: &Node,
    kind_field: &'static str,
    known: &[(&[&'static str], &[ChannelType])],
) -> Result<(&'static str, ChannelType)> {
    let (name, kind_node) = (op.get("name"), op.get(kind_field));
    let text = name.text()?;
    let (name, kinds) = known
        .iter()
        .find_map(|(names, kinds)| Some((*names.iter().find(|name| **name == text)?, *kinds)))
        .ok_or_else(|| name.expected("an op of this format"))?;
    let kind = match kinds {
        [only] if kind_node.present().is_none() => *only,
        _ => ChannelType::read(&kind_node)?,
    };
    if !kinds.contains(&kind) {
        let kind = kind.name();
        return Err(kind_node.invalid(format_args!("`{name}` cannot have channel type {kind}")));
    }
    Ok((name, kind))
}

pub(super) fn read_buffer(node: &Node) -> Result<BufferType> {
    match node.text() {
        Ok("i") => Ok(BufferType::Input),
        Ok("o") => Ok(BufferType::Output),
        Ok("s") => Ok(BufferType::Scratch),
        _ => Err(node.expected("\"i\", \"o\" or \"s\"")),
    }
}
