//! One rank of the job, which checks and times every size.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow};
use warpweld::{
    Bootstrap, Buffer, Device, Group, GroupOptions, MpiBootstrap, Stream, View, bf16, mpi,
};
use warpweld_reference::{compare, fused, sample};

use super::call::{Call, EPS, HIDDEN};
use super::case::{BESIDE_NCCL, ONLY_RATIOS, sizes, works};
use super::nccl::Nccl;
use crate::timing::{Time, microseconds_per_call};

/// The data repeats after this many rows, which keeps the reference quick.
const PERIOD: usize = 61;

/// Rank 0 prints the slowest rank's microseconds for each size and work.
pub fn run() -> Result<()> {
    let (universe, _) =
        mpi::initialize_with_threading(mpi::Threading::Funneled).context("MPI is running")?;
    // After a failure, `MPI_Finalize` would wait for the other ranks.
    let universe = std::mem::ManuallyDrop::new(universe);
    sweep(&MpiBootstrap::new(&universe.world()))?;
    drop(std::mem::ManuallyDrop::into_inner(universe));
    Ok(())
}

fn sweep(bootstrap: &dyn Bootstrap) -> Result<()> {
    // The ranks share a GPU on purpose, even on a machine that has several.
    let (device, len) = (Device::cuda(0)?, sizes().max().unwrap_or(0) / size_of::<bf16>());
    let options = GroupOptions::new::<bf16>(len / HIDDEN, HIDDEN).timeout(Duration::from_secs(10));
    let mut group = Group::new(&device, bootstrap, &options)?;
    if std::env::var_os(BESIDE_NCCL).is_some() {
        return sweep_beside_nccl(bootstrap, &device, &mut group);
    }
    let period = |seed: usize| sample::activations::<bf16>(seed as u64, PERIOD * HIDDEN);
    let (residual, gamma) = (period(100), period(101)[..HIDDEN].to_vec());
    let sum = fused::sum((0..group.size()).map(period));
    let y = fused::rms_norm(&fused::add_residual(&sum, &residual), &gamma, None, EPS);
    let (stream, gamma) = (device.stream()?, device.upload(&gamma)?);
    let only_ratios = std::env::var_os(ONLY_RATIOS).is_some();
    for bytes in sizes().filter(|&bytes| works(bytes, only_ratios).next().is_some()) {
        let len = bytes / size_of::<bf16>();
        let repeated = |period: &[bf16]| period.repeat(len.div_ceil(period.len()));
        let (input, old) = (repeated(&period(group.rank())), repeated(&residual));
        let mut buffers = [device.zeros(len)?, group.symmetric_zeros(bootstrap, len)?];
        let mut residual = device.zeros(len)?;
        for work in works(bytes, only_ratios) {
            let data = &mut buffers[usize::from(work.symmetric)];
            data.write(&stream, &input[..len])?;
            residual.write(&stream, &old[..len])?;
            let mut call =
                Call { group: &mut group, work, data, residual: &mut residual, gamma: &gamma };
            call.launch(&stream)?;
            let same =
                repeats(&call.data.read(&stream)?, if work.residual.is_some() { &y } else { &sum });
            same.map_err(Error::msg).with_context(|| format!("{bytes} bytes, {work:?}"))?;
            // SAFETY: the operands and the group outlive this call.
            let time = unsafe { slowest(bootstrap, &stream, bytes, || call.launch(&stream)) }?;
            if group.rank() == 0 {
                println!("{time}");
            }
        }
    }
    Ok(())
}

/// Rank 0 prints each size, our time, NCCL's time and NCCL's version. Both sum in place.
fn sweep_beside_nccl(bootstrap: &dyn Bootstrap, device: &Device, group: &mut Group) -> Result<()> {
    let print = |line: String| (bootstrap.rank() == 0).then(|| println!("{line}"));
    let nccl = match Nccl::find().and_then(|nccl| nccl.allows_shared_gpus().map(|()| nccl)) {
        Ok(nccl) => nccl,
        Err(error) => {
            print(format!("left out: {error:#}"));
            return Ok(());
        }
    };
    let stream = device.stream()?;
    let communicator = nccl.join(bootstrap, &stream)?;
    for bytes in sizes() {
        let len = bytes / size_of::<bf16>();
        let (shape, mut data) = ([len.div_ceil(HIDDEN), len.min(HIDDEN)], device.zeros(len)?);
        let mut time = |is_ours: bool| {
            let mut launch = |data: &mut Buffer<bf16>| {
                let view = data.view_mut(shape)?;
                if is_ours {
                    return Ok(group.all_reduce_in_place(view).launch(&stream)?);
                }
                // SAFETY: NCCL sums in place, and the stream is waited for before the buffer is used.
                unsafe { communicator.all_reduce(View::from_raw(view.address(), shape), view) }
            };
            data.write(&stream, &vec![bf16::ONE; len])?;
            launch(&mut data)?;
            let sum = [bf16::from_f32(bootstrap.size() as f32); HIDDEN];
            repeats(&data.read(&stream)?, &sum).map_err(Error::msg)?;
            // SAFETY: the buffer, the group and the communicator outlive this call.
            unsafe { slowest(bootstrap, &stream, bytes, || launch(&mut data)) }
        };
        print(format!("{bytes}\t{}\t{}\t{nccl}", time(true)?, time(false)?));
    }
    Ok(())
}

/// Returns the slowest rank's time for a call on this many bytes.
///
/// # Safety
/// All memory that `launch` uses stays valid until this function returns.
unsafe fn slowest(
    bootstrap: &dyn Bootstrap,
    stream: &Stream,
    bytes: usize,
    mut launch: impl FnMut() -> Result<()>,
) -> Result<Time> {
    let calls = ((64 << 20) / bytes).clamp(4, 200);
    // SAFETY: the caller keeps the memory valid.
    let time = unsafe { microseconds_per_call(std::slice::from_ref(stream), calls, |_| launch()) }?;
    stream.synchronize()?;
    let own = [time.us, time.spread.unwrap_or_default()];
    let all = bootstrap.all_gather(bytemuck::bytes_of(&own)).map_err(|error| anyhow!(error))?;
    let times = all.chunks(size_of_val(&own)).map(bytemuck::pod_read_unaligned);
    let times = times.map(|[us, spread]: [f64; 2]| Time { us, spread: Some(spread) });
    Ok(times.max_by(Time::order).unwrap_or(time))
}

/// Checks that `found` is `period` over and over. Only the first period takes the slow comparison.
fn repeats(found: &[bf16], period: &[bf16]) -> Result<(), String> {
    let first = &found[..found.len().min(period.len())];
    let bytes = bytemuck::cast_slice::<bf16, u8>;
    let others = found.chunks(period.len()).filter(|part| !bytes(first).starts_with(bytes(part)));
    std::iter::once(first)
        .chain(others)
        .try_for_each(|part| compare::same_floats("y", part, &period[..part.len()]))
}
