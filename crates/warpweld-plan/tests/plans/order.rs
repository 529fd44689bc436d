//! Tests of races and deadlocks within one call.

use serde_json::Value;
use warpweld_plan::ErrorKind::{Deadlock, Race};
use warpweld_plan::load;

use crate::notation::{FORMATS, current, pair};
use crate::support::interpreter::find_fault;
use crate::{passes, refused, with};

fn swap(ops: &str) -> Value {
    pair(current, "sendrecv", [1, 1, 4], ops)
}

/// Asserts that the checker reports a race, and that some schedule shows the race even with
/// barriers between calls.
#[track_caller]
fn races(ops: &str) {
    refused(&swap(ops), Race, "a race");
    let blocks: Vec<_> = ops.split('|').collect();
    let meet = format!("barrier 9 {}", blocks.len() + 1);
    let fenced = blocks.iter().map(|ops| format!("{meet}; {ops}; {meet} |")).collect::<String>();
    let mut plan = swap(&format!("{fenced} signal P; wait P; {meet}; {meet}; signal P; wait P"));
    for rank in 0..2 {
        plan = with(&plan, &format!("/gpus/{rank}/channels/0/connected_to"), vec![1 - rank; 2]);
        let ids = format!("/gpus/{rank}/threadblocks/{}/channels/0/channel_ids", blocks.len());
        plan = with(&plan, &ids, vec![1]);
    }
    assert!(find_fault(&load(plan.to_string().as_bytes()).unwrap(), 500).is_some());
}

#[test]
fn a_race_names_both_sides() {
    for format in FORMATS {
        refused(
            &pair(format, "custom", [1; 3], "nop; copy i0 > s0 | copy s0 > o0"),
            Race,
            "rank 0, block 1, op 0 (copy) reads chunk 0 of rank 0's scratch, which rank 0, block 0, op 1 (copy) writes",
        );
    }
}

#[test]
fn signals_barriers_and_semaphores_order_blocks() {
    passes(&swap("put i0 > P:s0; signal P | wait P; copy s0 > o0"));
    passes(&swap("get P:i0 > s0; barrier 0 2 | barrier 0 2; copy s0 > o0"));
    passes(&swap("get P:i0 > s0; sem_release 0 | sem_acquire 0; copy s0 > o0"));
    races("signal P; put i0 > P:s0 | wait P; copy s0 > o0");
    races("barrier 0 2; get P:i0 > s0 | barrier 0 2; copy s0 > o0");
    races("get P:i0 > o0 | copy i0 > o0");
    let plan = swap("get P:i0 > s0; sem_release 0 | sem_acquire 0; copy s0 > o0");
    refused(&with(&plan, "/gpus/1/semaphores/0/init_value", 1), Race, "rank 1's scratch");
}

#[test]
fn input_and_output_alias_in_place() {
    let plan = pair(current, "allreduce", [1; 3], "rre i0 P:i0 > o0");
    passes(&plan);
    refused(&with(&plan, "/inplace", true), Race, "input");
}

#[test]
fn shares_overlap_by_their_bytes() {
    passes(&swap("get P:i0 > s0 0/2; copy s0 > o0 0/4; copy s0 > o0 1/4 | get P:i0 > o0 1/2"));
    races(
        "get P:i0 > s0 0/2; copy s0 > o0 0/3; copy s0 > o0 1/3 | get P:i0 > s0 1/2; copy s0 > o0 2/3",
    );
}

#[test]
fn only_order_that_every_matching_gives_counts() {
    let halves = "put i0 > P:s0 0/2; signal P | put i0 > P:s0 1/2; signal P";
    passes(&swap(&format!("{halves} | wait P; wait P; copy s0 > o0")));
    races(&format!("{halves} | wait P; copy s0 > o0 0/2; wait P; copy s0 > o0 1/2"));
    let takers = "wait P; copy s0 > o0 0/2 | wait P; copy s0 > o0 1/2";
    passes(&swap(&format!("put i0 > P:s0; signal P; signal P | {takers}")));
    races(&format!("put i0 > P:s0 0/2; signal P; put i0 > P:s0 1/2; signal P | {takers}"));
    passes(&swap(
        "put i0 > P:s0 0/2; signal P; barrier 0 2 | barrier 0 2; put i0 > P:s0 1/2; signal P
         | wait P; copy s0 > o0 0/2; wait P; copy s0 > o0 1/2",
    ));
}

#[test]
fn a_port_transfer_is_done_only_after_a_signal_or_a_flush() {
    passes(&swap("port put i0 > P:s0; port signal P; port wait P; copy s0 > o0"));
    passes(&swap("port put i0 > P:s0; port flush P; signal P; wait P; copy s0 > o0"));
    races("port put i0 > P:s0; signal P; wait P; copy s0 > o0");
    let reuse = "get P:i0 > s1; port wait P; copy s0 > o0";
    passes(&swap(&format!("copy i0 > s1; port pwsf s1 > P:s0; {reuse}")));
    races(&format!("copy i0 > s1; port pws s1 > P:s0; {reuse}"));
}

