//! Every kernel that packs rows into CTAs, with every way in which a row's threads reduce.

use anyhow::Result;
use fastrand::Rng;
use warpweld::internals::tiny;
use warpweld::{Format, bf16, f16};

use super::case::{Case, Output, Steps};
use crate::harness::image::Packing;
use crate::harness::{Machine, Test};

const FORMATS: [Option<Format>; 4] =
    [None, Some(Format::Fp8PerToken), Some(Format::Fp8PerGroup), Some(Format::Nvfp4)];

/// The rows of these shapes take a quad, part of a warp, a warp, parts of warps, and whole warps. They fill
/// more than one CTA of a GPU with one SM, and the last only in part.
const SHAPES: [[usize; 2]; 10] = [
    [37, 48],
    [35, 128],
    [19, 144],
    [9, 512],
    [5, 768],
    [5, 1024],
    [3, 1536],
    [2, 2880],
    [1, 5120],
    [1, 8448],
];

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("norm/widths/each_kernel", each_kernel),
        Test::alone("norm/widths/many_rows", many_rows),
        Test::alone("norm/widths/longest_rows", longest_rows),
    ]
}

fn each_kernel(machine: Machine) -> Result<()> {
    let (device, mut rng) = (tiny(&machine.device(0)?), Rng::with_seed(machine.seed));
    let norms = [Steps::Rms, Steps::Gemma, Steps::Layer, Steps::Sandwich];
    let others = [
        (Steps::None, Some(Format::Fp8PerToken)),
        (Steps::None, Some(Format::Int8PerToken)),
        (Steps::Rms, Some(Format::Fp8)),
        (Steps::Rms, Some(Format::Mxfp8)),
    ];
    let pairs = norms.into_iter().flat_map(|steps| FORMATS.map(|format| (steps, format)));
    for (steps, format) in pairs.chain(others) {
        for [rows, columns] in SHAPES {
            // The older target differs only in its conversions, which the shape does not affect.
            if machine.forced_sm80 && columns != 144 {
                continue;
            }
            let mut case = Case::new(steps, format, [1, rows, columns]);
            if steps != Steps::None {
                case.residual = rng.bool();
                case.output = if rng.u8(..3) == 0 { Output::InPlace } else { case.output };
            }
            case.packing = if rng.bool() { Packing::Guarded } else { Packing::Exact };
            case.seed = rng.u32(..).into();
            // Each kernel that a GPU loads takes a while, so only the simulator mixes in the other type.
            if machine.simulated && rng.u8(..4) == 0 {
                case.check::<f16>(&device)?;
            } else {
                case.check::<bf16>(&device)?;
            }
        }
    }
    Ok(())
}

/// With no residual, these calls take the kernels whose threads hold eight packs.
fn many_rows(machine: Machine) -> Result<()> {
    let device = tiny(&machine.device(0)?);
    for format in FORMATS {
        for (steps, shape) in [
            (Steps::Rms, [1, 33, 1024]),
            (Steps::Gemma, [2, 11, 1536]),
            (Steps::Rms, [1, 13, 2880]),
            (Steps::Gemma, [2, 2, 8336]),
            (Steps::Layer, [2, 12, 2880]),
        ] {
            Case::new(steps, format, shape).check::<bf16>(&device)?;
        }
        Case::new(Steps::Rms, format, [1, 3, 14_336]).check::<f16>(&device)?;
    }
    Ok(())
}

/// The longest row that fits into a CTA's registers makes seven trees of partial sums. The next does not fit.
fn longest_rows(machine: Machine) -> Result<()> {
    let device = tiny(&machine.device(0)?);
    for columns in [57_344, 57_352] {
        Case::new(Steps::Gemma, None, [1, 1, columns]).check::<bf16>(&device)?;
    }
    Ok(())
}
