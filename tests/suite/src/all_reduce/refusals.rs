//! Calls that cannot work. A refused call names its cause, touches nothing, and leaves the group usable.

use anyhow::{Result, ensure};
use warpweld::internals::read_unchecked;
use warpweld::{
    Algorithm, DecodeScale, E4m3, Error, Group, QuantizedMut, Simulator, ThreadBootstrap, View,
    ViewMut, bf16,
};

use super::works;
use crate::harness::{Rank, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![
        Test::threads("refusals", &[2], refusals),
        Test::threads("forgotten_deferred", &[2], forgotten_deferred),
        Test::ranks("out_of_step", &[3], out_of_step),
        Test::threads("codes_out_of_place", &[2], codes_out_of_place),
    ]
}

fn refusals(rank: &Rank) -> Result<()> {
    const SHAPE: [usize; 2] = [4, 64];
    let (device, stream) = (&rank.device, &rank.stream);
    let mut group = rank.group_with(&Rank::options(2048).one_shot_limit(1024))?;
    let (x, mut y) = (device.zeros::<bf16>(4096)?, device.upload(&[bf16::ONE; 4096])?);
    let mut codes = device.upload(&[E4m3(0x7F); 256])?;
    let mut scales = device.upload(&[DecodeScale(7.0); 3])?;
    let foreign = Simulator::new(0)?.device();
    let (foreign_x, foreign_stream) = (foreign.zeros::<bf16>(256)?, foreign.stream()?);

    let (from, to) = (x.view([4096])?.address(), y.view_mut([4096])?.address());
    // SAFETY: no kernel touches these views, because every call that is given one is refused.
    let (strided, strided_mut, vector) = unsafe {
        (
            |address, shape, strides| View::<bf16, 2>::from_raw_strided(address, shape, strides),
            |shape, strides| ViewMut::<bf16, 2>::from_raw_strided(to, shape, strides),
            |len| View::<bf16, 1>::from_raw(from, [len]),
        )
    };
    let input = |shape: [usize; 2]| strided(from, shape, [shape[1], 1]);
    let output = |shape: [usize; 2]| strided_mut(shape, [shape[1], 1]);

    let mut sum = |x, y| group.all_reduce(x).output(y).launch(stream);
    refused(sum(input(SHAPE), output([4, 63])), &["`output`", "[4, 63]", "[4, 64]"])?;
    refused(sum(strided(from, SHAPE, [1, 4]), output(SHAPE)), &["`input`", "strides [1, 4]"])?;
    refused(sum(input(SHAPE), strided_mut(SHAPE, [32, 1])), &["`output`", "32", "overlap"])?;
    refused(sum(strided(from, SHAPE, [usize::MAX, 1]), output(SHAPE)), &["address space"])?;
    refused(sum(strided(from + 1, SHAPE, [64, 1]), output(SHAPE)), &["`input`", "element size"])?;
    refused(sum(strided(0, SHAPE, [64, 1]), output(SHAPE)), &["`input`", "null"])?;
    refused(sum(foreign_x.view(SHAPE)?, output(SHAPE)), &["`input`", "another device"])?;
    refused(sum(input([1 << 40, 8]), output([1 << 40, 8])), &["`input`", "at most 17179869184"])?;

    let mut sharded = group.shard_residual(output(SHAPE));
    let alone = Group::new(&foreign, &ThreadBootstrap::create(1)?[0], &Rank::options(0))?;
    let mut of_another_group = alone.shard_residual(output(SHAPE));
    macro_rules! refuses {
        ($shape:expr, $($step:ident($($argument:expr),*)).+ => $($word:literal),+) => {
            let call = group.all_reduce(input($shape)).output(output($shape));
            refused(call$(.$step($($argument),*))+.launch(stream), &[$($word),+])?;
        };
    }
    let long = vector(2048);
    refuses!([1, 2048], rms_norm(long, 1e-6) => "4096", "new::<bf16>(1, 2048)");
    refuses!([1, 2048], rms_norm(long, 1e-6).algorithm(Algorithm::LamportOneShot) => "one_shot_limit(4096)");
    refuses!(SHAPE, rms_norm(vector(64), 1e-6).algorithm(Algorithm::TwoShotPull) => "plain sum");
    refuses!(SHAPE, add_sharded_residual(&mut sharded).algorithm(Algorithm::OneShot) => "needs TwoShot");
    refuses!([3, 64], add_sharded_residual(&mut sharded) => "`residual`", "[4, 64]", "[3, 64]");
    refuses!(SHAPE, add_sharded_residual(&mut sharded).residual_out(output(SHAPE)) => "sharded");
    refuses!(SHAPE, add_sharded_residual(&mut of_another_group) => "rank 0 of 1");
    refuses!(SHAPE, add_residual_from(input([3, 64])) => "`residual`", "[3, 64]");
    refuses!(SHAPE, add_residual(output(SHAPE)).residual_out(output(SHAPE)) => "in place");
    refuses!(SHAPE, rms_norm(vector(65), 1e-6) => "`gamma`", "[65]", "[64]");
    refuses!(SHAPE, rms_norm(vector(64), f32::NAN) => "`eps`", "NaN");
    refuses!(SHAPE, rms_norm(vector(64), 1e-6).beta(vector(8)) => "`beta`", "[8]");
    refuses!(SHAPE, beta(vector(64)) => "`beta`", "`rms_norm`");
    refuses!([1, 1 << 21], rms_norm(vector(1 << 21), 1e-6) => "2097152", "1048576");
    let to = QuantizedMut::fp8_per_token(codes.view_mut(SHAPE)?, scales.view_mut([3])?);
    refuses!(SHAPE, quantize(to) => "`scales`", "[3]", "[4]");
    let to =
        QuantizedMut::fp8_per_block(codes.view_mut(SHAPE)?, scales.view_mut([3])?.narrow(0, 0..1)?);
    refuses!(SHAPE, quantize(to) => "`to`", "Fp8PerBlock", "`Device::quantize`");
    let mut defer = |shape, algorithm| {
        let call = group.all_reduce(input(shape)).output(output(shape)).algorithm(algorithm);
        call.launch_deferred(stream).map(drop)
    };
    refused(defer(SHAPE, Algorithm::TwoShot), &["`algorithm`", "LamportTwoShot"])?;
    refused(defer([9, 64], Algorithm::Auto), &["1024", "one_shot_limit(1152)"])?;
    refused(
        group.reduce_scatter(input(SHAPE), output(SHAPE)).launch(stream),
        &["`shard`", "[2, 64]"],
    )?;
    refused(
        group.all_gather(input([1, 64]), output(SHAPE)).launch(stream),
        &["`shard`", "[2, 64]"],
    )?;
    refused(group.gather_residual(of_another_group).launch(stream), &["rank 0 of 1"])?;
    ensure!(
        group.auto_algorithm(x.view([4096])?.narrow(0, 0..0)?.reshape([0, usize::MAX])?).is_ok()
    );
    refused(group.all_reduce(input(SHAPE)).launch(stream), &["`output`", "missing"])?;
    let elsewhere = group.all_reduce(input(SHAPE)).output(output(SHAPE)).launch(&foreign_stream);
    refused(elsewhere, &["`stream`", "another device"])?;

    ensure!(y.read(stream)? == [bf16::ONE; 4096], "a refused call wrote its output");
    ensure!(codes.read(stream)? == [E4m3(0x7F); 256], "a refused call wrote its codes");
    ensure!(scales.read(stream)? == [DecodeScale(7.0); 3], "a refused call wrote its scales");
    works(rank, &mut group)
}

