//! Tests of Chrome traces, which also show which plan of a set has run.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use warpweld::internals;
use warpweld::plan::{Builder, ExecutorOptions, Plan};
use warpweld_plan::program::{
    Action, BufferType, ChunkRef, Extent, Move, Owner, Program, Reduction,
};

use super::channels::{pipelined_ring, step};
use super::script::{Call, Script, group};
use crate::harness::{Rank, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("plans/trace", &[3], rounds),
        Test::threads("plans/sets", &[2], sets).only(|machine| !machine.forced_sm80),
        Test::threads("plans/empty_move", &[2], empty_move).only(|machine| !machine.forced_sm80),
    ]
}

/// Returns the trace events that stand for ops.
fn events(rank: &Rank, script: &Script) -> Result<Vec<Value>> {
    let trace: Value =
        serde_json::from_str(&script.executor.chrome_trace(rank.bootstrap, &rank.stream)?)?;
    let all = trace["traceEvents"].as_array().context("there are no events")?;
    Ok(all.iter().filter(|event| event["ph"] == "X").cloned().collect())
}

fn rounds(rank: &Rank) -> Result<()> {
    let (mut group, plans) = (group(rank)?, [pipelined_ring(rank.world, 32)?]);
    let plain = Script::of(rank, &mut group, &plans[0], 32)?;
    refused(events(rank, &plain), &["trace(true)"])?;
    drop(plain);
    let mut script =
        Script::new(rank, &mut group, &plans, &ExecutorOptions::new(1024).trace(true))?;
    ensure!(events(rank, &script)?.is_empty(), "there are events before any call");
    // The longer call's later rounds must not show.
    script.run(&[5 * 32, 3 * 32].map(|bytes| Call::fitting(&plans[0], bytes)))?;
    let events = events(rank, &script)?;
    for (process, block) in
        (0..rank.world).flat_map(|process| (0..3).map(move |block| (process, block)))
    {
        let own: Vec<_> = events
            .iter()
            .filter(|event| event["pid"] == process && event["tid"] == block)
            .collect();
        let copies = own.iter().filter(|event| event["name"] == "copy");
        let rounds: Vec<_> = copies.map(|event| &event["args"]["round"]).collect();
        ensure!(rounds == [0, 1, 2], "rank {process}, block {block} has the rounds {rounds:?}");
        let time = |event: &Value, key: &str| event[key].as_f64().unwrap_or(f64::NAN);
        let follows = |pair: &[&Value]| {
            (time(pair[0], "ts") + time(pair[0], "dur") - time(pair[1], "ts")).abs() < 1e-3
        };
        ensure!(own.windows(2).all(follows), "its ops do not follow each other: {own:?}");
    }
    let lasts = events.iter().any(|event| event["dur"].as_f64() > Some(0.0));
    ensure!(lasts || rank.machine.simulated, "no op takes any time");
    Ok(())
}

fn sets(rank: &Rank) -> Result<()> {
    let builders = [
        Builder::all_reduce_packets(2, 1).message_sizes(0..=64),
        Builder::all_reduce(2, 1).message_sizes(65..=128),
        Builder::all_reduce(2, 2).message_sizes(65..=512).in_place(true),
        Builder::all_reduce(2, 3),
    ];
    let plans: Vec<_> = builders.into_iter().map(Plan::new).collect::<Result<_, _>>()?;
    let mut group = group(rank)?;
    for (bytes, in_place, expected) in
        [(64, true, 0), (68, false, 1), (68, true, 2), (132, false, 3), (516, true, 3)]
    {
        let mut script =
            Script::new(rank, &mut group, &plans, &ExecutorOptions::new(1024).trace(true))?;
        script.run(&[Call { len: bytes / 4, in_place, ..Call::default() }])?;
        let events = events(rank, &script)?;
        let is_chosen =
            !events.is_empty() && events.iter().all(|event| event["args"]["plan"] == expected);
        ensure!(is_chosen, "{bytes} bytes did not take plan {expected}: {events:?}");
    }
    Ok(())
}

/// A move of no chunks does not appear in the trace, and the buffers that it names need no staging.
fn empty_move(rank: &Rank) -> Result<()> {
    let mut program = Program::try_from(Builder::all_reduce_packets(2, 1))?;
    let ranges = |buffer_type| vec![ChunkRef { owner: Owner::Rank(1), buffer_type, chunk: 0 }];
    let empty = step(Action::Move(Move {
        sources: ranges(BufferType::Input),
        destinations: ranges(BufferType::Output),
        extent: Extent::whole(0),
        reduction: Reduction::Sum,
    }));
    let name = empty.name;
    program.ranks[0].blocks[0].insert(0, empty);
    let (mut group, plans) = (group(rank)?, [internals::plan_of(program)?]);
    let options = ExecutorOptions::new(1024).staging_limit(0).trace(true);
    let mut script = Script::new(rank, &mut group, &plans, &options)?;
    script.symmetric = false;
    script.run(&[Call::fitting(&plans[0], 1024)])?;
    let events = events(rank, &script)?;
    let is_left_out = !events.is_empty() && events.iter().all(|event| event["name"] != name);
    ensure!(is_left_out, "the timeline is {events:?}");
    Ok(())
}
