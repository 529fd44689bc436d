//! An index that is no row gives NaN for its token, and an error.

use anyhow::{Result, ensure};
use warpweld::Algorithm::{LamportOneShot, LamportTwoShot, OneShot, TwoShot};
use warpweld::internals::read_unchecked;
use warpweld::{Buffer, Experts, GroupOptions, Stream, bf16};

use crate::harness::{Machine, Rank, Test, refused};

const TOKENS: usize = 5;
const TOP_K: usize = 12;
const ROWS: usize = 3;
const BAD_TOKEN: usize = 3;

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("moe/bad_index", alone),
        Test::threads("moe/bad_index_on_a_peer", &[2], on_a_peer)
            .only(|machine| !machine.forced_sm80),
    ]
}

/// Every choice is row 0, but for one of the bad token's.
fn indices(choice: usize, index: i32) -> Vec<i32> {
    let mut indices = vec![0; TOKENS * TOP_K];
    indices[BAD_TOKEN * TOP_K + choice] = index;
    indices
}

fn only_that_token_is_nan(y: &Buffer<bf16>, others: usize, stream: &Stream) -> Result<()> {
    for (token, row) in read_unchecked(y, stream)?.chunks(y.len() / TOKENS).enumerate() {
        let is_right =
            |y: &bf16| if token == BAD_TOKEN { y.is_nan() } else { y.to_f32() == others as f32 };
        ensure!(row.iter().all(is_right), "token {token} is {row:?}");
    }
    Ok(())
}

fn alone(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    for hidden in [64, 61] {
        let outputs = device.upload(&vec![bf16::ONE; ROWS * hidden])?;
        for (choice, index) in [(0, ROWS as i32), (9, -2), (11, i32::MAX), (5, i32::MIN)] {
            let (indices, mut y) =
                (device.upload(&indices(choice, index))?, device.zeros(TOKENS * hidden)?);
            let experts =
                Experts::new(outputs.view([ROWS, hidden])?, indices.view([TOKENS, TOP_K])?);
            device.moe_finalize(experts).output(y.view_mut([TOKENS, hidden])?).launch(&stream)?;
            let outcome = stream.synchronize();
            device.clear_error();
            refused(
                outcome,
                &[&format!("`indices` holds {index} for token {BAD_TOKEN}"), "clear_error"],
            )?;
            only_that_token_is_nan(&y, TOP_K, &stream)?;
            stream.synchronize()?;
        }
    }
    Ok(())
}

/// The NaN reaches every rank, the error names the token even in a later piece, and the group goes on.
fn on_a_peer(rank: &Rank) -> Result<()> {
    const HIDDEN: usize = 64;
    let (device, stream, is_bad) = (&rank.device, &rank.stream, rank.index == 1);
    let outputs = device.upload(&[bf16::ONE; ROWS * HIDDEN])?;
    let indices = device.upload(&indices(2, if is_bad { 7 } else { 0 }))?;
    let mut y = device.zeros(TOKENS * HIDDEN)?;
    let mut group = rank.group_with(&rank.routed(GroupOptions::new::<bf16>(2, HIDDEN)))?;
    for algorithm in [LamportOneShot, LamportTwoShot, OneShot, TwoShot] {
        let experts = Experts::new(outputs.view([ROWS, HIDDEN])?, indices.view([TOKENS, TOP_K])?);
        group
            .all_reduce_moe(experts)
            .output(y.view_mut([TOKENS, HIDDEN])?)
            .algorithm(algorithm)
            .launch(stream)?;
        let outcome = group.synchronize(stream);
        rank.host_barrier()?;
        device.clear_error();
        let shown = only_that_token_is_nan(&y, rank.world * TOP_K, stream);
        rank.host_barrier()?;
        shown?;
        if is_bad {
            refused(outcome, &[&format!("holds 7 for token {BAD_TOKEN}")])?;
        }
    }
    Ok(())
}
