//! Checks each instruction's CPU model against the GPU. The conversions have their own tests.

use anyhow::{Error, Result, ensure};
use bytemuck::Pod;
use warpweld::internals;
use warpweld::{Device, Half, Simulator, Target, bf16, f16};
use warpweld_reference::{Storage, compare};
use warpweld_simt::bulk::TensorMap;
use warpweld_simt::entry::Kernel;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_test_kernels::tiles::{LINES, SHARED_BYTES, TileParams};
use warpweld_test_kernels::{self as kernels, EXCHANGE_SHARED_BYTES, ProbeParams, RESULTS};

use crate::harness::{Machine, Test, load};

const THREADS: usize = 128;

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("models/arithmetic", arithmetic).only(|machine| !machine.simulated),
        Test::on_each_target("models/lanes", lanes).only(|machine| !machine.simulated),
        Test::alone("models/exchanges", exchanges).only(|machine| !machine.simulated),
        Test::alone("models/tiles", |machine| {
            tiles::<bf16>(machine, &kernels::probe_tiles_bf16)?;
            tiles::<f16>(machine, &kernels::probe_tiles_f16)
        })
        .only(|machine| !machine.simulated),
    ]
}

fn probe<Results: Pod>(
    device: &Device,
    kernel: &'static Kernel<ProbeParams>,
    operands: &[[u32; 3]],
) -> Result<Vec<Results>> {
    let len = operands.len();
    ensure!(len.is_multiple_of(2 * THREADS));
    let (operands, mut results) = (device.upload(operands)?, device.zeros(len)?);
    let params = ProbeParams {
        operands: DevPtr::new(operands.view([len])?.address()),
        results: DevPtr::new(results.view_mut([len])?.address()),
    };
    let (kernel, stream) = (load(device, kernel)?, device.stream()?);
    let cluster = if device.info().target == Target::Sm80 { 1 } else { 2 };
    let call = kernel.call(params).blocks(len / THREADS).cluster(cluster);
    // SAFETY: there are operands and results for each thread, and the launch suits either probe.
    unsafe { call.shared_bytes(EXCHANGE_SHARED_BYTES as usize).launch(&stream) }?;
    Ok(results.read(&stream)?)
}

/// Tries every upper 16 bits of an `f32`, with lower bits at and next to the ties of each narrow
/// type.
fn arithmetic(machine: Machine) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(machine.seed);
    let mut operands = Vec::new();
    for upper in 0..=u32::from(u16::MAX) {
        for lower in [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF] {
            let [edge, any, addend] = [upper << 16 | lower, rng.u32(..), rng.u32(..)];
            operands.extend([[edge, any, addend], [any, edge, addend]]);
        }
    }
    let found: Vec<[u32; kernels::ARITHMETIC_RESULTS]> =
        probe(&machine.device(0)?, &kernels::probe_arithmetic, &operands)?;
    for (operands, found) in operands.into_iter().zip(found) {
        let model = kernels::arithmetic(operands);
        ensure!(found == model, "{operands:x?} give {found:x?}, but the models {model:x?}");
    }
    Ok(())
}

/// Pairs every 16-bit value with itself, its negative, a value of similar size and a random value.
fn lanes(machine: Machine) -> Result<()> {
    /// Unpacks each lane, with `None` for any NaN. There are three results each for `f32`, `f16`
    /// and `bf16`.
    fn canonical_lanes(results: [u32; RESULTS]) -> [[Option<u32>; 2]; RESULTS] {
        fn lane<T: Storage>(bits: u32) -> Option<u32> {
            Some(T::with_bits(bits)).filter(|value| !value.is_nan()).map(T::bits)
        }
        std::array::from_fn(|index| {
            let (word, read) =
                (results[index], [lane::<f32>, lane::<f16>, lane::<bf16>][index / 3]);
            [read(word), read(word >> 16)]
        })
    }
    let mut rng = fastrand::Rng::with_seed(machine.seed);
    let mut operands = Vec::new();
    for half in 0..=u32::from(u16::MAX) {
        for a in [half << 16, half << 16 | half] {
            let others =
                [a, a ^ 0x8000_0000, a ^ 0x8000, a ^ rng.u32(..) & 0x8FFF_8FFF, rng.u32(..)];
            operands.extend(others.map(|b| [a, b, 0]));
        }
    }
    let found = probe(&machine.device(0)?, &kernels::probe_lanes, &operands)?;
    for (operands, found) in operands.into_iter().zip(found) {
        let model = kernels::lanewise(operands);
        let agree = canonical_lanes(found) == canonical_lanes(model);
        ensure!(agree, "{operands:x?} give {found:x?}, but the models {model:x?}");
    }
    Ok(())
}

fn exchanges(machine: Machine) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(machine.seed);
    let operands: Vec<_> = (0..32 * THREADS).map(|_| [(); 3].map(|()| rng.u32(..))).collect();
    let gpu = machine.device(0)?;
    let simulator = Simulator::new(machine.seed)?.device().with_target(gpu.info().target)?;
    let [found, model] = [gpu, simulator]
        .map(|on| probe::<[u32; RESULTS]>(&on, &kernels::probe_exchanges, &operands));
    compare::all("results", &found?, &model?, |a, b| a == b).map_err(Error::msg)
}

fn tiles<T: Half + Storage>(machine: Machine, kernel: &'static Kernel<TileParams>) -> Result<()> {
    // The TMA copy reaches past this tensor's last row and column.
    const SHAPE: [u64; 3] = [70, 3, 88];
    let mut rng = fastrand::Rng::with_seed(machine.seed);
    let numbers = (0..SHAPE.iter().product()).map(|_| T::round_from(rng.i8(-9..10).into()));
    let numbers: Vec<T> = numbers.collect();
    let run = |device: &Device| -> Result<Vec<Line>> {
        let (tensor, mut results) = (device.upload(&numbers)?, device.zeros(THREADS * LINES)?);
        let address = tensor.view([numbers.len()])?.address();
        let map = match device.info().target {
            Target::Sm90a => {
                internals::tensor_map(device, address, SHAPE, [6 * SHAPE[2], 2 * SHAPE[2]])?
            }
            _ => TensorMap([0; 16]),
        };
        let to = DevPtr::new(results.view_mut([THREADS * LINES])?.address());
        let params = TileParams {
            map,
            tile: DevPtr::new(address),
            results: to,
            index: [11, 2, 32],
            padding: 0,
        };
        let (kernel, stream) = (load(device, kernel)?, device.stream()?);
        // SAFETY: the tensor has more than a tile, and there are results for each thread.
        unsafe { kernel.call(params).shared_bytes(SHARED_BYTES as usize).launch(&stream) }?;
        Ok(results.read(&stream)?)
    };
    let gpu = machine.device(0)?;
    let (found, model) =
        (run(&gpu)?, run(&Simulator::new(machine.seed)?.device().with_target(gpu.info().target)?)?);
    let close = |(a, b): (&u32, &u32)| (f32::from_bits(*a) / f32::from_bits(*b) - 1.0).abs() < 1e-5;
    for line in 0..LINES {
        let [found, model] =
            [&found, &model].map(|all| Vec::from_iter(all.chunks(LINES).map(|own| own[line])));
        let agree = |a: &Line, b: &Line| a == b || line == 0 && a.iter().zip(b).all(close);
        compare::all(&format!("line {line}"), &found, &model, agree).map_err(Error::msg)?;
    }
    Ok(())
}
