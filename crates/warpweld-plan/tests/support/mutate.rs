//! Plants seeded mistakes in plan files of either format. A mutant must be refused, or still be
//! right.
//!
//! The fuzz target and the device suite include this file too.

use fastrand::Rng;
use serde_json::Value;

/// A kind of mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mutation {
    /// One wait or acquire is gone.
    DropWait,
    /// One signal or release is gone.
    DropSignal,
    /// The same op is removed from every block that has as many ops, so that counts may still
    /// match.
    DropEverywhere,
    /// The same signal and the same wait are gone from every block.
    DropHandshake,
    /// Two neighbouring ops have changed places.
    SwapOps,
    /// One chunk range starts a chunk earlier or later.
    ShiftOffset,
    /// One peer is another rank.
    SwapPeer,
    /// One chunk range or channel names another buffer.
    SwapBuffer,
    /// One value has another JSON type, or is far out of range.
    WrongType,
    /// The file ends early.
    CutFile,
}

impl Mutation {
    /// Every kind.
    pub const ALL: [Self; 10] = [
        Self::DropWait,
        Self::DropSignal,
        Self::DropEverywhere,
        Self::DropHandshake,
        Self::SwapOps,
        Self::ShiftOffset,
        Self::SwapPeer,
        Self::SwapBuffer,
        Self::WrongType,
        Self::CutFile,
    ];
}

const WAITS: &[&str] = &["wait", "rlxwait", "sem_acquire"];
const SIGNALS: &[&str] = &["signal", "rlxsignal", "sem_release"];

/// Returns the file with one mistake of this kind, or `None` if the file has no place for one.
pub fn mutate(file: &[u8], mutation: Mutation, seed: u64) -> Option<Vec<u8>> {
    let mut plan: Value = serde_json::from_slice(file).ok()?;
    let original = plan.clone();
    let ranks = plan["gpus"].as_array()?.len().max(2) as u64;
    let rng = &mut Rng::with_seed(seed);
    let is_ops = |key: &str, value: &Value| key == "ops" && value.is_array();
    match mutation {
        Mutation::DropWait | Mutation::DropSignal => {
            let names = if mutation == Mutation::DropWait { WAITS } else { SIGNALS };
            let has_one = |key: &str, ops: &Value| key == "ops" && !named(ops, names).is_empty();
            let ops = pick(&mut plan, rng, &has_one)?;
            let index = rng.choice(named(ops, names))?;
            ops.as_array_mut()?.remove(index);
        }
        Mutation::DropEverywhere => {
            let length = pick(&mut plan, rng, &is_ops)?.as_array()?.len();
            let index = rng.choice(0..length)?;
            visit("", &mut plan, &mut |key, value| match value {
                Value::Array(ops) if key == "ops" && ops.len() == length => drop(ops.remove(index)),
                _ => {}
            });
        }
        Mutation::DropHandshake => {
            let turn = rng.usize(..);
            visit("", &mut plan, &mut |key, ops| {
                for names in [SIGNALS, WAITS].into_iter().filter(|_| key == "ops") {
                    let positions = named(ops, names);
                    if let (Some(ops), false) = (ops.as_array_mut(), positions.is_empty()) {
                        ops.remove(positions[turn % positions.len()]);
                    }
                }
            });
        }
        Mutation::SwapOps => {
            let ops = pick(&mut plan, rng, &is_ops)?.as_array_mut()?;
            let real: Vec<_> =
                (0..ops.len()).filter(|&index| ops[index]["name"] != "nop").collect();
            let pair = rng.choice(real.windows(2))?;
            ops.swap(pair[0], pair[1]);
        }
        Mutation::ShiftOffset => {
            let is_offset =
                |key: &str, _: &Value| ["index", "off", "srcoff", "dstoff"].contains(&key);
            let offset = pick(&mut plan, rng, &is_offset)?;
            let old = offset.as_u64()?;
            *offset = if old > 0 && rng.bool() { old - 1 } else { old.saturating_add(1) }.into();
        }
        Mutation::SwapPeer => {
            let is_peer = |key: &str, value: &Value| {
                ["connectedTo", "connected_to", "rank", "ranks"].contains(&key) && value.is_u64()
            };
            let peer = pick(&mut plan, rng, &is_peer)?;
            *peer = ((peer.as_u64()? % ranks + rng.u64(1..ranks)) % ranks).into();
        }
        Mutation::SwapBuffer => {
            const BUFFERS: [&str; 3] = ["i", "o", "s"];
            let buffer =
                pick(&mut plan, rng, &|_, value| BUFFERS.iter().any(|name| value == name))?;
            let others: Vec<_> = BUFFERS.into_iter().filter(|name| buffer != name).collect();
            *buffer = rng.choice(others)?.into();
        }
        Mutation::WrongType => {
            let wrong = [
                "null",
                "true",
                "-1",
                "0.5",
                "4294967296",
                "18446744073709551615",
                "\"0\"",
                "[]",
                "{}",
            ];
            let wrong = serde_json::from_str(rng.choice(wrong)?).ok()?;
            *pick(&mut plan, rng, &|_, _| true)? = wrong;
        }
        Mutation::CutFile => {
            return Some(file[..rng.choice(0..file.trim_ascii_end().len())?].into());
        }
    }
    (plan != original).then(|| plan.to_string().into_bytes())
}

/// Returns the positions of the ops that have one of `names`.
fn named(ops: &Value, names: &[&str]) -> Vec<usize> {
    let ops = ops.as_array().into_iter().flatten().enumerate();
    ops.filter(|(_, op)| names.iter().any(|name| op["name"] == *name)).map(|x| x.0).collect()
}

/// Calls `action` on every value, with the key of the field that holds it or its list.
fn visit(key: &str, value: &mut Value, action: &mut dyn FnMut(&str, &mut Value)) {
    action(key, value);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| visit(key, item, action)),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, item)| visit(key, item, action)),
        _ => {}
    }
}

type Filter<'a> = &'a dyn Fn(&str, &Value) -> bool;

/// Picks uniformly among the values that pass `filter`.
fn pick<'a>(plan: &'a mut Value, rng: &mut Rng, filter: Filter) -> Option<&'a mut Value> {
    let mut count = 0;
    visit("", plan, &mut |key, value| count += usize::from(filter(key, value)));
    nth("", plan, filter, &mut rng.choice(0..count)?)
}

fn nth<'a>(
    key: &str,
    value: &'a mut Value,
    filter: Filter,
    skip: &mut usize,
) -> Option<&'a mut Value> {
    if filter(key, value) {
        let Some(rest) = skip.checked_sub(1) else { return Some(value) };
        *skip = rest;
    }
    match value {
        Value::Array(items) => items.iter_mut().find_map(|item| nth(key, item, filter, skip)),
        Value::Object(fields) => {
            fields.iter_mut().find_map(|(key, item)| nth(key, item, filter, skip))
        }
        _ => None,
    }
}
