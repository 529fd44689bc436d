//! NaN and infinity never come back from a quantizer as ordinary numbers.
//!
//! [`Case::check`] requires the device to equal the reference in every byte. So whatever a test here
//! asserts of the reference's result also holds for the device.

use anyhow::{Context, Result, ensure};
use warpweld::{Device, Element, Format, ScaleRule, bf16, f16};
use warpweld_reference::Storage;
use warpweld_reference::casts::Code;

use super::FORMATS;
use super::case::{Case, PerTensorScale};
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};

const NON_FINITE: [f32; 4] = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY];

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/non_finite/one_value", one_value),
        Test::on_each_target("quant/non_finite/ones_with_a_nan", ones_with_a_nan),
        Test::on_each_target("quant/non_finite/through_the_norm", through_the_norm),
        Test::on_each_target("quant/non_finite/computed_global_scale", computed_global_scale),
        Test::on_each_target("quant/non_finite/overflow_on_the_way", overflow_on_the_way),
        Test::on_each_target("quant/non_finite/given_scales", given_scales),
        Test::on_each_target("quant/non_finite/clamps", clamps),
    ]
}

fn all_nan<T: Storage>(values: &[T]) -> bool {
    values.iter().all(|value| value.is_nan())
}

/// Each format that can represent NaN, with each option that changes how its scale is made.
fn cases(shape: [usize; 3]) -> Vec<Case> {
    let mut cases = Vec::new();
    for format in FORMATS.into_iter().filter(|&format| format != Format::Int8) {
        let case = Case::new(format, shape);
        let with = |change: &dyn Fn(&mut Case)| {
            let mut case = case.clone();
            change(&mut case);
            case
        };
        cases.push(case.clone());
        match format {
            Format::Fp8 => cases.push(with(&|case| case.scale = PerTensorScale::Decode(0.3))),
            Format::Int8PerToken | Format::Fp8PerToken => {
                cases.extend([with(&|case| case.min_scale = true), with(&|case| case.sums = true)]);
            }
            Format::Fp8PerGroup | Format::Fp8PerBlock => {
                cases.push(with(&|case| case.power_of_two = true));
                cases.push(with(&|case| case.in_bytes = true));
            }
            Format::Nvfp4 => {
                let scales = [PerTensorScale::Absent, PerTensorScale::Decode(0.01)];
                cases.extend(scales.map(|scale| with(&|case| case.scale = scale)));
            }
            _ => {
                let rules = [ScaleRule::Floor, ScaleRule::Even, ScaleRule::Ceil];
                cases.extend(rules.map(|rule| with(&|case| case.rule = Some(rule))));
            }
        }
    }
    cases
}

/// One value that is not finite comes back as NaN. So do all values that share its scale, unless its own
/// E4M3 code is the NaN. No other value changes.
fn one_value(machine: Machine) -> Result<()> {
    fn check<T: Element + Storage>(devices: &[Device], case: &Case) -> Result<()> {
        let ([_, _, columns], [row, column]) = (case.shape, [1, 157]);
        let [height, width] = case.format.block().unwrap_or([1, columns]);
        let (mut x, at) = (case.sample::<T>(), row * columns + column);
        x[at] = T::zero();
        let clean = case.check(devices, &x)?;
        for value in NON_FINITE {
            x[at] = T::round_from(value);
            let found = case.check(devices, &x)?;
            let in_code = case.format == Format::Fp8
                || found.code == Code::E4m3 && (value.is_nan() || case.fp8_input.is_some());
            for (index, (back, clean)) in found.decoded.iter().zip(&clean.decoded).enumerate() {
                let shares = index / columns / height == row / height
                    && index % columns / width == column / width;
                let is_right = match index == at || shares && !in_code {
                    true => back.is_nan(),
                    false => back.bits() == clean.bits(),
                };
                ensure!(is_right, "with {value}, element {index} is {back:?}: {case:?}");
            }
            ensure!(found.sums[row].is_finite() != case.sums, "{value} is not in the sum");
        }
        Ok(())
    }
    let devices = machine.variants()?;
    for case in cases([1, 3, 256]) {
        check::<bf16>(&devices, &case)?;
        check::<f16>(&devices, &case)?;
        check::<f32>(&devices, &case)?;
        let skews = [Misalignment { shift: 1, padding: 3 }; 2];
        check::<bf16>(&devices, &Case { skews, ..case.clone() })?;
        if case.format != Format::Fp8PerBlock {
            check::<bf16>(&devices, &Case { plain: true, ..case.clone() })?;
        }
        if matches!(case.format, Format::Nvfp4 | Format::Mxfp4 | Format::Mxfp8) {
            check::<f32>(&devices, &Case { fp8_input: Some(PerTensorScale::Decode(0.5)), ..case })?;
        }
    }
    Ok(())
}

fn ones_with_a_nan(machine: Machine) -> Result<()> {
    let mut x = [bf16::ONE; 64];
    x[3] = bf16::NAN;
    for (format, scale, width) in [
        (Format::Mxfp4, &[0xFF][..], 32),
        (Format::Nvfp4, &[0x7F], 16),
        (Format::Int8PerToken, &f32::NAN.to_le_bytes(), 64),
    ] {
        let found = Case::new(format, [1, 1, 64]).check(&machine.variants()?, &x)?;
        let (block, rest) = found.decoded.split_at(width);
        ensure!(found.scales.starts_with(scale), "{format:?} has scales {:x?}", found.scales);
        ensure!(all_nan(block) && rest.iter().all(|&one| one == bf16::ONE), "{:?}", found.decoded);
    }
    Ok(())
}

