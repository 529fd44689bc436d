//! Tests of the message sizes that the checker proves for plans with pipelines.

use fastrand::Rng;
use serde_json::Value;
use warpweld_plan::ErrorKind::{Deadlock, Race, WrongResult};

use crate::notation::{current, pair};
use crate::support::interpreter::find_fault;
use crate::{passes, refused, verdict, with};

/// The unit that the notation gives every pipeline.
const UNIT: u64 = 4096;

/// Writes a plan in which two ranks swap their inputs. `credits` are the initial values of their
/// first semaphores.
fn swap(ops: &str, credits: &[u32]) -> Value {
    let mut plan = pair(current, "sendrecv", [1, 1, 4], ops);
    for (rank, (id, &credit)) in
        (0..2).flat_map(|r| credits.iter().enumerate().map(move |c| (r, c)))
    {
        plan = with(&plan, &format!("/gpus/{rank}/semaphores/{id}/init_value"), credit);
    }
    plan
}

#[track_caller]
fn is_limited(plan: &Value, bytes: u64, words: &str) {
    let checked = verdict(plan).unwrap();
    assert_eq!(*checked.program().sizes.end(), bytes);
    let limit = checked.limit().unwrap().to_string();
    assert!(limit.contains(words) && limit.contains(&bytes.to_string()), "{limit}");
}

#[test]
fn the_usual_pipelines_are_proved_for_every_size() {
    for (ops, credits) in [
        ("pipeline 1 { put i0 > P:s0, signal P, wait P, copy s0 > o0 }", &[][..]),
        ("pipeline 1 { put i0 > P:s0, signal P }; pipeline 1 { wait P, copy s0 > o0 }", &[]),
        ("signal P; pipeline 1 { wait P, put i0 > P:o0, signal P }; wait P", &[]),
        ("pipeline 1 { port pws i0 > P:s0 } | pipeline 1 { port wait P, copy s0 > o0 }", &[]),
        (
            "get P:i0 > s0 0/2; sem_release 0 | get P:i0 > s0 1/2; sem_release 0
             | sem_acquire 0 0; pipeline 1 { copy s0 > o0 }",
            &[],
        ),
        ("ppkt i0 > P:s0; upkt s0 > s1; pipeline 2 { copy s1 > o0 }", &[]),
        (
            "pipeline 1 { get P:i0 > s0 0/2, barrier 0 2, copy s0 > o0 1/2 }
             | pipeline 1 { get P:i0 > s0 1/2, barrier 0 2, copy s0 > o0 0/2 }",
            &[],
        ),
        (
            "pipeline 1 { sem_acquire 0, get P:i0 > s0, sem_release 1 }
             | pipeline 1 { sem_acquire 1, copy s0 > o0, sem_release 0 }",
            &[1_000_000],
        ),
    ] {
        let plan = swap(ops, credits);
        passes(&plan);
        let checked = verdict(&plan).unwrap();
        assert_eq!((checked.limit(), *checked.program().sizes.end()), (None, u64::MAX), "{ops}");
    }
}

const DRAINS: &str = "get P:i0 > o0; pipeline 1 { sem_acquire 0 }; pipeline 1 { sem_release 0 }";

#[test]
fn a_semaphore_that_runs_out_limits_the_plan() {
    for credit in [32, 300] {
        is_limited(&swap(DRAINS, &[credit]), u64::from(credit) * UNIT, "op 1.0 (sem_acquire)");
    }
    refused(&swap(DRAINS, &[2]), Deadlock, "in messages over 8192 bytes");
    let twice = DRAINS.replace("acquire 0", "acquire 0 0").replace("release 0", "release 0 0");
    is_limited(&swap(&twice, &[41]), 20 * UNIT, "deadlock");
    is_limited(&swap(&DRAINS.replace("pipeline 1", "pipeline 4"), &[40]), 10 * UNIT, "deadlock");
}

#[test]
fn the_initial_values_of_a_chain_of_semaphores_add_up() {
    let chain = "get P:i0 > o0; pipeline 1 { sem_acquire 0 }; sem_release 2
        | pipeline 1 { sem_acquire 1, sem_release 0 } | sem_acquire 2; pipeline 1 { sem_release 1 }";
    is_limited(&swap(chain, &[20, 30]), 50 * UNIT, "deadlock");
}

#[test]
fn a_plan_keeps_its_own_sizes_if_they_are_proved() {
    let plan = swap(DRAINS, &[32]);
    let checked = verdict(&with(&plan, "/max_message_size", 32 * UNIT)).unwrap();
    assert_eq!((checked.limit(), checked.program().sizes.clone()), (None, 0..=32 * UNIT));
    is_limited(&with(&plan, "/min_message_size", 32 * UNIT), 32 * UNIT, "deadlock");
    refused(&with(&plan, "/min_message_size", 32 * UNIT + 1), Deadlock, "sem_acquire");
}

