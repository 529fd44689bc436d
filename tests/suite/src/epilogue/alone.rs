//! Random combinations of the steps on one GPU, through the norm and through the quantizer.

use anyhow::{Context, Result};
use fastrand::Rng;
use warpweld::untyped::{NormArgs, QuantizeArgs, prepare_norm};
use warpweld::{DType, Device, Stream};

use super::case::{Case, draw_dtype};
use super::placed::{Operands, Placed, place};
use crate::harness::image::{Image, Packing, Uploaded};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("epilogue/alone", random_calls),
        Test::alone("epilogue/in_a_graph", in_a_graph),
    ]
}

fn launch(placed: &Placed, memory: &Uploaded, device: &Device, stream: &Stream) -> Result<()> {
    // SAFETY: the case was placed in this memory, and dropping that waits for the device.
    let Operands { input, epilogue, quantized } = unsafe { placed.operands(memory) }?;
    let launched = match quantized {
        Some(to) if placed.case.seed.is_multiple_of(2) => {
            let mut args = QuantizeArgs::new(input, to);
            args.epilogue = epilogue;
            args.launch(device, stream)
        }
        quantized => {
            let mut args = NormArgs::new(input);
            (args.epilogue, args.quantized) = (epilogue, quantized);
            args.launch(device, stream)
        }
    };
    launched.with_context(|| format!("{:?}", placed.case))
}

fn random_calls(machine: Machine) -> Result<()> {
    let (device, mut rng) = (machine.device(0)?, Rng::with_seed(machine.seed));
    let stream = device.stream()?;
    for number in 0..if machine.forced_sm80 { 40 } else { 160 } {
        let shape = match number % 20 {
            0 => [1, [8200, 16_400, 20_001][rng.usize(..3)]],
            1 => [machine.scale(20, 150), 1024],
            2..6 => [rng.usize(1..4), [1536, 2880, 2055][rng.usize(..3)]],
            6..12 => [rng.usize(1..6), rng.usize(1..300)],
            _ => [rng.usize(1..12), [8, 64, 128, 256, 272][rng.usize(..5)]],
        };
        let dtype = draw_dtype(&mut rng);
        let mut image = Image::new(if rng.bool() { Packing::Guarded } else { Packing::Exact });
        let placed = place(Case::draw(&mut rng, dtype, shape), &mut image, (0, None))?;
        let memory = image.upload(&device)?;
        launch(&placed, &memory, &device, &stream)?;
        memory.check(&stream)?;
    }
    Ok(())
}

fn in_a_graph(machine: Machine) -> Result<()> {
    let (device, wide) = (machine.device(0)?, Some(DType::F32));
    let case = Case {
        bias: wide,
        sandwich: Some(DType::Bf16),
        branch: Some([0.3, -0.7]),
        scale: Some(0.22),
        residual: wide,
        in_place: true,
        gamma: wide,
        layer_norm: true,
        ..Case::new(DType::Bf16, [3, 512])
    };
    let (stream, mut image) = (device.stream()?, Image::new(Packing::Guarded));
    let placed = place(case, &mut image, (0, None))?;
    let mut memory = image.upload(&device)?;
    prepare_norm(&device, case.dtype)?;
    let graph = stream.capture(|| launch(&placed, &memory, &device, &stream))?;
    for seed in [2, 3] {
        let mut image = Image::new(Packing::Guarded);
        place(Case { seed, ..case }, &mut image, (0, None))?;
        memory.replace(&stream, image)?;
        // SAFETY: the memory that the captured call uses is still allocated.
        unsafe { graph.launch(&stream) }?;
        memory.check(&stream)?;
    }
    Ok(())
}
