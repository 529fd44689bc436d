//! Reads either file format into a [`Program`].

mod block;
mod classic;
mod current;
mod header;
mod json;
mod keywords;
mod links;
mod node;

use self::block::BlockWriter;
use self::header::Header;
use self::json::Json;
use self::links::Links;
use self::node::Node;
use crate::error::{Error, Result};
use crate::limits::{MAX_BLOCKS, MAX_RANKS};
use crate::program::{BufferType, Program};

/// Reads a plan in the classic or the current format. The result has not been
/// [checked](crate::check()) yet.
///
/// # Errors
/// Returns the first mistake in the file, with its JSON path.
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
        let mut block = BlockWriter::new(&header, &mut program, &mut links, &mut steps, rank);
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
    program.doubles_scratch &= program.chunks[BufferType::Scratch as usize] > 0;
    Ok(program)
}

fn require_position(entry: &Node, position: u32) -> Result<()> {
    let id = entry.get("id");
    if id.number()? != u64::from(position) {
        return Err(id.invalid(format_args!("must be {position}, its position in the list")));
    }
    Ok(())
}