#[test]
fn sizes_that_were_not_reached_are_not_claimed() {
    let checked = verdict(&swap(DRAINS, &[1 << 30])).unwrap();
    assert!((300 * UNIT..UNIT << 30).contains(checked.program().sizes.end()));
    assert!(checked.limit().unwrap().to_string().contains("size by size"));
}

#[test]
fn units_that_differ_a_little_drift_apart() {
    let plan =
        swap("get P:i0 > o0; pipeline 1 { sem_release 0 } | pipeline 1 { sem_acquire 0 }", &[]);
    let plan = with(&plan, "/gpus/0/threadblocks/1/ops/0/iter_context/unit_size", UNIT + 16);
    assert!(verdict(&plan).unwrap_err().to_string().contains("a call adds 2 and takes 1"));
}

#[test]
fn what_only_one_round_hides_is_found() {
    // The first half of each slice is not the first half of the chunk.
    let halves = "get P:i0 > s0 0/2; pipeline 1 { copy s0 > o0 0/2 }
        | get P:i0 > s0 1/2; pipeline 1 { copy s0 > o0 1/2 }";
    refused(&swap(halves, &[]), Race, "a race");
    // A range of two chunks reaches its second chunk in a later round than a range that starts
    // there.
    let late = "get P:i0 > s0; copy s0 > s1; pipeline 2 { copy s0+2 > s2+2, copy s3 > o0 }";
    refused(&swap(late, &[]), WrongResult, "before anything writes it");
    let relay = "get P:i0 > o0; pipeline 1 { sem_release 0, sem_acquire 1 }
        | pipeline 1 { sem_acquire 0 }; cpkt i0 > s0 | upkt s0 > s1; pipeline 1 { sem_release 1 }";
    refused(&swap(relay, &[]), Deadlock, "in messages over 4096 bytes");
}

/// Writes one rank's blocks. Each has ops before, in, between and after two pipelines.
fn random_ops(rng: &mut Rng) -> String {
    let mut parts: [[Vec<String>; 5]; 3] = Default::default();
    let mut written = vec!["i0".to_owned(), "i1".to_owned()];
    let (mut part, mut block) = (rng.usize(..2), 0);
    for _ in 0..rng.usize(4..12) {
        part = (part + usize::from(rng.u32(..5) == 0)).min(4);
        let kind = rng.u32(..8);
        if kind < 3 {
            let from = rng.choice(written.iter().rev().take(2)).unwrap().clone();
            let to = format!("{}{}", rng.choice(["s", "o"]).unwrap(), rng.usize(..2));
            let op = match rng.u32(..8) {
                0 => format!("copy {from} > {to} 0/2"),
                1 => format!("copy {}0+2 > {}0+2", &from[..1], &to[..1]),
                2 => format!("put {from} > P:{to}"),
                _ => format!("copy {from} > {to}"),
            };
            parts[block][part].push(op);
            written.push(to);
        } else if kind == 3 {
            parts.iter_mut().for_each(|ops| ops[part].push("barrier 0 3".into()));
        } else {
            let id = rng.usize(..5);
            let [add, take] = match id {
                4 => ["signal P".into(), "wait P".into()],
                _ => [format!("sem_release {id}"), format!("sem_acquire {id}")],
            };
            // The wait is usually in the same part, and otherwise in another part that is also
            // inside, or also outside, a pipeline.
            let other = if rng.u32(..3) > 0 { part } else { (part + 2) % 4 };
            parts[block][part].push(add);
            block = rng.usize(..3);
            let takes = &mut parts[block][other];
            takes.insert(if rng.u32(..3) > 0 { takes.len() } else { 0 }, take);
        }
    }
    let chunks = rng.usize(1..3);
    let text = |(part, ops): (usize, &Vec<String>)| match part % 2 {
        1 if !ops.is_empty() => format!("pipeline {chunks} {{ {} }};", ops.join(",")),
        _ => ops.join(";") + ";",
    };
    parts.map(|parts| parts.iter().enumerate().map(text).collect::<String>()).join("|")
}

/// The test interpreter runs up to four rounds, while the proof for every size executes only the
/// first.
#[test]
fn random_pipelines_that_pass_are_right_in_later_rounds() {
    let (seeds, mut unlimited) = (4000, 0);
    for seed in 0..seeds {
        let mut rng = Rng::with_seed(seed);
        let ops = random_ops(&mut rng);
        let mut plan = pair(current, "custom", [2; 3], &ops);
        for id in 0..2 {
            plan = with(&plan, &format!("/gpus/0/semaphores/{id}/init_value"), rng.u32(..3));
        }
        let Ok(checked) = verdict(&with(&plan, "/max_message_size", 8 * UNIT)) else { continue };
        if checked.limit().is_none() {
            unlimited += 1;
            assert_eq!(find_fault(checked.program(), 20), None, "seed {seed}: {ops}");
        }
    }
    assert!(unlimited > seeds / 10, "only {unlimited} plans passed");
}
