//! Rows whose squares overflow or underflow `f32` never give a finite, wrong norm.

use anyhow::{Result, ensure};
use warpweld::{Device, Element, Format, bf16};
use warpweld_reference::{Storage, fused};

use super::case::Case;
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/norm_range/one_huge_value", one_huge_value),
        Test::on_each_target("quant/norm_range/every_magnitude", every_magnitude),
    ]
}

fn normalised(shape: [usize; 3], norm_eps: f32) -> Case {
    Case { norm: true, norm_eps, plain: true, ..Case::new(Format::Fp8PerToken, shape) }
}

fn one_huge_value(machine: Machine) -> Result<()> {
    let mut x = [bf16::ONE; 128];
    // The first row's square just overflows, and the second's just fits.
    [x[5], x[64 + 5]] = [2e19, 1.8e19].map(bf16::from_f32);
    let found = normalised([1, 2, 64], 1e-6).check(&machine.variants()?, &x)?;
    let mut first = found.y[..64].iter().chain(&found.decoded[..64]);
    ensure!(first.all(|y| y.is_nan()), "the first row is {:?}", &found.y[..64]);
    let y = found.y[64 + 5].widen();
    ensure!(y == 8.0 * found.gamma[5].widen(), "the second row has {y}");
    Ok(())
}

/// Each row must be close to the norm in `f64`. It may instead be all NaN if its squares are out of range.
/// The shapes reach the kernel with a CTA for each row, the one with a cluster, and the multi-pass one.
fn every_magnitude(machine: Machine) -> Result<()> {
    fn check<T: Element + Storage>(
        devices: &[Device],
        case: &Case,
        exponents: &[i32],
    ) -> Result<()> {
        let (mut x, columns, eps) = (case.sample::<T>(), case.shape[2], case.norm_eps);
        for (row, &exponent) in x.chunks_mut(columns).zip(exponents) {
            row.iter_mut().for_each(|x| *x = T::round_from(x.widen() * 2f32.powi(exponent)));
        }
        let found = case.check(devices, &x)?;
        let rounding = f64::from(T::epsilon().widen()) / 2.0 + 1e-6;
        let is_close = |(y, exact): (&T, f64)| {
            (f64::from(y.widen()) - exact).abs() <= rounding * exact.abs() + 1e-40
        };
        for ((x, y), &exponent) in x.chunks(columns).zip(found.y.chunks(columns)).zip(exponents) {
            let is_right = y.iter().zip(fused::rms_norm_f64(x, &found.gamma, eps)).all(is_close);
            let may_fail = exponent > 55 || exponent < -60 && !eps.is_normal();
            let has_failed = y.iter().all(|y| y.is_nan());
            ensure!(is_right || may_fail && has_failed, "the row of 2^{exponent}: {case:?}");
        }
        Ok(())
    }
    const EXPONENTS: [i32; 12] = [-124, -100, -75, -70, -63, -60, 0, 55, 60, 64, 100, 121];
    let devices = machine.variants()?;
    for (rows, columns) in [(12, 64), (12, 1000), (1, 4096), (12, 1001)] {
        for eps in [0.0, 1e-42, 1e-6] {
            let case = normalised([1, rows, columns], eps);
            for exponents in EXPONENTS.chunks(rows) {
                check::<bf16>(&devices, &case, exponents)?;
                check::<f32>(&devices, &case, exponents)?;
            }
        }
    }
    Ok(())
}
