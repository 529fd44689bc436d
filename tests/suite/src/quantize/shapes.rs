//! Shapes and strides that have broken quantizers.

use anyhow::Result;
use warpweld::{Format, ScaleLayout};

use super::FORMATS;
use super::case::Case;
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/padding", padding),
        Test::on_each_target("quant/windows", windows),
        Test::on_each_target("quant/empty", empty),
        Test::on_each_target("quant/model_shapes", model_shapes),
        Test::on_each_target("quant/wide_rows", wide_rows),
    ]
}

fn padding(machine: Machine) -> Result<()> {
    for layout in [ScaleLayout::Tiles128x4, ScaleLayout::Tiles8x4] {
        for rows in [1, 31, 129] {
            let wide = if rows == 1 { 7168 } else { machine.scale(448, 7168) };
            for (format, columns) in
                [(Format::Nvfp4, 48), (Format::Nvfp4, wide), (Format::Mxfp8, 96)]
            {
                Case { layout, ..Case::new(format, [1, rows, columns]) }.check_sample(machine)?;
            }
        }
    }
    Ok(())
}

fn windows(machine: Machine) -> Result<()> {
    for format in FORMATS {
        for shift in [0, 1] {
            let skews = [Misalignment { shift, padding: 64 }, Misalignment::default()];
            Case { skews, ..Case::new(format, [1, 33, 512]) }.check_sample(machine)?;
        }
    }
    Ok(())
}

fn empty(machine: Machine) -> Result<()> {
    for format in FORMATS {
        for shape in [[1, 0, 64], [0, 5, 64], [2, 3, 0]] {
            Case::new(format, shape).check_sample(machine)?;
        }
        let counts = Some(vec![0, 5, 0, 128]);
        Case { counts, ..Case::new(format, [4, 128, 64]) }.check_sample(machine)?;
    }
    Ok(())
}

/// On a GPU, these shapes are large enough to reach every shape of tile.
fn model_shapes(machine: Machine) -> Result<()> {
    let shapes = [
        [1, 1, 8192],
        [1, machine.scale(3, 130), 2880],
        machine.scale([2, 40, 1024], [2, 650, 7168]),
    ];
    for format in FORMATS {
        for shape in shapes {
            Case::new(format, shape).check_sample(machine)?;
        }
        if format != Format::Fp8PerBlock {
            Case { residual: true, norm: true, ..Case::new(format, shapes[1]) }
                .check_sample(machine)?;
        }
    }
    Ok(())
}

/// The rows are just shorter and just longer than a CTA can keep in registers.
fn wide_rows(machine: Machine) -> Result<()> {
    for columns in [16_384, 16_416, 32_768, 32_800, machine.scale(40_000, 1 << 20)] {
        let token = Case::new(Format::Fp8PerToken, [1, 2, columns]);
        token.check_sample(machine)?;
        Case { sums: true, clamp: Some([-9.0, 0.7]), ..token }.check_sample(machine)?;
        Case { norm: true, ..Case::new(Format::Nvfp4, [1, 1, columns]) }.check_sample(machine)?;
    }
    Ok(())
}
