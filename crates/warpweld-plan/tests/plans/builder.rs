//! Tests of plans that are written with the builder, and of the built-in plans.

use std::ops::Range;

use warpweld_plan::ErrorKind::{Invalid, Race, TooLarge, WrongResult};
use warpweld_plan::program::{Action, Owner, Program};
use warpweld_plan::{Block, Builder, Checked, Chunks, Collective, Error, Reduction, check};

use crate::{computes_result, fails};

fn verdict(plan: Builder) -> Result<Checked, Error> {
    plan.try_into().and_then(check)
}

fn built_in(ranks: usize, blocks: usize) -> Vec<Builder> {
    // These hosts have one, two, three and more ranks, which are not consecutive.
    let hosts: Vec<_> = (0..ranks).map(|rank| (rank * 11 % ranks * 2).isqrt()).collect();
    let either_way = [
        Builder::all_reduce(ranks, blocks),
        Builder::all_reduce_packets(ranks, blocks),
        Builder::all_reduce_across_hosts(&hosts, blocks),
        Builder::all_gather(ranks, blocks),
        Builder::reduce_scatter(ranks, blocks),
        Builder::broadcast(ranks, blocks, ranks / 2),
    ];
    let plans = either_way.into_iter().flat_map(|plan| [plan.clone().in_place(true), plan]);
    plans.chain([Builder::all_to_all(ranks, blocks)]).collect()
}

fn actions(program: &Program) -> impl Iterator<Item = &Action> {
    program.ranks.iter().flat_map(|rank| &rank.blocks).flatten().map(|step| &step.action)
}

#[test]
fn built_in_plans_are_right_as_written() {
    for (ranks, blocks) in [(1, 1), (1, 3), (2, 1), (2, 8), (3, 2), (5, 3), (8, 4)] {
        for plan in built_in(ranks, blocks) {
            assert!(computes_result(verdict(plan)).is_empty());
        }
    }
    for plan in built_in(64, 2) {
        assert!(verdict(plan).unwrap().added().is_empty());
    }
}

#[test]
fn the_packet_all_reduce_is_two_moves() {
    let plan = Builder::all_reduce_packets(8, 4).reduction(Reduction::Max).message_sizes(1..=9);
    let checked = verdict(plan).unwrap();
    let is_move =
        |action: &&Action| matches!(action, Action::Move(data) if data.reduction == Reduction::Max);
    assert_eq!(actions(checked.program()).count(), 8 * 4 * 2);
    assert_eq!(actions(checked.program()).filter(is_move).count(), 8 * 4 * 2);
    assert_eq!(checked.program().sizes, 1..=9);
}

#[test]
fn a_broadcast_reads_only_its_root() {
    for root in 0..3 {
        let checked = verdict(Builder::broadcast(3, 1, root)).unwrap();
        let reads_another = |action: &Action| matches!(action, Action::Move(data) if data.sources[0].owner != Owner::Rank(root as u32));
        assert!(!actions(checked.program()).any(reads_another));
    }
}

#[test]
fn only_ports_link_hosts() {
    let hosts = [7, 3, 7, 7, 3, 9];
    let checked = verdict(Builder::all_reduce_across_hosts(&hosts, 2)).unwrap();
    for (host, rank) in hosts.iter().zip(&checked.program().ranks) {
        assert!(rank.channels.iter().all(|end| end.is_port == (hosts[end.peer as usize] != *host)));
        for step in rank.blocks.iter().flatten() {
            let Action::Move(data) = &step.action else { continue };
            let is_near =
                |owner| matches!(owner, Owner::Rank(rank) if hosts[rank as usize] == *host);
            assert!(data.sources.iter().chain(&data.destinations).all(|run| is_near(run.owner)));
        }
    }
}

#[test]
fn impossible_built_in_plans_are_refused() {
    for (ranks, blocks, kind, words) in [
        (65, 1, TooLarge, "ranks are over the limit of 64"),
        (2, usize::MAX, TooLarge, "over the limit of 1024"),
        (2, 0, Invalid, "needs a block"),
    ] {
        built_in(ranks, blocks).into_iter().for_each(|plan| fails(verdict(plan), kind, words));
    }
    built_in(0, 1).into_iter().for_each(|plan| fails(verdict(plan), Invalid, "needs a rank"));
    fails(verdict(Builder::all_reduce(usize::MAX, 1)), TooLarge, "ranks");
    fails(verdict(Builder::broadcast(2, 1, 2)), Invalid, "names rank 2, of 2");
    fails(verdict(Builder::all_to_all(2, 1).in_place(true)), Race, "a race");
}

#[test]
fn a_written_plan_may_leave_its_handshakes_to_the_checker() {
    let mut plan = Builder::across_hosts("relay", Collective::SendReceive, &[0, 1], 2);
    for (rank, peer) in [(0, 1), (1, 0)] {
        for block in 0..2 {
            let staged = [Chunks::scratch(0..2)];
            plan.block(rank, block).share(block, 2).copy(Chunks::input(0..2), staged).barrier();
        }
        plan.block(rank, 1).copy(Chunks::scratch(0..2), [Chunks::output(0..2).on(peer)]);
    }
    assert_eq!(
        computes_result(verdict(plan)).to_string(),
        "opening handshake, closing handshake, flush"
    );
}

#[test]
fn a_mistake_in_a_written_plan_names_its_op() {
    type Mistake = fn(&mut Block);
    const ONE: Range<usize> = 0..1;
    let mistakes: [(Mistake, &str); 9] = [
        (|b| _ = b.barrier().signal([0]), "op 1 (signal) cannot have rank 0 as a peer"),
        (|b| _ = b.wait([3]), "cannot have rank 3 as a peer"),
        (|b| _ = b.flush([1]), "needs a port channel"),
        (|b| _ = b.copy(Chunks::input(ONE), [Chunks::scratch(0..2)]), "different lengths"),
        (
            |b| _ = b.copy(Chunks::input(Range { start: 1, end: 0 }), [Chunks::output(ONE)]),
            "backwards",
        ),
        (|b| _ = b.copy(Chunks::input(ONE).on(2), [Chunks::output(ONE)]), "reaches another host"),
        (|b| _ = b.copy(Chunks::input(ONE), [Chunks::packets(ONE).on(2)]), "cannot pack"),
        (|b| _ = b.reduce([], [Chunks::output(ONE)]), "needs a source"),
        (|b| _ = b.share(1, 0).copy(Chunks::input(ONE), [Chunks::output(ONE)]), "share 1 of 0"),
    ];
    let empty = || Builder::across_hosts("wrong", Collective::AllReduce, &[0, 0, 1], 1);
    for (mistake, words) in mistakes {
        let mut plan = empty();
        mistake(&mut plan.block(0, 0));
        fails(verdict(plan), Invalid, words);
    }
    let mut plan = empty();
    plan.block(3, 0).barrier();
    fails(verdict(plan), Invalid, "there is no rank 3");
    fails(verdict(empty()), WrongResult, "no op writes all of chunk 0");
}
