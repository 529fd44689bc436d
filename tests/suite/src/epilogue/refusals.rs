//! Steps that cannot work are refused by name, and write nothing.

use anyhow::{Context, Result, ensure};
use warpweld::DType::{Bf16, F16, F32};
use warpweld::untyped::{Branch, Norm, NormArgs, Residual, SandwichNorm};

use crate::harness::{Machine, Test, refused};

const SHAPE: &[usize] = &[2, 8];

pub fn tests() -> Vec<Test> {
    vec![Test::alone("epilogue/refusals", refusals)]
}

fn refusals(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let (stream, ones) = (device.stream()?, |bytes| device.upload(&vec![0x3Fu8; bytes]));
    let (row, matrix, wide_matrix) = (ones(16)?, ones(32)?, ones(64)?);
    let (mut y, mut z) = (device.zeros::<u8>(32)?, device.zeros::<u8>(32)?);
    let (gamma, f16_row, short_row) =
        (row.tensor(Bf16, &[8])?, row.tensor(F16, &[8])?, row.tensor(F32, &[4])?);
    let (values, wide) = (matrix.tensor(Bf16, SHAPE)?, wide_matrix.tensor(F32, SHAPE)?);
    macro_rules! refuses {
        ($($field:ident = $value:expr),* => $($word:expr),*) => {{
            let mut args = NormArgs::new(values);
            args.epilogue.output = Some(y.tensor_mut(Bf16, SHAPE)?);
            $(args.epilogue.$field = $value;)*
            refused(args.launch(&device, &stream), &[$($word),*]).context(stringify!($($value),*))?;
        }};
    }
    let sandwich = |gamma, eps| Some(SandwichNorm { gamma, eps });
    let branch =
        |values, own_factor, branch_factor| Some(Branch { values, own_factor, branch_factor });
    let layer = |gamma, eps| Some(Norm::Layer { gamma, eps });

    refuses!(bias = Some(f16_row) => "`bias`", "f16", "bf16 or f32");
    refuses!(bias = Some(short_row) => "`bias`", "[4]", "[8]");
    refuses!(sandwich_norm = sandwich(short_row, 0.0) => "`sandwich_norm.gamma`", "[8]");
    refuses!(sandwich_norm = sandwich(gamma, -1.0) => "`sandwich_norm.eps`", "-1");
    refuses!(sandwich_norm = sandwich(gamma, 0.0), beta = Some(gamma) => "`beta`", "`layer_norm`");
    refuses!(branch = branch(wide, 1.0, 1.0) => "`branch`", "f32", "bf16");
    refuses!(branch = branch(gamma, 1.0, 1.0) => "`branch`", "[2, 8]");
    refuses!(branch = branch(values, f32::NAN, 1.0) => "`own_factor`", "finite");
    refuses!(branch = branch(values, 1.0, f32::INFINITY) => "`branch_factor`", "finite");
    refuses!(scale = Some(f32::NAN) => "`scale`", "finite");
    refuses!(norm = layer(f16_row, 0.0) => "`gamma`", "bf16 or f32");
    refuses!(norm = layer(gamma, f32::NAN) => "`eps`", "finite");
    refuses!(weight_bias = 1.0 => "`weight_bias`", "`rms_norm`");
    refuses!(norm = layer(gamma, 0.0), weight_bias = f32::NAN => "`weight_bias`", "finite");
    refuses!(
        residual = Some(Residual::ReadOnly(wide)), residual_out = Some(z.tensor_mut(Bf16, SHAPE)?)
        => "`residual_out`", "make it f32"
    );
    ensure!(y.read(&stream)? == [0; 32] && z.read(&stream)? == [0; 32], "a refused call wrote");
    Ok(())
}
