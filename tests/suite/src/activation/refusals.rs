//! Checks that calls which cannot work are refused, on the host or on the device.

use anyhow::{Result, ensure};
use warpweld::untyped::{ActivationArgs, prepare_activation};
use warpweld::{Activation, DType, bf16};

use super::CLAMPED;
use crate::harness::{Machine, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("activation/refusals", refusals),
        Test::alone("activation/bad_row_count", bad_row_count).only(|machine| machine.simulated),
    ]
}

fn refusals(machine: Machine) -> Result<()> {
    use Activation::{ClampedSwiGlu, GeluErf, SwiGlu};
    let device = machine.device(0)?;
    let stream = device.stream()?;
    let (x, mut y) = (device.upload(&[bf16::ONE; 96])?, device.zeros::<bf16>(96)?);
    let (matrix, bias) = (x.view_prefix([2, 8])?, x.view_prefix([8])?);
    let call = |activation| device.activation(activation, matrix);
    macro_rules! refuses {
        ($call:expr, $shape:expr, $($words:literal),+) => {
            refused($call.output(y.view_prefix_mut($shape)?).launch(&stream), &[$($words),+])?
        };
    }
    refused(call(SwiGlu).launch(&stream), &["output", "quantize"])?;
    refuses!(call(SwiGlu), [2, 8], "output", "[2, 4]");
    refuses!(call(GeluErf), [2, 4], "output", "[2, 8]");
    refuses!(device.activation(CLAMPED, x.view_prefix([2, 7])?), [2, 3], "input", "even");
    refuses!(call(SwiGlu).up(x.view_prefix([2, 4])?), [2, 8], "up", "[2, 8]");
    refuses!(call(GeluErf).up(matrix), [2, 8], "up", "not for GeluErf");
    refuses!(call(CLAMPED).up(matrix), [2, 8], "up", "not for ClampedSwiGlu");
    refuses!(call(GeluErf).gate_factor(2.0), [2, 8], "gate_factor", "not for GeluErf");
    refuses!(call(SwiGlu).gate_factor(f32::NAN), [2, 4], "gate_factor", "positive");
    refuses!(call(SwiGlu).bias(bias), [2, 4], "bias", "not for SwiGlu");
    refuses!(call(GeluErf).bias(x.view_prefix([7])?), [2, 8], "bias", "[8]");
    refuses!(call(ClampedSwiGlu { alpha: 0.0, limit: 7.0 }), [2, 4], "alpha", "positive");
    refuses!(call(ClampedSwiGlu { alpha: 1.0, limit: f32::NAN }), [2, 4], "limit", "positive");
    refuses!(device.activation(GeluErf, matrix.transpose(0, 1)?), [8, 2], "input", "contiguous");
    let short_heads = x.view_prefix([2, 3, 16])?.narrow(2, 0..12)?;
    refuses!(device.activation(GeluErf, short_heads), [2, 36], "input", "heads of 12");

    for (input, output, argument) in
        [(DType::I8, DType::I8, "input"), (DType::Bf16, DType::F16, "output")]
    {
        let mut args = ActivationArgs::new(GeluErf, x.tensor_prefix(input, &[8])?);
        args.output = Some(y.tensor_prefix_mut(output, &[8])?);
        refused(args.launch(&device, &stream), &[argument, "bf16"])?;
    }
    refused(prepare_activation(&device, DType::I8, None), &["dtype"])?;
    ensure!(y.read(&stream)? == [bf16::ZERO; 96], "a refused call wrote its output");
    Ok(())
}

/// On a GPU, the error would reach the other tests that share the device.
fn bad_row_count(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    let (x, mut y) = (device.upload(&[bf16::NEG_ONE; 32])?, device.upload(&[bf16::ONE; 32])?);
    let counts = device.upload(&[1, 3])?;
    device
        .activation(Activation::ReluSquared, x.view([2, 2, 8])?)
        .row_counts(counts.view([2])?)
        .output(y.view_mut([2, 2, 8])?)
        .launch(&stream)?;
    refused(stream.synchronize(), &["row_counts", "holds 3 for entry 1"])?;
    device.clear_error();
    let y = y.read(&stream)?;
    ensure!(y[..16] == [[bf16::ZERO; 8], [bf16::ONE; 8]].concat(), "the good entry is {y:?}");
    ensure!(y[16..].iter().all(|y| y.is_nan()), "the bad entry is {y:?}");
    Ok(())
}
