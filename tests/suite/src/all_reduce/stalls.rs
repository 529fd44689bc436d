//! One rank never calls, dies or is late, and the others must time out.
//!
//! Each rank is a plain child process, because mpirun would end the
//! job, and MPS would pass the fault on.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, getpid, kill_process};
use warpweld::{Algorithm, Error, Group};

use super::call::{Call, Type};
use super::script::Script;
use super::steps::{Residual, Steps};
use super::works;
use crate::harness::files::FileBootstrap;
use crate::harness::image::Packing;
use crate::harness::{Machine, Rank, Test, process};

pub const ROLE: &str = "stall";
const WORLD: usize = 3;
const CULPRIT: usize = WORLD - 1;
const DEADLINE: Duration = Duration::from_millis(200);
/// The Lamport two-shot blames the right rank only if no survivor's process is held up for an eighth of the
/// deadline, so the test of that has a longer one.
const PATIENT_DEADLINE: Duration = Duration::from_secs(2);
/// The longest that an error or a teardown may take, on a machine that may be busy.
const PROMPT: Duration = Duration::from_secs(5);
/// The algorithms to test, each with whether its operands are symmetric.
const ALGORITHMS: [(Algorithm, bool); 5] = [
    (Algorithm::LamportOneShot, false),
    (Algorithm::LamportTwoShot, false),
    (Algorithm::TwoShot, false),
    (Algorithm::TwoShot, true),
    (Algorithm::OneShot, true),
];
const FAULTS: [Fault; 4] = [Fault::NeverCalls, Fault::Exits, Fault::IsKilled, Fault::IsLate];

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    NeverCalls,
    Exits,
    IsKilled,
    IsLate,
}

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("stall/a_rank_never_calls", |machine| run_ranks(machine, Fault::NeverCalls))
            .on_every_route(),
        Test::alone("stall/a_rank_exits", |machine| run_ranks(machine, Fault::Exits))
            .on_every_route(),
        Test::alone("stall/a_rank_is_killed", |machine| run_ranks(machine, Fault::IsKilled)),
        Test::alone("stall/a_rank_is_late", |machine| run_ranks(machine, Fault::IsLate)),
    ]
}

/// Starts a process for each rank, under each algorithm. The last rank has the fault.
fn run_ranks(machine: Machine, fault: Fault) -> Result<()> {
    for (number, algorithm) in ALGORITHMS.iter().enumerate() {
        let folder = tempfile::tempdir()?;
        let start = |rank: usize| {
            let numbers = [fault as usize, number, rank].map(|number| number.to_string());
            process::start(process::child(machine, ROLE)?.arg(folder.path()).args(numbers))
        };
        let children: Vec<_> = (0..WORLD).map(start).collect::<Result<_>>()?;
        let ends: Vec<_> = children.into_iter().map(process::Running::wait).collect();
        // One rank's failure makes the others fail too, so all are shown.
        let mut failures = String::new();
        for (rank, end) in ends.into_iter().enumerate() {
            let end = end?;
            if (rank, fault) == (CULPRIT, Fault::IsKilled) {
                ensure!(end.code.is_none(), "the rank was not killed: {}", end.stderr);
            } else if let Err(error) = end.success() {
                failures += &format!("rank {rank} {error}\n");
            }
        }
        ensure!(failures.is_empty(), "under {algorithm:?}:\n{failures}");
    }
    Ok(())
}

