//! Tests with MSCCL++'s sample plans. They are not in the repository, but in the folder `plans` of
//! `WARPWELD_SHARED`.

#[path = "../support/mod.rs"]
mod support;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs};

use libtest_mimic::{Arguments, Trial};
use serde_json::Value;
use support::interpreter::find_fault;
use support::{load_and_check, try_mutants};
use warpweld_plan::{ErrorKind, load};

const RACY: &str = "current/upstream_reduce_tbg";
const LARGEST: &str = "current/alltoall_ring_n8";

type Test = fn(&Path);
const TESTS: [(&str, Test); 6] = [
    ("sound_plans_pass_and_give_their_result", sound_plans_pass_and_give_their_result),
    ("only_plans_that_need_a_fence_get_handshakes", only_plans_that_need_a_fence_get_handshakes),
    ("the_racy_plan_is_refused", the_racy_plan_is_refused),
    ("stores_are_split_where_their_order_matters", stores_are_split_where_their_order_matters),
    ("mutants_are_refused_or_right", mutants_are_refused_or_right),
    ("time_grows_with_the_ops", time_grows_with_the_ops),
];

fn main() -> ExitCode {
    let shared = env::var_os("WARPWELD_SHARED").unwrap_or("../shared".into());
    let shared = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(shared);
    let folder = shared.join("plans");
    // A fresh clone has no shared folder, and must pass without it.
    let is_required = shared.is_dir() && env::var_os("WARPWELD_SKIP_ONLY_GPU").is_some();
    let is_skipped = !folder.is_dir() && !is_required;
    if is_skipped {
        eprintln!("skipping the sample plans: set WARPWELD_SHARED to the folder that has `plans`");
    }
    let trials = TESTS.map(|(name, test)| {
        let folder = folder.clone();
        let run = move || {
            assert!(folder.is_dir(), "there are no sample plans at {}", folder.display());
            test(&folder);
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(is_skipped)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn read(folder: &Path, name: &str) -> Vec<u8> {
    fs::read(folder.join(name).with_extension("json")).unwrap()
}

/// Returns each sound plan's name and file, and whether the folder's table says that it needs a
/// fence.
fn sound_plans(folder: &Path) -> Vec<(String, Vec<u8>, bool)> {
    let table = fs::read_to_string(folder.join("README.md")).unwrap();
    let (mut format, mut plans) = ("", Vec::new());
    for line in table.lines() {
        if let Some(heading) = line.strip_prefix("## ") {
            format = heading.split(' ').next().unwrap();
        } else if let Some(row) = line.strip_prefix("| ").filter(|row| !row.starts_with("File")) {
            let name = format!("{format}{}", row.split(' ').next().unwrap());
            plans.push((name.clone(), read(folder, &name), row.contains("needs fence")));
        }
    }
    plans.retain(|(name, ..)| name != RACY);
    assert_eq!(plans.len(), 99);
    plans
}

fn sound_plans_pass_and_give_their_result(folder: &Path) {
    for (name, file, _) in sound_plans(folder) {
        let checked = load_and_check(&file).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(find_fault(checked.program(), 4), None, "{name}");
        assert_eq!(checked.program().sizes, load(&file).unwrap().sizes, "{name}");
    }
}

fn only_plans_that_need_a_fence_get_handshakes(folder: &Path) {
    for (name, file, needs_fence) in sound_plans(folder) {
        let added = load_and_check(&file).unwrap().added();
        assert_eq!(added.opening || added.closing, needs_fence, "{name} gained: {added}");
        assert!(!needs_fence || find_fault(&load(&file).unwrap(), 200).is_some(), "{name}");
    }
}

fn the_racy_plan_is_refused(folder: &Path) {
    let file = read(folder, RACY);
    assert_eq!(load_and_check(&file).unwrap_err().kind(), ErrorKind::Race);
    assert!(find_fault(&load(&file).unwrap(), 200).is_some());
}

fn stores_are_split_where_their_order_matters(folder: &Path) {
    let is_split = |(_, file, _): &(_, Vec<u8>, _)| load_and_check(file).unwrap().added().split;
    let split: Vec<_> = sound_plans(folder).into_iter().filter(is_split).collect();
    let [(name, file, _)] = &split[..] else { panic!("{} plans are split", split.len()) };
    assert_eq!(name, "current/default_reducescatter_n8");
    assert!(find_fault(&load(file).unwrap(), 500).is_some());
    assert_eq!(find_fault(load_and_check(file).unwrap().program(), 500), None);
}

fn mutants_are_refused_or_right(folder: &Path) {
    let (mut refused, mut run) = (0, 0);
    for (name, file, _) in sound_plans(folder) {
        let seeds = (40_000 / file.len() as u64).clamp(1, 12);
        let counts = try_mutants(&name, &file, seeds);
        (refused, run) = (refused + counts[0], run + counts[1]);
    }
    assert!(refused > 1000 && run > 300, "{refused} mutants were refused, and {run} run");
}

fn time_grows_with_the_ops(folder: &Path) {
    // Two in-place all-to-alls cancel out, so only an odd number of them computes an all-to-all.
    let file = read(folder, LARGEST);
    let mut plan: Value = serde_json::from_slice(&file).unwrap();
    for gpu in plan["gpus"].as_array_mut().unwrap() {
        let blocks = gpu["threadblocks"].as_array_mut().unwrap();
        let count = blocks.len();
        let meet =
            serde_json::json!({"name": "barrier", "barrier_id": 0, "num_threadblocks": count});
        for block in blocks {
            let ops = [&block["ops"].as_array().unwrap()[..], std::slice::from_ref(&meet)].concat();
            block["ops"] = vec![ops; 11].concat().into();
        }
    }
    let longer = plan.to_string().into_bytes();
    let time = |file: &[u8], repeats: u32| {
        let start = Instant::now();
        (0..repeats).for_each(|_| drop(load_and_check(file).unwrap()));
        start.elapsed() / repeats
    };
    // Both timings take about as long, so that other work on the machine slows them alike.
    let mut timings = Vec::new();
    let is_in_step = (0..8).any(|_| {
        let (short, long) = (time(&file, 10), time(&longer, 1));
        timings.push((short, long));
        short < Duration::from_millis(500) && long < 20 * short
    });
    assert!(is_in_step, "the plan, and one of eleven times its ops, took {timings:?}");
}
