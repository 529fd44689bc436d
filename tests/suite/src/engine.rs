//! Tests of what an engine does first: it starts with a cold JIT cache, and brings its own CUDA
//! objects and its own kernels.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use warpweld::{
    Bootstrap, DecodeScale, E4m3, Group, GroupOptions, QuantizedMut, Target, ThreadBootstrap, bf16,
};
use warpweld_simt::global::DevPtr;
use warpweld_test_kernels::{CopyParams, slow_copy};

use crate::harness::{Machine, Test, load, process, refused};

pub const ROLE: &str = "start-cold";
const LONGEST_COLD_START: Duration = Duration::from_secs(3);

pub fn tests() -> Vec<Test> {
    let on_gpu = |machine: Machine| !machine.simulated && !machine.forced_sm80;
    vec![
        Test::alone("engine/cold_start", cold_start),
        Test::alone("engine/cudarc", |_| cudarc()).only(on_gpu),
        Test::on_each_target("engine/own_kernel", own_kernel),
    ]
}

fn cudarc() -> Result<()> {
    cfg_select! {
        feature = "cuda" => warpweld_cudarc::run(),
        _ => Err(crate::harness::Missing::CudaBuild.into()),
    }
}

fn cold_start(machine: Machine) -> Result<()> {
    let empty_cache = tempfile::tempdir()?;
    let mut child = process::child(machine, ROLE)?;
    let printed = process::run(child.env("CUDA_CACHE_PATH", empty_cache.path()))?.success()?;
    let time = Duration::from_secs_f64(printed.trim().parse()?);
    println!("         a group and its first fused call took {time:.2?}");
    ensure!(time < LONGEST_COLD_START, "that is over {LONGEST_COLD_START:?}");
    Ok(())
}

/// Runs in a child process, and prints the seconds from before two ranks make their group until
/// they have a result.
pub fn start_cold(machine: Machine) -> Result<()> {
    let (devices, shape @ [tokens, hidden]) = (machine.devices(0..2)?, [2, 1024]);
    let start = Instant::now();
    let times = ThreadBootstrap::run(devices.len(), |bootstrap| {
        let device = &devices[bootstrap.rank()];
        let ones = |len| device.upload(&vec![bf16::ONE; len]);
        let (x, mut residual, gamma) =
            (ones(tokens * hidden)?, ones(tokens * hidden)?, ones(hidden)?);
        let (mut codes, mut scales) = (device.zeros::<E4m3>(x.len())?, device.zeros(tokens)?);
        let stream = device.stream()?;
        let mut group = Group::new(device, &bootstrap, &GroupOptions::new::<bf16>(tokens, hidden))?;
        group
            .all_reduce(x.view(shape)?)
            .add_residual(residual.view_mut(shape)?)
            .rms_norm(gamma.view([hidden])?, 1e-6)
            .quantize(QuantizedMut::fp8_per_token(
                codes.view_mut(shape)?,
                scales.view_mut([tokens])?,
            ))
            .launch(&stream)?;
        group.synchronize(&stream)?;
        let time = start.elapsed();
        ensure!(scales.read(&stream)? == [DecodeScale(1.0 / 448.0); 2], "the scales are wrong");
        Ok(time)
    })?;
    let slowest =
        times.into_iter().try_fold(Duration::ZERO, |most, time| time.map(|it| most.max(it)))?;
    println!("{}", slowest.as_secs_f64());
    Ok(())
}

fn own_kernel(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    for ptx in ["no PTX", ".entry slow_copy(\0"] {
        refused(device.load_kernel(&slow_copy, ptx), &["`ptx`", "`slow_copy`"])?;
    }
    let (kernel, stream) = (load(&device, &slow_copy)?, device.stream()?);
    let words = Vec::from_iter(1..1000u32);
    let (from, mut to) = (device.upload(&words)?, device.zeros::<u32>(words.len())?);
    let params = CopyParams {
        from: DevPtr::new(from.view([words.len()])?.address()),
        to: DevPtr::new(to.view_mut([words.len()])?.address()),
        words: words.len() as u32,
        delay_ns: 0,
    };
    let call = || kernel.call(params);
    let has_clusters = device.info().target != Target::Sm80;
    let wrong = [
        (call().threads(0), "`threads`"),
        (call().threads(129), "1 to 128"),
        (call().blocks(usize::MAX), "`blocks`"),
        (call().blocks(16).cluster(16), "`cluster`"),
        (call().blocks(3).cluster(2), if has_clusters { "no multiple" } else { "sm_80" }),
        (call().shared_bytes(1 << 20), "`shared_bytes`"),
    ];
    // SAFETY: the kernel copies between two live buffers, on any grid.
    unsafe {
        wrong.into_iter().try_for_each(|(call, words)| refused(call.launch(&stream), &[words]))?;
        call().blocks(0).launch(&stream)?;
        ensure!(to.read(&stream)?.iter().all(|&word| word == 0), "a kernel ran");
        call().blocks(3).shared_bytes(64 << 10).launch(&stream)?;
    }
    ensure!(to.read(&stream)? == words, "the copy is wrong");
    Ok(())
}