/// Acts as one of the ranks that [`run_ranks`] has started.
pub fn play(machine: Machine, arguments: &[String]) -> Result<()> {
    let [folder, fault, algorithm, index] = arguments else { bail!("four arguments are needed") };
    let (fault, algorithm) =
        (FAULTS[fault.parse::<usize>()?], ALGORITHMS[algorithm.parse::<usize>()?]);
    let (folder, index) = (Path::new(folder), index.parse()?);
    let everybody = FileBootstrap::new(folder, index, WORLD);
    let mut rank = Rank::new(machine, machine.device(index)?, &everybody)?;
    rank.is_a_process = true;
    let has_two_waits = algorithm.0 == Algorithm::LamportTwoShot;
    let is_patient = has_two_waits && fault == Fault::NeverCalls;
    let deadline = if is_patient { PATIENT_DEADLINE } else { DEADLINE };
    let mut group = rank.group_with(&rank.routed(Rank::options(1 << 12)).timeout(deadline))?;
    let script = Script::new(&rank, &mut group, &[repeatable(algorithm)], Packing::Guarded)?;
    if index == CULPRIT {
        return misbehave(&rank, &script, group, fault);
    }
    let awaited = survive(&script, &rank, group, fault, deadline)?;
    // A rank that dies between two stores leaves one survivor a call ahead, waiting for the other.
    let may_name_another = fault == Fault::IsKilled || has_two_waits && !is_patient;
    ensure!(awaited == CULPRIT || may_name_another, "rank {awaited} was blamed");
    if fault == Fault::IsLate {
        rank.host_barrier()?;
    }
    let survivors = FileBootstrap::new(folder, index, WORLD - 1);
    let again = Rank::new(machine, rank.device.clone(), &survivors)?;
    works(&again, &mut again.group(1024)?).context("a new group")?;
    if matches!(fault, Fault::NeverCalls | Fault::IsLate) { rank.host_barrier() } else { Ok(()) }
}

/// A call that changes none of its inputs, so that it can be launched again and again.
fn repeatable((algorithm, symmetric): (Algorithm, bool)) -> Call {
    let residual = if symmetric { Residual::OnlyRead } else { Residual::Apart };
    Call::new(Type::Bf16, [4, 256], algorithm, Steps { residual, ..Steps::FUSED })
        .symmetric(symmetric)
}

fn misbehave(rank: &Rank, script: &Script, mut group: Group, fault: Fault) -> Result<()> {
    match fault {
        Fault::NeverCalls => {}
        Fault::Exits => std::process::exit(0),
        Fault::IsKilled => {
            script.run(&mut group)?;
            (0..100).try_for_each(|_| script.launch(0, &mut group, &rank.stream))?;
            std::thread::sleep(Duration::from_millis(10));
            kill_process(getpid(), Signal::KILL)?;
        }
        Fault::IsLate => {
            // By then the others have given up, and dropped their groups.
            rank.host_barrier()?;
            // What the others sent before they gave up may complete one call, but never wrongly.
            let error = script.run(&mut group).and_then(|()| script.run(&mut group)).err();
            let error = error.context("the late rank did two calls alone")?;
            ensure!(matches!(error.downcast_ref(), Some(Error::Timeout { .. })), error);
        }
    }
    rank.host_barrier()
}

/// Makes calls until one times out, and checks that the group then fails and drops promptly. Returns the
/// rank that the error blames.
fn survive(
    script: &Script,
    rank: &Rank,
    mut group: Group,
    fault: Fault,
    deadline: Duration,
) -> Result<usize> {
    let (mut start, mut error) = (Instant::now(), None);
    for _ in 0..if fault == Fault::IsKilled { 200 } else { 1 } {
        start = Instant::now();
        error = script.run(&mut group).err();
        if error.is_some() {
            break;
        }
    }
    let (waited, error) = (start.elapsed(), error.context("no call failed")?);
    let Some(&Error::Timeout { awaited, .. }) = error.downcast_ref() else { return Err(error) };
    ensure!((deadline..PROMPT).contains(&waited), "the error took {waited:?}");

    let later =
        script.launch(0, &mut group, &rank.stream).err().context("a later launch worked")?;
    ensure!(matches!(later.downcast_ref(), Some(Error::Timeout { .. })), later);
    let start = Instant::now();
    drop(group);
    ensure!(start.elapsed() < PROMPT, "teardown took {:?}", start.elapsed());
    Ok(awaited)
}