#[test]
fn blocks_share_a_port_queue_in_the_order_that_they_have() {
    let rest = "port signal P; port wait P; copy s0 > o0";
    passes(&swap(&format!("port put i0 > P:s0; barrier 0 2 | barrier 0 2; {rest}")));
    races(&format!("port put i0 > P:s0 | {rest}"));
}

#[test]
fn a_port_copies_packets_without_waiting_for_them() {
    passes(&swap("cpkt i0 > s1 | port rppkt s1 > P:s0; upkt s0 > o0"));
    races("cpkt i0 > s1 | port ppkt s1 > P:s0; upkt s0 > o0");
    races("port ppkt s1 > P:s0; upkt s0 > o0 | cpkt i0 > s1");
}

#[test]
fn packets_prove_their_own_loads_and_earlier_steps() {
    passes(&swap("put i0 > P:s1; ppkt i0 > P:s0 | upkt s0 > s2; copy s1 > o0"));
    races("ppkt i0 > P:s0; put i0 > P:s1 | upkt s0 > s2; copy s1 > o0");
    let overwrite = |second| {
        format!(
            "get P:i0 > s0; get P:i0 > s1; cpkt s0+2 > s0+2 | upkt s0 > s2; copy i0 > {second}; upkt s1 > o0"
        )
    };
    passes(&swap(&overwrite("s0")));
    races(&overwrite("s1"));
}

#[test]
fn an_empty_share_of_packets_proves_nothing() {
    let plan =
        |share| format!("put i0 > P:s1; ppkt i0 > P:s0 | upkt s0 > s2 {share}; copy s1 > o0");
    passes(&swap(&plan("1/2")));
    races(&plan("0/2"));
}

#[test]
fn packets_that_two_blocks_store_prove_nothing_about_either() {
    passes(&swap("ppkt i0 > P:s0 | ppkt i0 > P:s0 | upkt s0 > o0"));
    races("put i0 > P:s1; ppkt i0 > P:s0 | ppkt i0 > P:s0 | upkt s0 > s2; copy s1 > o0");
}

#[test]
fn plain_data_is_stored_before_packets_only_where_that_matters() {
    let plan = |last| {
        swap(&format!("cpkt i0 > s0; recpkt i0 s0 > {last} s1 | upkt s1 > s2; get P:i0 > o0"))
    };
    assert!(!passes(&plan("s3")).split);
    assert!(passes(&plan("o0")).split);
}

#[test]
fn pipelines_are_ordered_round_by_round() {
    passes(&swap("pipeline 1 { put i0 > P:s0, signal P } | pipeline 1 { wait P, copy s0 > o0 }"));
    races("pipeline 1 { put i0 > P:s0, signal P } | pipeline 1 { copy s0 > o0, wait P }");
    races(
        "pipeline 1 { put i0 > P:s0, signal P } | pipeline 1 { wait P }; nop | pipeline 1 { copy s0 > o0 }",
    );
}

#[test]
fn a_deadlock_names_its_cycle() {
    for format in FORMATS {
        refused(
            &pair(format, "custom", [1; 3], "barrier 0 2 | wait P; signal P; barrier 0 2"),
            Deadlock,
            "deadlock: rank 0, block 1, op 0 (wait) waits on a memory channel with rank 1; rank 1, block 1, op 0",
        );
    }
    refused(
        &swap("upkt s0 > o0; ppkt i0 > P:s0"),
        Deadlock,
        "waits on chunk 0 of rank 1's packets",
    );
    refused(&swap("barrier 0 2; barrier 1 2 | barrier 1 2; barrier 0 2"), Deadlock, "its barrier");
}

#[test]
fn a_deadlock_that_only_some_matchings_have() {
    let (relay, other) = ("sem_release 0; sem_acquire 0; sem_release 0", "sem_acquire 0");
    for blocks in [[relay, other], [other, relay]] {
        let plan = swap(&format!("get P:i0 > o0 | {}", blocks.join("|")));
        refused(&plan, Deadlock, "waits on semaphore 0");
    }
}

#[test]
fn a_semaphore_that_is_a_lock_is_not_proved_safe() {
    let plan =
        current("custom", [1; 3], &["sem_acquire 0; sem_release 0 | sem_acquire 0; sem_release 0"]);
    refused(&with(&plan, "/gpus/0/semaphores/0/init_value", 1), Deadlock, "possible deadlock");
    passes(&with(&plan, "/gpus/0/semaphores/0/init_value", 2));
}