/// A `Deferred` that is never finished poisons its group.
fn forgotten_deferred(rank: &Rank) -> Result<()> {
    let (mut group, mut data) = (rank.group(256)?, rank.device.zeros::<f32>(64)?);
    rank.host_barrier()?;
    std::mem::forget(
        group.all_reduce_in_place(data.view_mut([1, 64])?).launch_deferred(&rank.stream)?,
    );
    refused(group.barrier().launch(&rank.stream), &["`Deferred`", "forgotten"])?;
    refused(group.synchronize(&rank.stream), &["`Deferred`", "forgotten"])?;
    rank.host_barrier()
}

/// One rank differs in its length, its offset in a symmetric buffer, or its operation.
fn out_of_step(rank: &Rank) -> Result<()> {
    for odd in [Some(0..32), Some(64..128), None] {
        let mut group = rank.group(1024)?;
        let mut data = group.symmetric_zeros::<f32>(rank.bootstrap, 128)?;
        data.write(&rank.stream, &[1.0; 128])?;
        rank.host_barrier()?;
        let own = if rank.index == 1 { odd } else { Some(0..64) };
        match own.clone() {
            Some(range) => {
                let call = group.all_reduce_in_place(data.view_mut([1, 128])?.narrow(1, range)?);
                call.algorithm(Algorithm::TwoShot).launch(&rank.stream)?;
            }
            None => group.barrier().launch(&rank.stream)?,
        }
        let outcome = group.synchronize(&rank.stream);
        ensure!(matches!(outcome, Err(Error::OutOfStep { .. })), "it gave {outcome:?}");
        rank.host_barrier()?;
        let found = read_unchecked(&data, &rank.stream)?;
        let is_right = |at: usize| match &own {
            Some(range) if range.contains(&at) => found[at].is_nan(),
            _ => found[at] == 1.0,
        };
        ensure!((0..128).all(is_right), "the buffer holds {found:?}");
    }
    Ok(())
}

/// Ranks whose codes lie at different offsets of a symmetric buffer find out before any codes are sent.
fn codes_out_of_place(rank: &Rank) -> Result<()> {
    let (x, scale) =
        (rank.device.upload(&[1.0f32; 128])?, rank.device.upload(&[DecodeScale(1.0)])?);
    let mut group = rank.group(1024)?;
    let mut codes = group.symmetric_zeros::<E4m3>(rank.bootstrap, 256)?;
    let own = codes.view_mut([4, 64])?.narrow(0, 2 * rank.index..2 * rank.index + 2)?;
    let call =
        group.all_reduce(x.view([2, 64])?).quantize(QuantizedMut::fp8(own, scale.view([1])?));
    call.algorithm(Algorithm::TwoShot).launch(&rank.stream)?;
    refused(group.synchronize(&rank.stream), &["different calls"])?;
    rank.host_barrier()?;
    let beside = &read_unchecked(&codes, &rank.stream)?[128 * (1 - rank.index)..][..128];
    ensure!(beside == [E4m3(0); 128], "a peer wrote outside this rank's view");
    Ok(())
}
