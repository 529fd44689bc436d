//! Writes plan files from a short notation, such as `signal 1; port put i0+2 > 1:s0+2 | wait 1`.
//!
//! `|` separates blocks, and `;` separates ops. An op is its name, followed either by its peers or
//! ids, or by its sources, `>`, its destinations and perhaps a share such as `1/2`.
//!
//! A chunk range is its buffer and first chunk, such as `s0`. The prefix `rank:` puts it on a peer,
//! the prefix `*:` puts it on the switch group, and the suffix `+length` gives its length. A
//! pipeline is `pipeline 1 { op, op }`. All blocks of a rank use the same memory channel and the
//! same port channel to each peer.

use serde_json::{Value, json};

const BUFFERS: [&str; 3] = ["i", "o", "s"];
const KINDS: [&str; 2] = ["memory", "port"];

/// Writes an out-of-place plan with `chunks` of input, output and scratch, and the ops of each
/// rank.
pub type Format = fn(collective: &str, chunks: [u32; 3], ranks: &[&str]) -> Value;
pub const FORMATS: [Format; 2] = [classic, current];

/// Writes a plan for two ranks with the same ops, in which `P` is the other rank and `R` is this
/// one.
pub fn pair(format: Format, collective: &str, chunks: [u32; 3], ops: &str) -> Value {
    let [first, second] =
        [("0", "1"), ("1", "0")].map(|(r, p)| ops.replace('R', r).replace('P', p));
    format(collective, chunks, &[&first, &second])
}

struct ChunkRef<'a> {
    owner: Option<&'a str>,
    buffer: &'a str,
    chunk: u32,
    length: u32,
}

impl<'a> ChunkRef<'a> {
    fn parse(word: &'a str) -> Self {
        let (owner, rest) = word.split_once(':').map_or((None, word), |(o, rest)| (Some(o), rest));
        let (chunk, length) = rest[1..].split_once('+').unwrap_or((&rest[1..], "1"));
        Self {
            owner,
            buffer: &rest[..1],
            chunk: chunk.parse().unwrap(),
            length: length.parse().unwrap(),
        }
    }

    fn buffer_number(&self) -> usize {
        BUFFERS.iter().position(|&buffer| buffer == self.buffer).unwrap()
    }
}

struct Op<'a> {
    name: &'a str,
    kind: &'a str,
    numbers: Vec<&'a str>,
    sources: Vec<ChunkRef<'a>>,
    destinations: Vec<ChunkRef<'a>>,
    share: Option<[u32; 2]>,
}

impl<'a> Op<'a> {
    fn parse(text: &'a str) -> Self {
        let port = text.trim().strip_prefix("port ");
        let (left, right) =
            port.unwrap_or(text).split_once('>').unwrap_or((port.unwrap_or(text), ""));
        let mut words = left.split_whitespace();
        let name = words.next().unwrap();
        let (numbers, sources): (Vec<_>, Vec<_>) =
            words.partition(|word| word.parse::<u32>().is_ok());
        let share = right.split_whitespace().find_map(|word| word.split_once('/'));
        let kind = match name {
            _ if port.is_some() => "port",
            _ if text.contains('*') => "switch",
            _ if text.contains(':') || name.ends_with("signal") || name.ends_with("wait") => {
                "memory"
            }
            _ => "none",
        };
        Self {
            name,
            kind,
            numbers,
            sources: sources.into_iter().map(ChunkRef::parse).collect(),
            destinations: right
                .split_whitespace()
                .filter(|w| !w.contains('/'))
                .map(ChunkRef::parse)
                .collect(),
            share: share.map(|(share, shares)| [share, shares].map(|n| n.parse().unwrap())),
        }
    }

    fn number(&self, index: usize) -> u32 {
        self.numbers[index].parse().unwrap()
    }
}

/// Returns a peer's position among the peers of `rank`.
fn peer_index(rank: usize, peer: &str) -> usize {
    let peer: usize = peer.parse().unwrap();
    peer - usize::from(peer > rank)
}

/// Assembles a file. From a rank's peers, `gpu` returns the rank's fields and the fields that all
/// its blocks share.
fn plan(
    collective: &str,
    ranks: &[&str],
    gpu: impl Fn(&[usize]) -> (Value, Value),
    op: fn(usize, &str) -> Value,
) -> Value {
    let gpus = ranks.iter().enumerate().map(|(rank, blocks)| {
        let peers: Vec<_> = (0..ranks.len()).filter(|&peer| peer != rank).collect();
        let (mut gpu, mut block) = gpu(&peers);
        let blocks = blocks.split('|').enumerate().map(|(id, ops)| {
            let ops = ops.split(';').filter(|text| !text.trim().is_empty());
            (block["id"], block["ops"]) = (id.into(), ops.map(|text| op(rank, text)).collect());
            block.clone()
        });
        (gpu["id"], gpu["threadblocks"]) = (rank.into(), blocks.collect());
        gpu
    });
    let gpus: Value = gpus.collect();
    json!({"name": "ours", "collective": collective, "protocol": "LL", "inplace": false, "gpus": gpus})
}

fn below(count: usize) -> Vec<usize> {
    (0..count).collect()
}

