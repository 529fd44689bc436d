//! Rows that end inside a block, with codes that are as long as the values or are padded.

use anyhow::{Result, ensure};
use warpweld::{Format, ScaleLayout, bf16, f16};

use super::case::Case;
use super::{BYTE_LAYOUTS, FLOAT_LAYOUTS};
use crate::harness::{Machine, Test};

const BLOCK_FORMATS: [Format; 5] =
    [Format::Nvfp4, Format::Mxfp4, Format::Mxfp8, Format::Fp8PerGroup, Format::Fp8PerBlock];

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/ragged/shards", shards),
        Test::on_each_target("quant/ragged/as_if_padded", as_if_padded),
    ]
}

/// The widths of real shards, in every layout. The codes are exact, whole blocks, or a GEMM's multiple of 256.
fn shards(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    for format in BLOCK_FORMATS {
        let layouts: &[_] = if format.is_grouped() { &FLOAT_LAYOUTS } else { &BYTE_LAYOUTS };
        for (turn, &layout) in layouts.iter().enumerate() {
            for columns in [232, 360, if turn == 1 { 2880 } else { 1 }] {
                let shape = [2, 3, columns];
                let [.., blocks] = format.padded_shape(shape)?;
                for padded_columns in [None, Some(blocks), Some(columns.next_multiple_of(256))] {
                    let counts = (turn == 1).then(|| vec![1, 3]);
                    let norm = turn == 2 && format != Format::Fp8PerBlock;
                    let case =
                        Case { layout, padded_columns, counts, norm, ..Case::new(format, shape) };
                    match turn % 2 {
                        0 => drop(case.check::<bf16>(&devices, &case.sample())?),
                        _ => drop(case.check::<f16>(&devices, &case.sample())?),
                    }
                }
            }
        }
    }
    Ok(())
}

/// Padding the codes gives the bytes that padding the input with zeros gives.
fn as_if_padded(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    for format in BLOCK_FORMATS {
        for columns in [231, 360] {
            let layout = if format.is_grouped() {
                ScaleLayout::ColumnMajor
            } else {
                ScaleLayout::Tiles128x4
            };
            let whole = Case { layout, ..Case::new(format, format.padded_shape([1, 5, columns])?) };
            let [.., padded] = whole.shape;
            let ragged =
                Case { shape: [1, 5, columns], padded_columns: Some(padded), ..whole.clone() };
            let x = ragged.sample::<bf16>();
            let zeros = vec![bf16::ZERO; padded - columns];
            let padded_x: Vec<_> =
                x.chunks(columns).flat_map(|row| [row, &zeros].concat()).collect();
            let (found, wanted) = (ragged.check(&devices, &x)?, whole.check(&devices, &padded_x)?);
            ensure!((found.codes, found.scales) == (wanted.codes, wanted.scales), "{ragged:?}");
        }
    }
    Ok(())
}
