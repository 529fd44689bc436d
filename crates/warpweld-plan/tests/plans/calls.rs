//! Tests of the synchronisation that the checker adds so that calls can follow one another.

use serde_json::Value;
use warpweld_plan::program::Program;
use warpweld_plan::{check, load};

use crate::notation::{FORMATS, current, pair};
use crate::support::interpreter::find_fault;
use crate::{passes, verdict, with};

/// Asserts that the checker adds exactly `added`, and that the plan as written goes wrong on some
/// schedule if and only if something was added.
#[track_caller]
fn assert_added(plan: &Value, added: &str) {
    assert_eq!(passes(plan).to_string(), added);
    let program = load(plan.to_string().as_bytes()).unwrap();
    assert_eq!(find_fault(&program, 200).is_none(), added == "nothing");
    let checked = verdict(plan).unwrap();
    assert_eq!(checked.program() == &program, added == "nothing");
    assert!(check(checked.program().clone()).unwrap().added().is_empty());
}

#[test]
fn each_handshake_is_added_on_its_own() {
    for format in FORMATS {
        for (ops, added) in [
            ("signal P; wait P; put i0 > P:o0; signal P; wait P", "nothing"),
            ("put i0 > P:o0; signal P; wait P", "opening handshake"),
            ("signal P; wait P; get P:i0 > o0", "closing handshake"),
            ("get P:i0 > o0", "opening handshake, closing handshake"),
            ("signal P; wait P; port pws i0 > P:s0; port wait P; copy s0 > o0", "flush"),
            (
                "signal P; wait P; port pws i0 > P:s0; port wait P; copy s0 > o0; signal P; wait P",
                "nothing",
            ),
            ("port put i0 > P:o0", "opening handshake, closing handshake, flush"),
        ] {
            assert_added(&pair(format, "sendrecv", [1; 3], ops), added);
        }
    }
}

#[test]
fn double_buffered_scratch_saves_a_handshake() {
    let plan = pair(current, "sendrecv", [1; 3], "put i0 > P:s0; signal P; wait P; copy s0 > o0");
    assert_added(&plan, "opening handshake");
    assert_added(&with(&plan, "/use_double_scratch_buffer", true), "nothing");
    assert_added(&pair(current, "sendrecv", [1; 3], "ppkt i0 > P:s0 | upkt s0 > o0"), "nothing");
}

#[test]
fn a_small_call_between_two_large_ones_may_keep_nothing_apart() {
    let swap = |share| format!("ppkt i0 > P:s0 {share}; upkt s0 > o0 {share}");
    assert_added(&pair(current, "custom", [1; 3], &swap("1/2")), "nothing");
    // At the smallest size, a chunk has 16 bytes and its first half is empty.
    assert_added(&pair(current, "custom", [1; 3], &swap("0/2")), "opening handshake");
}

#[test]
fn a_closing_handshake_follows_a_transfer_that_another_block_flushes() {
    let put = "signal P; wait P; port put i0 > P:o0";
    let plan = |rest| pair(current, "sendrecv", [1; 3], &format!("{put}; {rest}"));
    assert_added(&plan("port flush P"), "closing handshake");
    assert_added(&plan("barrier 0 2 | barrier 0 2; port flush P"), "closing handshake, flush");
}

#[test]
fn a_rank_that_only_sends_packets_waits_for_its_receiver() {
    let plan = current("broadcast", [1; 3], &["copy i0 > o0 | ppkt i0 > 1:s0", "upkt s0 > o0"]);
    assert_added(&plan, "opening handshake");
    let checked = verdict(&plan).unwrap();
    let blocks = checked.program().ranks.iter().flat_map(|rank| &rank.blocks);
    let names: Vec<Vec<_>> =
        blocks.map(|steps| steps.iter().map(|step| step.name).collect()).collect();
    assert_eq!(names, [vec!["copy"], vec!["opening wait", "ppkt"], vec!["opening signal", "upkt"]]);
}

#[test]
fn a_handshake_between_hosts_is_on_a_port_channel() {
    let ranks = ["copy i0 > o0; put i0 > 1:o0; port put i0 > 2:o0", "", ""];
    let mut program = load(current("broadcast", [1; 3], &ranks).to_string().as_bytes()).unwrap();
    // The notation links all ranks by memory, and this plan needs none of those links.
    program.groups.clear();
    program.ranks.iter_mut().flat_map(|rank| &mut rank.channels).for_each(|end| end.is_port = true);
    program.ranks[2].blocks.clear();
    let added = |program: &Program| -> Vec<_> {
        program.ranks[0].channels[4..].iter().map(|end| (end.peer, end.is_port)).collect()
    };
    let checked = check(program).unwrap();
    assert_eq!(added(checked.program()), [(1, false), (2, true)]);
    assert_eq!(find_fault(checked.program(), 20), None);
}
