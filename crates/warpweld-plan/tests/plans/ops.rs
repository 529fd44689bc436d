//! Tests of the steps to which each op of each format is lowered.

use serde_json::{Value, json};
use warpweld_plan::load;
use warpweld_plan::program::{Action, ChunkRef, Owner, Program};

use crate::notation::{Format, classic, current};
use crate::with;

const FIRST_OP: &str = "/gpus/0/threadblocks/0/ops/0";

fn three_ranks(format: Format, op: &str) -> Value {
    format("custom", [8, 8, 8], &[op, "", ""])
}

/// Prints the steps of the first block in the plans' notation, with `p` for packets.
fn steps(plan: &Value) -> String {
    let program = load(plan.to_string().as_bytes()).unwrap();
    let steps = program.ranks[0].blocks[0].iter().map(|step| show(&program, &step.action));
    steps.collect::<Vec<_>>().join("; ")
}

fn show(program: &Program, action: &Action) -> String {
    let range = |range: &ChunkRef| {
        let owner = match range.owner {
            Owner::Rank(0) => String::new(),
            Owner::Rank(rank) => format!("{rank}:"),
            Owner::Group(_) => "*:".into(),
        };
        format!("{owner}{}{}", &range.buffer_type.to_string()[..1], range.chunk)
    };
    let ranges = |ranges: &[ChunkRef]| ranges.iter().map(range).collect::<Vec<_>>().join(" ");
    let channels = |verb: &str, ids: &[u32]| {
        let ends = ids.iter().map(|&id| program.ranks[0].channels[id as usize]);
        let ends =
            ends.map(|end| format!(" {}{}", if end.is_port { "port" } else { "" }, end.peer));
        format!("{verb}{}", ends.collect::<String>())
    };
    match action {
        Action::Signal(ids) => channels("signal", ids),
        Action::Wait(ids) => channels("wait", ids),
        Action::Flush(ids) => channels("flush", ids),
        Action::Move(data) => format!("{} > {}", ranges(&data.sources), ranges(&data.destinations)),
        Action::Send(copy) => {
            let verb = if copy.awaits_packets { "forward" } else { "send" };
            format!(
                "{} {} > {}",
                channels(verb, &[copy.channel]),
                range(&copy.from),
                range(&copy.to)
            )
        }
        other => format!("{other:?}"),
    }
}

fn means(format: Format, table: &[(&str, &str)]) {
    for (op, meaning) in table {
        assert_eq!(steps(&three_ranks(format, op)), *meaning, "{op}");
    }
}

const IN_BOTH: &[(&str, &str)] = &[
    ("nop", "Nop"),
    ("barrier 40 1", "Barrier(0)"),
    ("copy i1 > o2", "i1 > o2"),
    ("put i1 s2 > 1:o3 2:o4", "i1 > 1:o3; s2 > 2:o4"),
    ("put i1 i1 > 1:o3 2:o4", "i1 > 1:o3 2:o4"),
    ("port put i1 > 2:s3", "send port2 i1 > 2:s3"),
    ("port pws i1 > 2:s3", "send port2 i1 > 2:s3; signal port2"),
    ("port pwsf i1 > 1:s3", "send port1 i1 > 1:s3; signal port1; flush port1"),
    ("ppkt i1 > 2:s3", "i1 > 2:p3"),
    ("port ppkt s1 > 2:s3", "send port2 p1 > 2:p3"),
    ("rppkt s1 > 2:s3", "p1 > 2:p3"),
    ("port rppkt s1 > 2:s3", "forward port2 p1 > 2:p3"),
    ("get 1:i1 2:i2 > o3 o4", "1:i1 > o3; 2:i2 > o4"),
    ("signal 2 1", "signal 2 1"),
    ("wait 2", "wait 2"),
    ("port signal 1", "signal port1"),
    ("port flush 1 2", "flush port1 port2"),
    ("re i1 s2 s3 > o4", "i1 s2 s3 > o4"),
    ("glres *:i1 > *:o2", "*:i1 > *:o2"),
];

#[test]
fn classic_ops() {
    means(classic, IN_BOTH);
    let table = [
        ("cpkt s1 > o2", "p1 > o2"),
        ("tpkt i1 > s2", "i1 > p2"),
        ("reduce i1 s2 > o3", "i1 s2 > o3"),
        ("rpkt i1 s2 s3 > o4", "p2 p3 i1 > o4"),
        ("rs i1 s2 s3 > o4 1:o5", "i1 s2 s3 > o4 1:o5"),
        ("rspkt i1 s2 > o3 1:s4 2:s5", "p2 i1 > o3 1:p4 2:p5"),
        ("rrc i1 1:i2 2:i3 > o4", "i1 1:i2 2:i3 > o4"),
        ("rrcs i1 1:i2 > o3 2:o4", "i1 1:i2 > o3 2:o4"),
    ];
    means(classic, &table);
}

#[test]
fn current_ops() {
    means(current, IN_BOTH);
    let table = [
        ("cpkt i1 > s2", "i1 > p2"),
        ("upkt s1 > o2", "p1 > o2"),
        ("rppkt s1 > 1:s2 2:s3", "p1 > 1:p2 2:p3"),
        ("repkt i1 s2 s3 > o4", "p2 p3 i1 > o4"),
        ("recpkt i1 s2 > o3 s4", "p2 i1 > o3 p4"),
        ("res i1 s2 > o3 1:o4", "i1 s2 > o3 1:o4"),
        ("respkt i1 s2 > o3 1:s4", "p2 i1 > o3 1:p4"),
        ("recspkt i1 s2 > o3 s4 2:s5", "p2 i1 > o3 p4 2:p5"),
        ("rre i1 1:i2 2:s3 > o4", "i1 1:i2 2:s3 > o4"),
        ("rres i1 1:i2 > o3 2:o4", "i1 1:i2 > o3 2:o4"),
        ("rlxsignal 1; rlxwait 2", "signal 1; wait 2"),
        ("sem_release 1 3; sem_acquire 2", "Release([1, 3]); Acquire([2])"),
        ("gstore i1 > *:o2", "i1 > *:o2"),
        ("gstorepkt s1 > *:s2", "p1 > *:p2"),
    ];
    means(current, &table);
}

#[test]
fn a_group_load_that_was_not_fused() {
    let op = json!({
        "name": "glre", "buffer_type": "s", "buffer_offset": 3, "size": 2, "channel_ids": [2],
        "dst_chunk": {"rank": 0, "type": "o", "index": 1, "size": 2},
    });
    assert_eq!(steps(&with(&three_ranks(current, "nop"), FIRST_OP, op)), "*:s3 > o1");
}

#[test]
fn shares_reductions_and_pipelines() {
    let plan = three_ranks(current, "pipeline 2 { nop, re i0+2 s0+2 > o0+2 1/3 }");
    let plan = with(&plan, &format!("{FIRST_OP}/ops/1/reduce_op"), "max");
    let plan = with(&plan, &format!("{FIRST_OP}/iter_context/unit_size"), 20);
    let steps = steps(&with(&plan, "/buffer_alignment", 4));
    for part in ["unit: 32, chunks: 2", "chunks: 2, share: 1, shares: 3", "Max", "op: Some(1)"] {
        assert!(steps.contains(part), "{steps} lacks {part}");
    }
}
