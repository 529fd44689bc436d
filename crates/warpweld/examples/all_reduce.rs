//! Four ranks do one fused all-reduce by each of two algorithms, and the result is compared with the CPU
//! reference.

mod common;

use std::error::Error;

use warpweld::{
    Algorithm, Bootstrap, DecodeScale, Device, E4m3, Group, GroupOptions, QuantizedMut,
    ThreadBootstrap, bf16,
};
use warpweld_reference::{compare, fp8, fused, sample};

const RANKS: usize = 4;
const SHAPE: [usize; 2] = [8, 4096];
const EPS: f32 = 1e-6;

/// The inputs, on the host. Every rank has its own addend, and the same residual and weights.
struct Operands {
    inputs: Vec<Vec<bf16>>,
    residual: Vec<bf16>,
    gamma: Vec<bf16>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let [tokens, hidden] = SHAPE;
    let operands = Operands {
        inputs: (0..RANKS as u64).map(|rank| sample::activations(rank, tokens * hidden)).collect(),
        residual: sample::activations(100, tokens * hidden),
        gamma: sample::activations(101, hidden),
    };
    let z = fused::add_residual(&fused::sum(&operands.inputs), &operands.residual);
    let y = fused::rms_norm(&z, &operands.gamma, None, EPS);
    let (codes, scales) = fp8::quantize_per_token(&y, hidden);

    let devices = common::devices(RANKS)?;
    println!("All-reduce + residual + RMSNorm + per-token FP8, {tokens} x {hidden} bf16");
    for algorithm in [Algorithm::LamportOneShot, Algorithm::TwoShot] {
        let run =
            |rank: ThreadBootstrap| one_rank(&devices[rank.rank()], &rank, &operands, algorithm);
        for outputs in ThreadBootstrap::run(RANKS, run)? {
            let (residual, found_codes, found_scales) = outputs?;
            compare::same_floats("residual", &residual, &z)?;
            compare::same_bytes("codes", bytemuck::cast_slice(&found_codes), &codes)?;
            compare::same_floats("scales", bytemuck::cast_slice(&found_scales), &scales)?;
        }
        println!("  {algorithm:?}: all {RANKS} ranks match the reference bit for bit");
    }
    Ok(())
}

/// Runs one rank, and returns its new residual, its FP8 codes and their scales.
fn one_rank(
    device: &Device,
    bootstrap: &dyn Bootstrap,
    operands: &Operands,
    algorithm: Algorithm,
) -> warpweld::Result<(Vec<bf16>, Vec<E4m3>, Vec<DecodeScale>)> {
    let [tokens, hidden] = SHAPE;
    let x = device.upload(&operands.inputs[bootstrap.rank()])?;
    let (mut residual, gamma) =
        (device.upload(&operands.residual)?, device.upload(&operands.gamma)?);
    let (mut codes, mut scales) = (device.zeros(tokens * hidden)?, device.zeros(tokens)?);
    let stream = device.stream()?;

    let mut group = Group::new(device, bootstrap, &GroupOptions::new::<bf16>(tokens, hidden))?;
    group
        .all_reduce(x.view(SHAPE)?)
        .add_residual(residual.view_mut(SHAPE)?)
        .rms_norm(gamma.view([hidden])?, EPS)
        .quantize(QuantizedMut::fp8_per_token(codes.view_mut(SHAPE)?, scales.view_mut([tokens])?))
        .algorithm(algorithm)
        .launch(&stream)?;
    group.synchronize(&stream)?;
    Ok((residual.read(&stream)?, codes.read(&stream)?, scales.read(&stream)?))
}
