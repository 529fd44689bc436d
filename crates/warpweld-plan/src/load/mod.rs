//! Reads either file format into a [`Program`].

mod block;
mod classic;
mod current;
mod header;
mod json;
mod links;

use self::block::Block;
use self::header::Header;
use self::json::{Json, Node};
use self::links::Links;
use crate::error::{Error, Result};
use crate::limits::{MAX_BLOCKS, MAX_RANKS};
use crate::program::{Area, Program};

/// Reads a plan in the classic or the current format. What it does is not yet checked.
///
/// # Errors
/// The first mistake in the file, with its JSON path.
pub fn load(bytes: &[u8]) -> std::result::Result<Program, Error> {
    let json = Json::parse(bytes)?;
    let root = Node::root(&json);
    let gpus = root.get("gpus");
    gpus.list_from(1)?;
    let gpus = gpus.list_up_to(MAX_RANKS)?;
    let (header, mut program) = Header::read(&root, &gpus)?;
    let mut links = Links::default();
    let mut steps = 0;
    for (rank, gpu) in (0..).zip(&gpus) {
        require_position(gpu, rank)?;
        let mut block = Block::new(&header, &mut program, &mut links, &mut steps, rank);
        let blocks = gpu.get("threadblocks");
        let blocks = blocks.list_up_to(MAX_BLOCKS)?;
        (0..).zip(&blocks).try_for_each(|(id, block)| require_position(block, id))?;
        if header.is_classic {
            classic::read_rank(&mut block, gpu, &blocks)?;
        } else {
            current::read_rank(&mut block, gpu, &blocks)?;
        }
    }
    links.join(&mut program, &gpus)?;
    program.doubles_scratch &= program.chunks[Area::Scratch as usize] > 0;
    Ok(program)
}

fn require_position(entry: &Node, position: u32) -> Result<()> {
    let id = entry.get("id");
    if id.number()? != u64::from(position) {
        return Err(id.invalid(format_args!("must be {position}, its position in the list")));
    }
    Ok(())
}

/// How an op reaches other ranks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Memory,
    Port,
    Switch,
    Local,
}

impl Kind {
    fn read(node: &Node) -> Result<Self> {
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

const LOCAL: &[Kind] = &[Kind::Local];
const MEMORY: &[Kind] = &[Kind::Memory];
const PORT: &[Kind] = &[Kind::Port];
const SWITCH: &[Kind] = &[Kind::Switch];
const PAIRED: &[Kind] = &[Kind::Memory, Kind::Port];

/// An op's name and its kind of channel, if `known` lists them together.
fn identify(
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

fn read_buffer(node: &Node) -> Result<Area> {
    match node.text() {
        Ok("i") => Ok(Area::Input),
        Ok("o") => Ok(Area::Output),
        Ok("s") => Ok(Area::Scratch),
        _ => Err(node.expected("\"i\", \"o\" or \"s\"")),
    }
}