/// With a norm, one value that is not finite makes its whole row NaN, even if a cluster shares the row.
fn through_the_norm(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    for columns in [64, 2048] {
        for case in
            cases([1, 2, columns]).into_iter().filter(|case| case.format != Format::Fp8PerBlock)
        {
            let case = Case { norm: true, beta: true, plain: true, ..case };
            for value in [bf16::NAN, bf16::NEG_INFINITY] {
                let mut x = case.sample();
                x[columns - 2] = value;
                let found = case.check(&devices, &x)?;
                let (row, other) = found.decoded.split_at(columns);
                ensure!(all_nan(row) && all_nan(&found.y[..columns]), "{value}: {case:?}");
                ensure!(other.iter().all(|value| value.is_finite()), "{value}: {case:?}");
            }
        }
    }
    Ok(())
}

fn computed_global_scale(machine: Machine) -> Result<()> {
    let (case, devices) = (Case::new(Format::Nvfp4, [1, 4, 64]), machine.variants()?);
    let near = |index: usize| bf16::from_f32(0.002 + 1e-6 * (index % 200) as f32);
    let mut x: Vec<bf16> = (0..case.len()).map(near).collect();
    // The largest finite value counts, though it shares a pack with the infinity.
    (x[70], x[71]) = (bf16::INFINITY, bf16::from_f32(0.0025));
    let found = case.check(&devices, &x)?;
    ensure!(found.global_scale == 2688.0 / x[71].widen(), "it is {}", found.global_scale);
    for (index, (x, back)) in x.iter().zip(&found.decoded).enumerate() {
        let is_near = (back.widen() / x.widen() - 1.0).abs() < 0.14;
        ensure!(if index / 16 == 4 { back.is_nan() } else { is_near }, "{x} at {index} is {back}");
    }
    let found = case.check(&devices, &[f32::INFINITY; 256])?;
    ensure!(found.global_scale == 1.0 && all_nan(&found.decoded), "no value is finite");
    Ok(())
}

/// A finite value is NaN once it has been rounded to infinity, and otherwise saturates.
fn overflow_on_the_way(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    for case in cases([1, 2, 4096]).into_iter().filter(|case| case.format != Format::Fp8PerBlock) {
        let case = Case { residual: true, plain: true, ..case };
        let found = case.check(&devices, &vec![f16::MAX; case.len()])?;
        let overflowed = || found.y.iter().zip(&found.decoded).filter(|(y, _)| y.is_infinite());
        ensure!(overflowed().count() > 0, "no sum overflows");
        ensure!(overflowed().all(|(_, back)| back.is_nan()), "{case:?}");
    }
    let from_fp8 = Case {
        fp8_input: Some(PerTensorScale::Decode(1e37)),
        ..Case::new(Format::Mxfp4, [1, 1, 32])
    };
    ensure!(all_nan(&from_fp8.check(&devices, &[448f32; 32])?.decoded));
    for (format, codes) in [(Format::Fp8, [0x7E, 0xFE]), (Format::Int8, [0x7F, 0x80])] {
        let found = Case::new(format, [1, 1, 2]).check(&devices, &[bf16::MAX, bf16::MIN])?;
        ensure!(found.codes == codes, "{format:?} gives {:x?}", found.codes);
    }
    Ok(())
}

/// A given scale under which no code can represent a value gives NaN.
fn given_scales(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    let both_ways = |scale| [PerTensorScale::Encode(scale), PerTensorScale::Decode(scale)];
    for format in [Format::Fp8, Format::Nvfp4] {
        let negative = (format == Format::Nvfp4).then_some(-3.0);
        for scale in NON_FINITE.into_iter().chain([0.0, -0.0]).chain(negative).flat_map(both_ways) {
            for plain in [false, true] {
                let case = Case { scale, plain, ..Case::new(format, [1, 2, 64]) };
                let found = case.check::<bf16>(&devices, &case.sample())?;
                let nan_bytes = if format == Format::Fp8 { found.codes } else { found.scales };
                ensure!(nan_bytes.iter().all(|&byte| byte == 0x7F), "{case:?}");
                ensure!(all_nan(&found.decoded), "{case:?}");
            }
        }
    }
    // This is what 2688 / amax comes to for a tensor of zeros.
    let scale = PerTensorScale::Encode(f32::INFINITY);
    let found =
        Case { scale, ..Case::new(Format::Nvfp4, [1, 1, 32]) }.check(&devices, &[0f32; 32])?;
    ensure!(found.scales == [0; 2] && found.decoded == [0.0; 32], "zeros did not stay zeros");
    Ok(())
}

/// A clamp limits an infinity, as it was asked to. It passes NaN, and gives NaN if its range is empty.
fn clamps(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    for format in [Format::Int8PerToken, Format::Fp8PerToken] {
        let check = |bounds, value| {
            let case = Case { clamp: Some(bounds), sums: true, ..Case::new(format, [1, 1, 3]) };
            let x = [value, 0.5, -1.0].map(bf16::from_f32);
            let found = case.check(&devices, &x).with_context(|| format!("with {value}"))?;
            anyhow::Ok((found.decoded[0].widen(), found.sums[0]))
        };
        ensure!(check([-1.0, 2.0], f32::INFINITY)? == (2.0, 1.5));
        for (bounds, value) in [
            ([-1.0, 2.0], f32::NAN),
            ([-1.0, f32::INFINITY], f32::INFINITY),
            ([2.0, -1.0], 0.0),
            ([f32::NAN, 2.0], 0.0),
            ([-1.0, f32::NAN], 0.0),
        ] {
            let (back, sum) = check(bounds, value)?;
            ensure!(back.is_nan() && !sum.is_finite(), "{value} in {bounds:?} is {back}");
        }
    }
    Ok(())
}
