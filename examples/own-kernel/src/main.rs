//! The host: compiles the kernel to PTX, and runs it on the GPU, or else on the simulator.
//!
//! `cargo run -p warpweld-own-kernel` needs `rust-src`, and for a GPU `--features cuda`.
//! `cargo test -p warpweld-own-kernel` needs neither.

use anyhow::{Result, ensure};
use warpweld::{Device, Error, Simulator};
use warpweld_builder::{Builder, Target};
use warpweld_own_kernel::{ENTRIES, SoftmaxParams, softmax};
use warpweld_simt::global::DevPtr;

fn main() -> Result<()> {
    // A product would store the PTX, so that its users need no `rust-src`.
    let builder =
        Builder::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."), env!("CARGO_PKG_NAME"));
    let ptx = builder.build(Target::SM_80, ENTRIES)?.remove(softmax.entry.index);
    let device = match Device::cuda(0) {
        Err(Error::NoGpu { .. }) => Simulator::new(0)?.device(),
        gpu => gpu?,
    };
    check(&device, &ptx, [3, 100])?;
    println!("{} lines of PTX; the softmax is right on {}", ptx.lines().count(), device.info());
    Ok(())
}

/// Runs the kernel, and compares its result with the formula in f64.
fn check(device: &Device, ptx: &str, shape @ [rows, columns]: [usize; 2]) -> Result<()> {
    let logits = Vec::from_iter((0..rows * columns).map(|index| 9.0 * (index as f32).sin()));
    let (stream, mut data) = (device.stream()?, device.upload(&logits)?);
    let params = SoftmaxParams {
        rows: DevPtr::new(data.view_mut(shape)?.address()),
        columns: columns.try_into()?,
        temperature: 2.0,
    };
    let kernel = device.load_kernel(&softmax, ptx)?;
    // SAFETY: each block has the kernel's 32 threads, and `data` has a row for each block.
    // No other stream uses `data`.
    unsafe { kernel.call(params).blocks(rows).launch(&stream) }?;

    for (logits, found) in logits.chunks(columns).zip(data.read(&stream)?.chunks(columns)) {
        let weight = |logit: &f32| f64::from(logit / params.temperature).exp();
        let total: f64 = logits.iter().map(weight).sum();
        for (logit, &found) in logits.iter().zip(found) {
            let expected = weight(logit) / total;
            ensure!((f64::from(found) / expected - 1.0).abs() < 1e-5, "{found} is not {expected}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The simulator also checks every access for bounds, alignment and races.
    #[test]
    fn rows_of_any_length_on_any_schedule() -> Result<()> {
        for (seed, columns) in (0..).zip([1, 31, 32, 33, 1000]) {
            check(&Simulator::new(seed)?.device(), "", [5, columns])?;
        }
        Ok(())
    }
}