pub fn classic(collective: &str, [input, output, scratch]: [u32; 3], ranks: &[&str]) -> Value {
    let gpu = |peers: &[usize]| {
        let (mut of_rank, mut of_block) = (Vec::new(), Vec::new());
        for buffer in BUFFERS {
            for kind in KINDS {
                of_rank.push(
                    json!({"srcbuff": "i", "dstbuff": buffer, "type": kind, "connectedTo": peers}),
                );
                of_block.push(
                    json!({"src": "i", "dst": buffer, "ctype": kind, "cids": below(peers.len())}),
                );
            }
            of_rank.push(json!({"buff": buffer, "type": "nvls", "rankGroups": [{"ranks": below(ranks.len())}]}));
            of_block.push(json!({"src": buffer, "dst": buffer, "ctype": "nvls", "cids": [0]}));
        }
        let gpu = json!({
            "inputChunks": input, "outputChunks": output, "scratchChunks": scratch,
            "chunkGroups": 1, "channels": of_rank,
        });
        (gpu, json!({"channels": of_block}))
    };
    plan(collective, ranks, gpu, classic_op)
}

/// Signals, waits and flushes use the channels that lead to scratch.
fn classic_op(rank: usize, text: &str) -> Value {
    let op = Op::parse(text);
    let mut json = json!({"name": op.name, "ctype": op.kind.replace("switch", "nvls")});
    if op.name == "barrier" {
        (json["barrier_id"], json["nthread_blocks"]) = (op.number(0).into(), op.number(1).into());
        return json;
    }
    let is_copies = ["put", "ppkt", "rppkt", "pws", "pwsf", "get"].contains(&op.name);
    for (side, end, ranges) in [("i", "src", &op.sources), ("o", "dst", &op.destinations)] {
        let mut channels: Vec<_> =
            op.numbers.iter().map(|peer| json!({"id": peer_index(rank, peer)})).collect();
        let (mut buffer, mut listed) = ("s", Vec::new());
        for (index, range) in ranges.iter().enumerate() {
            json["cnt"] = range.length.into();
            match range.owner {
                Some("*") => channels.push(json!({"id": 0})),
                Some(peer) => {
                    buffer = range.buffer;
                    channels.push(json!({"id": peer_index(rank, peer), "off": range.chunk}));
                }
                None if is_copies || index > 0 => {
                    listed.push(json!({"buff": range.buffer, "off": range.chunk}))
                }
                None => {}
            }
            if index == 0 && !is_copies {
                json[format!("{end}buff")] = range.buffer.into();
                json[format!("{end}off")] = range.chunk.into();
            }
        }
        json[format!("{side}_buff")] = json!({"src": "i", "dst": buffer});
        json[format!("{side}_cids")] = channels.into();
        json[format!("{end}s")] = listed.into();
    }
    json
}

/// Every rank has four semaphores that start at 0.
pub fn current(collective: &str, [input, output, scratch]: [u32; 3], ranks: &[&str]) -> Value {
    let gpu = |peers: &[usize]| {
        let groups = json!([{"ranks": below(ranks.len())}]);
        let paired = KINDS.map(|kind| json!({"channel_type": kind, "connected_to": peers}));
        let switches = BUFFERS
            .map(|buffer| json!({"channel_type": "switch", "buffer_type": buffer, "rank_groups": groups}));
        let buffers = peers
            .iter()
            .flat_map(|peer| BUFFERS.map(|buffer| json!({"rank": peer, "type": buffer})));
        let gpu = json!({
            "input_chunks": input, "output_chunks": output, "scratch_chunks": scratch,
            "channels": ([&paired[..], &switches].concat()),
            "remote_buffers": buffers.collect::<Value>(),
            "semaphores": vec![json!({"init_value": 0}); 4],
        });
        let channels = [("memory", peers.len()), ("port", peers.len()), ("switch", 3)]
            .map(|(kind, count)| json!({"channel_type": kind, "channel_ids": below(count)}));
        let references = KINDS
            .map(|kind| json!({"access_channel_type": kind, "remote_buffer_ids": below(3 * peers.len())}));
        (gpu, json!({"channels": channels, "remote_buffer_refs": references}))
    };
    plan(collective, ranks, gpu, current_op)
}

fn current_op(rank: usize, text: &str) -> Value {
    if let Some((head, inner)) = text.split_once('{') {
        let ops = inner.trim_end().trim_end_matches('}').split(',').map(|op| current_op(rank, op));
        let context = json!({"unit_size": 4096, "num_chunks": Op::parse(head).number(0)});
        return json!({"name": "pipeline", "iter_context": context, "ops": ops.collect::<Value>()});
    }
    let op = Op::parse(text);
    let mut json = json!({"name": op.name, "channel_type": op.kind});
    if op.name == "barrier" {
        (json["barrier_id"], json["num_threadblocks"]) = (op.number(0).into(), op.number(1).into());
    } else if op.name.starts_with("sem_") {
        json["semaphore_ids"] = (0..op.numbers.len()).map(|index| op.number(index)).collect();
    } else {
        let targets =
            op.destinations.iter().filter_map(|range| range.owner).filter(|&owner| owner != "*");
        json["channel_ids"] =
            op.numbers.iter().copied().chain(targets).map(|peer| peer_index(rank, peer)).collect();
    }
    for (field, ranges) in [("src_buff", &op.sources), ("dst_buff", &op.destinations)] {
        let entry = |range: &ChunkRef| {
            let (field, value) = match range.owner {
                None => ("type", json!(range.buffer)),
                Some("*") => ("switch_channel_id", json!(range.buffer_number())),
                Some(peer) => {
                    ("buffer_id", json!(3 * peer_index(rank, peer) + range.buffer_number()))
                }
            };
            json!({field: value, "index": range.chunk, "size": range.length})
        };
        json[field] = ranges.iter().map(entry).collect();
    }
    if let Some([share, shares]) = op.share {
        json["tbg_info"] = json!({"tb_id": share, "tbg_size": shares});
    }
    json
}
