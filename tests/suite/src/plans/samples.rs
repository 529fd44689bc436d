//! Runs plans that MSCCL++'s own compilers wrote, and mutants of those plans.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use warpweld::plan::{Collective, ExecutorOptions, Flaw, Packet, Plan};
use warpweld::{Error, Group, internals};
use warpweld_plan::program::Action;

use super::channels::{blocks_of, exact};
use super::mutate::{Mutation, mutate};
use super::script::{Call, Script, group, group_on};
use crate::harness::runner::on_threads;
use crate::harness::{Machine, Rank, Test, refused, shared};

const SOUND: usize = 99;
const RACY: &str = "current/upstream_reduce_tbg";
/// These words occur in the names of the plans that were written for two equal hosts.
const TWO_HOSTS: [&str; 3] = ["twonode", "multinode", "default"];

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("plans/samples/all", all),
        Test::alone("plans/samples/pipelines", pipelines),
        Test::alone("plans/samples/two_hosts", two_hosts),
        Test::alone("plans/samples/multicast", multicast)
            .on_every_route()
            .only(|machine| machine.multicast),
        Test::alone("plans/samples/out_of_step", out_of_step),
        Test::alone("plans/samples/mutants", mutants),
    ]
}

type Named = (String, Plan);

pub fn path(name: &str) -> Result<PathBuf> {
    Ok(shared(&format!("plans/{name}.json"))?)
}

fn names() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for format in ["classic", "current"] {
        for file in shared(&format!("plans/{format}"))?.read_dir()? {
            let file = file?.file_name().to_string_lossy().into_owned();
            names.extend(file.strip_suffix(".json").map(|stem| format!("{format}/{stem}")));
        }
    }
    names.sort();
    Ok(names)
}

/// Loads the sound plans whose names contain any of these parts.
fn load(parts: &[&str]) -> Result<Vec<Named>> {
    let wanted = names()?
        .into_iter()
        .filter(|name| name != RACY && parts.iter().any(|part| name.contains(part)));
    let plans = wanted.map(|name| Ok((name.clone(), Plan::from_file(path(&name)?).context(name)?)));
    let plans: Vec<_> = plans.collect::<Result<_>>()?;
    ensure!(!plans.is_empty(), "no plan is named {parts:?}");
    Ok(plans)
}

