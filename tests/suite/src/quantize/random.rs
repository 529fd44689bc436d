//! Seeded random calls: every format, shape, stride, layout and option, with some values that are not
//! finite.

use std::ops::RangeInclusive;

use anyhow::Result;
use fastrand::Rng;
use warpweld::{Device, Format, ScaleRule, bf16, f16, internals};
use warpweld_reference::Storage;

use super::case::{Case, PerTensorScale, Scope};
use super::{BYTE_LAYOUTS, FLOAT_LAYOUTS, FORMATS};
use crate::harness::image::{Misalignment, Packing};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/random_calls", random_calls),
        Test::on_each_target("quant/large_calls", large_calls),
    ]
}

fn random_calls(machine: Machine) -> Result<()> {
    check_random(machine, &machine.variants()?, 600, 1..=machine.scale(12_000, 60_000))
}

/// These calls are so large that each thread takes the greatest number of steps.
fn large_calls(machine: Machine) -> Result<()> {
    let devices: Vec<_> = machine.variants()?.iter().map(internals::tiny).collect();
    check_random(machine, &devices, 100, 66_000..=90_000)
}

fn check_random(
    machine: Machine,
    devices: &[Device],
    calls: usize,
    elements: RangeInclusive<usize>,
) -> Result<()> {
    let mut rng = Rng::with_seed(machine.seed + u64::from(machine.forced_sm80));
    for _ in 0..calls {
        let elements = rng.usize(elements.clone());
        let case = random_case(&mut rng, elements);
        match rng.u8(..3) {
            _ if case.fp8_input.is_some() => {
                drop(case.check::<f32>(devices, &input(&mut rng, &case))?)
            }
            0 => drop(case.check::<bf16>(devices, &input(&mut rng, &case))?),
            1 => drop(case.check::<f16>(devices, &input(&mut rng, &case))?),
            _ => drop(case.check::<f32>(devices, &input(&mut rng, &case))?),
        }
    }
    Ok(())
}

/// Makes sample values. In half of the calls, some are not finite or have squares that overflow.
fn input<T: Storage>(rng: &mut Rng, case: &Case) -> Vec<T> {
    let mut x = case.sample::<T>();
    for _ in 0..pick(rng, &[0, 0, 0, 1, 3, 20]) {
        let (index, extreme) =
            (rng.usize(..x.len()), pick(rng, &[T::nan(), T::infinity(), T::max_value()]));
        x[index] = if rng.bool() { extreme } else { -extreme };
    }
    x
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn given_scale(rng: &mut Rng) -> PerTensorScale {
    let multiplier = 0.1 + 100.0 * rng.f32();
    pick(rng, &[PerTensorScale::Encode(multiplier), PerTensorScale::Decode(1.0 / multiplier)])
}

fn random_case(rng: &mut Rng, elements: usize) -> Case {
    let format = pick(rng, &FORMATS);
    let multiple = match format {
        Format::Nvfp4 | Format::Mxfp4 | Format::Mxfp8 => pick(rng, &[1, 8, 16, 32, 32, 32]),
        _ => pick(rng, &[1, 8, 16, 128]),
    };
    let (entries, max_rows) = (pick(rng, &[1, 1, 2, 3]), pick(rng, &[2, 9, 40, 270]));
    let rows = rng.usize(1..=max_rows);
    let columns = elements.div_ceil(entries * rows).next_multiple_of(multiple);
    let mut case = Case::new(format, [entries, rows, columns]);
    if let Some([_, width]) = format.block().filter(|_| rng.u8(..3) == 0) {
        case.padded_columns = Some(columns.next_multiple_of(width * rng.usize(1..=5)));
    }
    case.seed = rng.u64(..1 << 32);
    case.packing = pick(rng, &[Packing::Guarded, Packing::Exact]);
    case.skews = [(); 2].map(|()| Misalignment {
        shift: pick(rng, &[0, 0, 0, 0, 1, 4, 8]),
        padding: pick(rng, &[0, 0, 0, 16, 32, 8, 3]),
    });
    let count = |rng: &mut Rng| rng.i32(-1..=rows as i32 + 1).clamp(0, rows as i32);
    case.counts = (rng.u8(..4) == 0).then(|| (0..entries).map(|_| count(rng)).collect());
    choose_options(rng, &mut case);
    let takes_fp8 = matches!(format, Format::Nvfp4 | Format::Mxfp4 | Format::Mxfp8);
    match rng.u8(..5) {
        0 if takes_fp8 && (case.scope, case.scale) != (Scope::Row, PerTensorScale::Computed) => {
            let may_default = case.scope == Scope::Tensor
                && matches!(case.scale, PerTensorScale::Encode(_) | PerTensorScale::Decode(_));
            let scale =
                if may_default && rng.bool() { PerTensorScale::Absent } else { given_scale(rng) };
            case.fp8_input = Some(scale);
        }
        1 | 2 if format != Format::Fp8PerBlock => {
            [case.residual, case.norm, case.beta, case.plain] = [(); 4].map(|()| rng.bool());
        }
        _ => {}
    }
    case
}

fn choose_options(rng: &mut Rng, case: &mut Case) {
    match case.format {
        Format::Int8 | Format::Fp8 => case.scale = given_scale(rng),
        Format::Int8PerToken | Format::Fp8PerToken => {
            (case.min_scale, case.sums) = (rng.bool(), rng.u8(..3) == 0);
            case.clamp = pick(rng, &[None, None, None, Some([-2.7, 3.3]), Some([1e-4, 1e-3])]);
        }
        Format::Fp8PerGroup | Format::Fp8PerBlock => {
            (case.in_bytes, case.power_of_two) = (rng.bool(), rng.bool());
            case.eps = pick(rng, &[None, Some(1e-10), Some(3.0)]);
            case.layout = pick(rng, if case.in_bytes { &BYTE_LAYOUTS } else { &FLOAT_LAYOUTS });
        }
        Format::Nvfp4 => {
            let given = given_scale(rng);
            case.scale =
                pick(rng, &[given, given, PerTensorScale::Absent, PerTensorScale::Computed]);
            if case.scale != PerTensorScale::Absent {
                case.scope = pick(rng, &[Scope::Tensor, Scope::Entry, Scope::Row]);
            }
            case.layout = pick(rng, &BYTE_LAYOUTS);
        }
        _ => {
            let rules = [ScaleRule::Up, ScaleRule::Floor, ScaleRule::Even, ScaleRule::Ceil];
            (case.rule, case.layout) = (Some(pick(rng, &rules)), pick(rng, &BYTE_LAYOUTS));
        }
    }
}
