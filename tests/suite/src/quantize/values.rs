//! Values that have broken quantizers: zeros, ties and extremes.

use anyhow::{Result, ensure};
use warpweld::{Format, ScaleLayout, ScaleRule, bf16, f16};
use warpweld_reference::Storage;
use warpweld_reference::quant::global_scale;

use super::FORMATS;
use super::case::{Case, PerTensorScale};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/zeros", zeros),
        Test::on_each_target("quant/fp4_ties", fp4_ties),
        Test::on_each_target("quant/unfit_global_scales", unfit_global_scales),
        Test::on_each_target("quant/every_half", every_half),
        Test::on_each_target("quant/uncounted_rows", uncounted_rows),
    ]
}

fn zeros(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    for format in FORMATS {
        let case = Case::new(format, [1, 5, 256]);
        let mut mixed = case.sample::<f32>();
        mixed[..256].fill(0.0);
        mixed[256..512].fill(-0.0);
        mixed[512..768].fill(1e-38);
        mixed[768..896].fill(0.0);
        for x in [mixed, vec![0.0; case.len()], vec![1e-38; case.len()]] {
            let found = case.check(&devices, &x)?;
            ensure!(found.global_scale.is_finite(), "{format:?} has no finite global scale");
            let is_sound =
                |(x, back): (&f32, &f32)| back.is_finite() && (*x != 0.0 || *back == 0.0);
            ensure!(x.iter().zip(&found.decoded).all(is_sound), "{format:?} does not keep zeros");
            case.check(&devices, &x.into_iter().map(bf16::from_f32).collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

fn fp4_ties(machine: Machine) -> Result<()> {
    const CODES: [u8; 8] = [7, 0, 2, 2, 4, 4, 6, 6];
    let mut x = [bf16::ZERO; 64];
    for (index, tie) in [6.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0].into_iter().enumerate() {
        [x[index], x[32 + index]] = [tie, -tie].map(bf16::from_f32);
    }
    let codes = Case::new(Format::Mxfp4, [1, 2, 32]).check(&machine.variants()?, &x)?.codes;
    ensure!(codes[..8] == CODES && codes[32..40] == CODES.map(|code| code + 8), "{codes:?}");
    Ok(())
}

fn unfit_global_scales(machine: Machine) -> Result<()> {
    let (case, devices) = (Case::new(Format::Nvfp4, [1, 8, 256]), machine.variants()?);
    let mut x = case.sample::<bf16>();
    x[..16].fill(bf16::ZERO);
    let fitting = global_scale(x.iter().map(|x| x.widen()));
    for factor in [1e3, 1e30, 1e-5, 1e-30] {
        let case = Case { scale: PerTensorScale::Encode(fitting * factor), ..case.clone() };
        let found = case.check(&devices, &x)?;
        ensure!(found.scales.iter().all(|&byte| byte <= 0x7E), "a scale is NaN or negative");
        let underflows =
            found.scales.iter().zip(found.codes.chunks(16)).filter(|(byte, _)| **byte == 0);
        ensure!(underflows.flat_map(|(_, codes)| codes).all(|code| code & 7 == 0));
    }
    Ok(())
}

/// Quantizes every 16-bit pattern: first in order, so that blocks are tiny, huge or all NaN, and then
/// shuffled.
fn every_half(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    let mut patterns: Vec<u16> = (0..=u16::MAX).collect();
    let rules = [ScaleRule::Floor, ScaleRule::Even, ScaleRule::Ceil];
    for _ in 0..2 {
        let plain = FORMATS.map(|format| Case::new(format, [1, 256, 256]));
        let mut cases = plain.to_vec();
        for case in plain {
            match case.format {
                Format::Nvfp4 => cases.push(Case { scale: PerTensorScale::Encode(1e-35), ..case }),
                Format::Fp8PerGroup => {
                    cases.push(Case { in_bytes: true, eps: Some(1e-35), ..case })
                }
                Format::Mxfp4 | Format::Mxfp8 => {
                    cases.extend(rules.map(|rule| Case { rule: Some(rule), ..case.clone() }));
                }
                _ => {}
            }
        }
        for case in cases {
            case.check::<bf16>(&devices, bytemuck::cast_slice(&patterns))?;
            case.check::<f16>(&devices, bytemuck::cast_slice(&patterns))?;
        }
        fastrand::Rng::with_seed(machine.seed).shuffle(&mut patterns);
    }
    Ok(())
}

/// Rows past a row count affect no code and no scale, even if they are not finite.
fn uncounted_rows(machine: Machine) -> Result<()> {
    let (shape @ [entries, rows, columns], devices) =
        (machine.scale([3, 9, 256], [8, 64, 2048]), machine.variants()?);
    for format in FORMATS {
        let swizzled = matches!(format, Format::Nvfp4 | Format::Mxfp8);
        let layout = if swizzled { ScaleLayout::Tiles128x4 } else { ScaleLayout::Linear };
        let case = Case { counts: Some(vec![1; entries]), layout, ..Case::new(format, shape) };
        let mut x = case.sample::<bf16>();
        let first = case.check(&devices, &x)?;
        for rest in [bf16::NAN, bf16::INFINITY] {
            x.chunks_mut(rows * columns).for_each(|entry| entry[columns..].fill(rest));
            let found = case.check(&devices, &x)?;
            ensure!(found.codes == first.codes && found.scales == first.scales);
            ensure!(found.global_scale == first.global_scale);
        }
    }
    Ok(())
}
