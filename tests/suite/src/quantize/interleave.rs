//! Moves scales between layouts, and compares them with the reference and with torchao.

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use warpweld::{Device, ScaleLayout};

use super::expected::reference_layout;
use super::{BYTE_LAYOUTS, FLOAT_LAYOUTS};
use crate::command::tensors::Tensors;
use crate::harness::{Machine, Test, shared};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/interleave", interleave),
        Test::on_each_target("quant/vectors/interleave", as_torchao),
    ]
}

/// Interleaves scales into memory that holds stale bytes, and deinterleaves them again.
fn round_trip<S: Pod + PartialEq>(
    device: &Device,
    layout: ScaleLayout,
    (linear, shape): (&[S], [usize; 3]),
    expected: &[S],
) -> Result<()> {
    let stale = |len| {
        device.upload::<S>(&bytemuck::pod_collect_to_vec(&vec![0x7Fu8; len * size_of::<S>()]))
    };
    let (len, stream) = (layout.stored_len(shape)?, device.stream()?);
    let (from, mut interleaved, mut back) =
        (device.upload(linear)?, stale(len)?, stale(linear.len())?);
    device
        .interleave_scales(from.view(shape)?, interleaved.view_mut([len])?, layout)
        .launch(&stream)?;
    device
        .deinterleave_scales(interleaved.view([len])?, back.view_mut(shape)?, layout)
        .launch(&stream)?;
    ensure!(interleaved.read(&stream)? == expected, "{shape:?} is wrong in {layout:?}");
    ensure!(back.read(&stream)? == linear, "{shape:?} does not come back from {layout:?}");
    Ok(())
}

fn interleave(machine: Machine) -> Result<()> {
    let (device, mut rng) = (machine.device(0)?, fastrand::Rng::with_seed(machine.seed));
    for _ in 0..30 {
        let shape @ [entries, rows, columns] = [rng.usize(..4), rng.usize(..270), rng.usize(..14)];
        let words: Vec<u32> = (0..entries * rows * columns).map(|_| rng.u32(..) | 1).collect();
        let bytes: Vec<u8> = words.iter().map(|&word| word as u8).collect();
        for layout in BYTE_LAYOUTS {
            let expected = reference_layout(layout).arrange(&bytes, [rows, columns]);
            round_trip(&device, layout, (&bytes, shape), &expected)?;
        }
        for layout in FLOAT_LAYOUTS {
            let expected = reference_layout(layout).arrange(&words, [rows, columns]);
            round_trip(&device, layout, (&words, shape), &expected)?;
        }
    }
    Ok(())
}

fn as_torchao(machine: Machine) -> Result<()> {
    let file = Tensors::read(&shared("vectors/quant/layout_128x4.safetensors")?)?;
    let (device, mut checked) = (machine.device(0)?, 0);
    for name in file.by_name.keys().filter_map(|name| name.strip_suffix(".linear")) {
        let [linear, tiled] = ["linear", "128x4"].map(|kind| file.get(&format!("{name}.{kind}")));
        let linear = linear.map(|linear| (&linear.bytes[..], linear.batched_shape()))?;
        round_trip(&device, ScaleLayout::Tiles128x4, linear, &tiled?.bytes)
            .context(name.to_owned())?;
        checked += 1;
    }
    ensure!(checked > 0, "there are no vectors");
    Ok(())
}
