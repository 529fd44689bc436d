//! Each typed method gives its operand to the right step.

use anyhow::{Result, anyhow};
use warpweld::bf16;
use warpweld_reference::{Storage, compare, fused, sample};

use super::case::{EPS, SANDWICH_EPS};
use crate::harness::{Machine, Test};

const SHAPE: [usize; 2] = [2, 48];
const ROW: [usize; 1] = [SHAPE[1]];
const LEN: usize = SHAPE[0] * SHAPE[1];

pub fn tests() -> Vec<Test> {
    vec![Test::alone("epilogue/typed_methods", typed_methods)]
}

/// Runs every step with operands of type `$type`, through the methods of these names.
macro_rules! check {
    (
        $device:ident, $type:ty: $bias:ident, $sandwich:ident, $in_place:ident, $from:ident,
        $out:ident, $rms:ident, $layer:ident, $beta:ident
    ) => {{
        let stream = $device.stream()?;
        let [x, branch] = [0, 1].map(|seed| sample::activations::<bf16>(seed, LEN));
        let [bias, sandwich, gamma, beta, residual] =
            [(2, ROW[0]), (3, ROW[0]), (4, ROW[0]), (5, ROW[0]), (6, LEN)]
                .map(|(seed, len)| sample::activations::<$type>(seed, len));
        let mut steps = fused::Epilogue {
            bias: Some(widened(&bias)),
            sandwich_norm: Some((widened(&sandwich), SANDWICH_EPS)),
            branch: Some((widened(&branch), 0.3, 0.7)),
            scale: Some(0.22),
            residual: Some(widened(&residual)),
            f32_z: size_of::<$type>() == size_of::<f32>(),
            norm: Some((widened(&gamma), EPS)),
            layer_norm: false,
            weight_bias: 1.0,
            beta: Some(widened(&beta)),
        };
        let [input, branch] = [&x, &branch].map(|values| $device.upload(values));
        let [bias, sandwich, gamma, beta, residual] =
            [bias, sandwich, gamma, beta, residual].map(|values| $device.upload(&values));
        let (input, branch, bias, sandwich) = (input?, branch?, bias?, sandwich?);
        let (gamma, beta, mut residual) = (gamma?, beta?, residual?);
        // The types of these two are inferred from the methods that take them.
        let (mut y, mut z) = ($device.zeros(LEN)?, $device.zeros(LEN)?);
        for layer_norm in [false, true] {
            let norm = $device
                .norm(input.view(SHAPE)?)
                .$bias(bias.view(ROW)?)
                .$sandwich(sandwich.view(ROW)?, SANDWICH_EPS)
                .add_branch(branch.view(SHAPE)?, 0.3, 0.7)
                .scale(0.22)
                .weight_bias(1.0)
                .$beta(beta.view(ROW)?)
                .output(y.view_mut(SHAPE)?);
            let norm = if layer_norm {
                norm.$in_place(residual.view_mut(SHAPE)?).$layer(gamma.view(ROW)?, EPS)
            } else {
                norm.$from(residual.view(SHAPE)?)
                    .$out(z.view_mut(SHAPE)?)
                    .$rms(gamma.view(ROW)?, EPS)
            };
            norm.launch(&stream)?;
            steps.layer_norm = layer_norm;
            let (expected_z, expected_y) = steps.apply(&x);
            let found_z = widened(&if layer_norm { &residual } else { &z }.read(&stream)?);
            compare::same_floats("z", &found_z, &expected_z)
                .and(compare::same_floats("y", &y.read(&stream)?, &expected_y))
                .map_err(|why| anyhow!("with {}, {why}", stringify!($type)))?;
        }
    }};
}

fn widened<T: Storage>(values: &[T]) -> Vec<f32> {
    values.iter().map(|value| value.widen()).collect()
}

fn typed_methods(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    check!(
        device, bf16: bias, sandwich_norm, add_residual, add_residual_from, residual_out, rms_norm,
        layer_norm, beta
    );
    check!(
        device, f32: bias_f32, sandwich_norm_f32, add_residual_f32, add_residual_from_f32,
        residual_out_f32, rms_norm_f32, layer_norm_f32, beta_f32
    );
    Ok(())
}
