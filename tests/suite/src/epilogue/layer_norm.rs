//! LayerNorm on the rows that defeat a careless formula, against `f64`.

use anyhow::{Context, Result, anyhow, ensure};
use warpweld::{Device, Element, bf16, f16};
use warpweld_reference::{Storage, compare, fused, sample};

use super::case::EPS;
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("epilogue/layer_norm/constant_rows", constant_rows),
        Test::alone("epilogue/layer_norm/large_means", large_means),
        Test::alone("epilogue/layer_norm/out_of_range", out_of_range),
    ]
}

/// Short rows that share a warp, a ragged row, and rows that take several warps or a cluster.
const WIDTHS: [usize; 4] = [64, 101, 1536, 5000];

/// Normalises rows with weights of 1, and checks the bits against the reference.
fn normalised<T: Element + Storage>(device: &Device, x: &[T], hidden: usize) -> Result<Vec<T>> {
    let (stream, ones) = (device.stream()?, vec![T::one(); hidden]);
    let (mut data, gamma) = (device.upload(x)?, device.upload(&ones)?);
    let norm = device.norm_in_place(data.view_mut([x.len() / hidden, hidden])?);
    norm.layer_norm(gamma.view([hidden])?, EPS).launch(&stream)?;
    let y = data.read(&stream)?;
    compare::same_floats("y", &y, &fused::layer_norm(x, &ones, None, EPS))
        .map_err(|why| anyhow!("with rows of {hidden}, {why}"))?;
    Ok(y)
}

fn constant_rows(machine: Machine) -> Result<()> {
    fn check<T: Element + Storage>(device: &Device, values: &[f32]) -> Result<()> {
        for hidden in WIDTHS {
            let x: Vec<T> = values.iter().flat_map(|&x| vec![T::round_from(x); hidden]).collect();
            let wrong = normalised(device, &x, hidden)?.iter().position(|y| !y.is_zero());
            ensure!(wrong.is_none(), "element {wrong:?} of rows of {hidden} is not 0");
        }
        Ok(())
    }
    let device = machine.device(0)?;
    check::<f32>(&device, &[0.0, 0.1, -1_234_567.9, 7.7e30])?;
    check::<bf16>(&device, &[-3.3, 7.7e30])?;
    check::<f16>(&device, &[0.1, 65_504.0])
}

fn large_means(machine: Machine) -> Result<()> {
    fn check<T: Element + Storage>(device: &Device, means: &[f32], tolerance: f64) -> Result<()> {
        for hidden in WIDTHS {
            let noise = sample::activations::<f32>(hidden as u64, hidden);
            let row = |&mean: &f32| noise.iter().map(move |noise| T::round_from(mean + noise));
            let x: Vec<T> = means.iter().flat_map(row).collect();
            let y: Vec<f32> = normalised(device, &x, hidden)?.into_iter().map(T::widen).collect();
            for (x, y) in x.chunks(hidden).zip(y.chunks(hidden)) {
                compare::near("y", y, &fused::standardise_f64(x, EPS), tolerance)
                    .map_err(|why| anyhow!(why))
                    .with_context(|| format!("a row of {hidden} that starts with {:?}", x[0]))?;
            }
        }
        Ok(())
    }
    // Ordinary rows lie between the others, and must not change when those take more sums.
    let device = machine.device(0)?;
    check::<f32>(&device, &[0.0, 1e3, 2.0, -3e6, 0.25, -0.5, 1.0], 1e-6)?;
    check::<f16>(&device, &[2000.0, 0.0], 5e-4)?;
    check::<bf16>(&device, &[0.0, -200.0], 4e-3)
}

fn out_of_range(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    for hidden in WIDTHS {
        let pairs = [[1e25, -1e25], [3e38, 3e38], [1.0, f32::INFINITY], [f32::NAN, 1.0]];
        let row = |pair: [f32; 2]| (0..hidden).map(move |i| bf16::from_f32(pair[i % 2]));
        let x: Vec<_> = pairs.into_iter().flat_map(row).collect();
        let number = normalised(&device, &x, hidden)?.iter().position(|y| !y.is_nan());
        ensure!(number.is_none(), "element {number:?} of rows of {hidden} is not NaN");
    }
    Ok(())
}
