//! Reads a file's top-level fields, and the chunk counts that all ranks share.

use std::ops::RangeInclusive;

use super::node::Node;
use crate::error::Result;
use crate::limits::{MAX_CHUNKS, MAX_THREADS};
use crate::program::{Collective, Program, Rank};

/// The settings that are needed to read ops, and that the program does not keep.
pub(super) struct Header {
    pub is_classic: bool,
    pub has_packets: bool,
    /// The number of bytes that a pipeline's unit must be a multiple of.
    pub alignment: u64,
    /// The number of chunks that ops may refer to in the input, the output and scratch.
    pub bounds: [u32; 3],
}

impl Header {
    /// Also returns the program, whose ranks are still empty and which has no scratch yet.
    pub fn read(root: &Node, gpus: &[Node]) -> Result<(Self, Program)> {
        let is_classic = gpus[0].get("inputChunks").present().is_some();
        let protocol = root.get("protocol");
        let has_packets = match protocol.text()? {
            "Simple" => false,
            "LL" => true,
            _ => return Err(protocol.expected("\"Simple\" or \"LL\"")),
        };
        let collective = read_collective(root)?;
        let in_place = root.get("inplace").flag()?;
        let declared = declared_chunks(gpus, is_classic)?;
        let [input, output] = fill_in(collective, gpus, declared)?;
        let mut alignment = 16;
        if is_classic {
            check_chunk_groups(gpus, if declared[0] > 0 { input } else { output })?;
        } else if let Some(node) = root.get("buffer_alignment").present() {
            alignment = node.positive(u32::MAX)?.into();
        }
        let threads = root.get("num_threads_per_block").present();
        let doubles = root.get("use_double_scratch_buffer").present();
        let program = Program {
            name: root.get("name").text()?.into(),
            collective,
            in_place,
            sizes: sizes(root, is_classic)?,
            threads: threads.map_or(Ok(MAX_THREADS), |node| node.positive(MAX_THREADS))?,
            chunks: [input, output, 0, 0],
            doubles_scratch: doubles.map_or(Ok(false), |node| node.flag())? && !is_classic,
            groups: Vec::new(),
            ranks: vec![Rank::default(); gpus.len()],
        };
        let bounds = if in_place { [input, output, declared[2]] } else { declared };
        Ok((Self { is_classic, has_packets, alignment, bounds }, program))
    }
}

/// Accepts the spellings of different tools, such as `all_reduce`, `AllReduce` and `ncclAllReduce`.
/// Treating one of them as a custom collective would leave its result unchecked.
fn read_collective(root: &Node) -> Result<Collective> {
    // Before 0.6, MSCCL++ misspelled the key.
    let (node, older) = (root.get("collective"), root.get("colletive"));
    let text = node.present().or(older.present()).unwrap_or(node).text()?.to_lowercase();
    let name: String = text.chars().filter(|letter| letter.is_alphanumeric()).collect();
    let bare = ["nccl", "rccl", "mscclpp", "mpi"].iter().find_map(|lead| name.strip_prefix(lead));
    Ok(match bare.unwrap_or(&name) {
        "allreduce" => Collective::AllReduce,
        "allgather" | "allgatherintotensor" => Collective::AllGather,
        "reducescatter" | "reducescattertensor" | "reducescatterblock" => Collective::ReduceScatter,
        "alltoall" | "alltoallsingle" | "all2all" | "a2a" => Collective::AllToAll,
        "sendrecv" | "sendreceive" => Collective::SendReceive,
        "broadcast" | "bcast" => Collective::Broadcast,
        _ => Collective::Custom,
    })
}

fn sizes(root: &Node, is_classic: bool) -> Result<RangeInclusive<u64>> {
    let least = root.get("min_message_size").number_or(0)?;
    let node = root.get("max_message_size");
    let end = node.number_or(u64::MAX)?;
    // The classic format excludes the upper bound, but its default value means that there is no
    // bound.
    match end.checked_sub((is_classic && end != u64::MAX).into()) {
        Some(most) if least <= most => Ok(least..=most),
        _ => Err(node.invalid(format_args!("leaves no size from min_message_size, {least}"))),
    }
}

/// Returns the largest chunk count that any rank declares for each buffer. A rank that never refers
/// to its input or output may declare 0.
fn declared_chunks(gpus: &[Node], is_classic: bool) -> Result<[u32; 3]> {
    let [input, output, scratch] = if is_classic {
        ["inputChunks", "outputChunks", "scratchChunks"]
    } else {
        ["input_chunks", "output_chunks", "scratch_chunks"]
    };
    let mut counts = [0; 3];
    for gpu in gpus {
        for (name, most) in [input, output, scratch].into_iter().zip(&mut counts) {
            let node = gpu.get(name);
            let count = node.count(MAX_CHUNKS)?;
            if name != scratch && count != 0 && *most != 0 && count != *most {
                return Err(node.invalid(format_args!("is {count}, but {most} on another rank")));
            }
            *most = count.max(*most);
        }
    }
    Ok(counts)
}

/// Returns the chunk counts of the input and the output. A count of 0 is derived from the other.
fn fill_in(collective: Collective, gpus: &[Node], declared: [u32; 3]) -> Result<[u32; 2]> {
    let ranks = gpus.len() as u32;
    let [input, output] = match (collective, declared) {
        (Collective::AllGather, [0, output, _]) => [output / ranks, output],
        (Collective::ReduceScatter, [0, output, _]) => [output * ranks, output],
        (_, [0, output, _]) => [output, output],
        (_, [input, 0, _]) => [input, collective.output_chunks(input, ranks).unwrap_or(0)],
        (_, [input, output, _]) => [input, output],
    };
    let fits =
        collective == Collective::Custom || collective.output_chunks(input, ranks) == Some(output);
    if input == 0 || !fits {
        let [input, output, _] = declared;
        return Err(gpus[0].invalid(format_args!(
            "{input} input and {output} output chunks do not fit {collective} on {ranks} ranks"
        )));
    }
    gpus[0].within(input.max(output).into(), MAX_CHUNKS)?;
    Ok([input, output])
}

fn check_chunk_groups(gpus: &[Node], chunks: u32) -> Result<()> {
    for gpu in gpus {
        let node = gpu.get("chunkGroups");
        // The earliest MSCCL++ plans have no `chunkGroups`.
        let groups = node.present().map_or(Ok(1), |node| node.positive(MAX_CHUNKS))?;
        if !chunks.is_multiple_of(groups) {
            return Err(node.invalid(format_args!("must divide the {chunks} chunks")));
        }
    }
    Ok(())
}
