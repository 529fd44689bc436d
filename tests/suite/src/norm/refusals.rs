//! Calls that cannot work are typed errors, and empty ones succeed.

use anyhow::{Result, ensure};
use warpweld::untyped::NormArgs;
use warpweld::{DType, DecodeScale, E4m3, QuantizedMut, TensorMut, bf16};

use crate::harness::{Machine, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![Test::alone("norm/refusals", refusals), Test::alone("norm/empty_input", empty_input)]
}

fn refusals(machine: Machine) -> Result<()> {
    const SHAPE: [usize; 3] = [2, 2, 8];
    let device = machine.device(0)?;
    let (x, gamma) = (device.upload(&[bf16::ONE; 128])?, device.upload(&[bf16::ONE; 8])?);
    let (mut y, stream) = (device.zeros::<bf16>(128)?, device.stream()?);
    let (input, weights) = (x.view([2, 8, 8])?.narrow(1, 0..2)?, gamma.view([8])?);
    let norm = || device.norm(input).rms_norm(weights, 1e-6);

    refused(norm().launch(&stream), &["`output`", "`quantize`"])?;
    refused(norm().output(y.view_mut([4, 4, 8])?).launch(&stream), &["`output`", "[4, 4, 8]"])?;
    let gapped = y.view_mut([2, 8, 8])?.narrow(1, 0..2)?;
    refused(
        device.norm(input).residual_out(gapped).launch(&stream),
        &["`residual_out`", "equally"],
    )?;

    let (mut codes, mut scales) = (device.zeros::<E4m3>(32)?, device.zeros::<DecodeScale>(2)?);
    let blocks = QuantizedMut::fp8_per_block(codes.view_mut(SHAPE)?, scales.view_mut([2])?);
    refused(norm().quantize(blocks).launch(&stream), &["`to`", "Fp8PerBlock", "Device::quantize"])?;

    let address = y.view([128])?.address();
    let in_place = |shape: &[usize], strides: &[usize]| {
        // SAFETY: the tensor lies inside `y`, and the call is refused.
        let data = unsafe { TensorMut::from_raw(address, DType::Bf16, shape, strides) }?;
        NormArgs::in_place(data).launch(&device, &stream)
    };
    refused(in_place(&SHAPE, &[8, 8, 1]), &["`output`", "overlap"])?;
    refused(in_place(&[2, 2, 2, 8], &[64, 24, 8, 1]), &["`input`", "axis 0 must be 48"])?;
    refused(in_place(&SHAPE, &[32, 16, 2]), &["`input`", "the last must be 1"])?;

    let mut args = NormArgs::new(codes.tensor(DType::E4m3, &SHAPE)?);
    refused(args.launch(&device, &stream), &["`input`", "e4m3"])?;
    args.input = None;
    refused(args.launch(&device, &stream), &["`input`", "missing"])?;
    ensure!(y.read(&stream)? == [bf16::ZERO; 128], "a refused call has written");
    Ok(())
}

fn empty_input(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let (mut x, gamma) = (device.upload(&[bf16::MAX; 8])?, device.upload(&[bf16::ONE; 8])?);
    let stream = device.stream()?;
    for shape @ [.., d] in [[0, 4, 8], [4, 0, 8], [2, 2, 0]] {
        let heads = x.view_mut([8])?.narrow(0, 0..0)?.reshape(shape)?;
        let weights = gamma.view([8])?.narrow(0, 0..d)?;
        device.norm_in_place(heads).rms_norm(weights, 1e-6).launch(&stream)?;
    }
    ensure!(x.read(&stream)? == [bf16::MAX; 8], "an empty call has written");
    Ok(())
}