/// Runs each plan, in one group for each number of ranks.
fn for_each(
    machine: Machine,
    plans: &[Named],
    join: fn(&Rank) -> Result<Group>,
    run: fn(&mut Script, &[Call]) -> Result<()>,
) -> Result<()> {
    for world in 1..=8 {
        let plans: Vec<_> = plans.iter().filter(|(_, plan)| plan.ranks() == world).collect();
        if plans.is_empty() {
            continue;
        }
        machine.probe(world)?;
        on_threads(machine, world, |rank| {
            let mut group = join(rank)?;
            for (name, plan) in &plans {
                let (calls, most) = three_calls(machine, plan);
                run(&mut Script::of(rank, &mut group, plan, most)?, &calls)
                    .context(name.clone())?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

/// Returns two calls that need no padding and one that does, with the size of the longest input.
fn three_calls(machine: Machine, plan: &Plan) -> ([Call; 3], usize) {
    let parts = |has_parts: bool| if has_parts { plan.ranks() } else { 1 };
    let least =
        *plan.message_sizes().start() as usize / parts(plan.collective() == Collective::AllGather);
    let short = Call::fitting(plan, least.max(1));
    let long = Call::fitting(plan, (3 * 4 * short.len).max(machine.scale(0, 200 << 10)));
    let cut = parts(matches!(plan.collective(), Collective::ReduceScatter | Collective::AllToAll));
    ([long, short, Call { len: long.len - cut, packet: Packet::Ll8, ..long }], 4 * long.len)
}

fn all(machine: Machine) -> Result<()> {
    let (racy, plans) = (Plan::from_file(path(RACY)?), load(&[""])?);
    ensure!(matches!(racy, Err(Error::Plan { kind: Flaw::Race, .. })), "{RACY} gives {racy:?}");
    ensure!(plans.len() == SOUND, "there are {} sound plans", plans.len());
    for_each(machine, &plans, group, |script, calls| script.run(calls))
}

/// Shortens the pipelines' units, so that these messages take several rounds.
fn pipelines(machine: Machine) -> Result<()> {
    let mut plans = load(&["pipeline"])?;
    for (_, plan) in &mut plans {
        let mut program = internals::program_of(plan).clone();
        for step in blocks_of(&mut program).flatten() {
            if let Action::Pipeline(pipeline) = &mut step.action {
                pipeline.unit = machine.scale(32, 4096);
            }
        }
        *plan = internals::plan_of(program)?;
    }
    for_each(machine, &plans, group, |script, calls| script.run(calls))
}

/// The last rank, which some plans leave idle, has a longer message. No plan may wait for its timeout.
fn out_of_step(machine: Machine) -> Result<()> {
    for (name, plan) in load(&[""])?.into_iter().filter(|(_, plan)| plan.ranks() <= 4) {
        let ([long, short, _], most) = three_calls(machine, &plan);
        let outcome = on_threads(machine, plan.ranks(), |rank| {
            let len = if rank.index + 1 == rank.world { long.len } else { short.len };
            let output_len = plan.output_len(len)?;
            let (x, mut y) = (rank.device.zeros::<f32>(len)?, rank.device.zeros(output_len)?);
            let mut group = Group::new(&rank.device, rank.bootstrap, &Rank::options(64))?;
            let options = ExecutorOptions::new(most * rank.world);
            let mut executor =
                group.executor(rank.bootstrap, std::slice::from_ref(&plan), &options)?;
            let call = group.execute(&mut executor, x.view([len])?, y.view_mut([output_len])?);
            let outcome = call.launch(&rank.stream).and_then(|()| rank.stream.synchronize());
            rank.host_barrier()?;
            refused(outcome, &["made different calls"])?;
            let found = internals::read_unchecked(&y, &rank.stream)?;
            ensure!(found.iter().all(|value| value.is_nan()), "the output has numbers");
            rank.host_barrier()
        });
        outcome.context(name)?;
    }
    Ok(())
}

fn two_hosts(machine: Machine) -> Result<()> {
    let halves = |rank: &Rank| {
        group_on(rank, &Vec::from_iter((0..rank.world).map(|index| 2 * index / rank.world)))
    };
    for_each(machine, &load(&TWO_HOSTS)?, halves, |script, calls| script.run(calls))
}

fn multicast(machine: Machine) -> Result<()> {
    let mut plans = load(&["nvls", "allreduce_pipeline"])?;
    plans.retain(|(_, plan)| machine.probe(plan.ranks()).is_ok());
    for_each(machine, &plans, group, |script, calls| script.run_with(calls, exact::<f32>))
}

/// Every mutant that the checker accepts must still compute the right result.
fn mutants(machine: Machine) -> Result<()> {
    let mut survivors = Vec::new();
    // With two ranks, a send has only one peer whose input could be the right result.
    for name in names()?.iter().filter(|name| name.contains("_n2") || name.contains("upstream")) {
        let file = std::fs::read(path(name)?)?;
        let original = Plan::from_json(&file).ok();
        for (&mutation, seed) in Mutation::ALL
            .iter()
            .flat_map(|kind| (0..machine.scale(2, 6)).map(move |seed| (kind, seed)))
        {
            let mutant = mutate(&file, mutation, machine.seed + seed)
                .and_then(|file| Plan::from_json(&file).ok());
            let is_new = |plan: &Plan| {
                original
                    .as_ref()
                    .is_some_and(|old| old != plan && old.collective() == plan.collective())
            };
            survivors.extend(
                mutant.filter(is_new).map(|plan| (format!("{name}, {mutation:?} {seed}"), plan)),
            );
        }
    }
    ensure!(survivors.len() >= 10, "only {} mutants were accepted", survivors.len());
    for_each(machine, &survivors, group, |script, calls| script.run(calls))
}
