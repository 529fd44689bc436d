//! Tensors whose offsets need more than 32 bits. Only their last rows hold data, and are checked.

use std::marker::PhantomData;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use warpweld::{Buffer, Format, ScaleLayout, View, ViewMut, bf16};
use warpweld_reference::compare;
use warpweld_reference::layout::Layout;

use super::FORMATS;
use super::call::{Addresses, Call, address};
use super::case::{Case, PerTensorScale};
use super::expected::Expected;
use crate::harness::{Rank, Test};

/// The rows that hold data. In both layouts that are tried, their scales are the last in the buffer.
const TAIL_ROWS: usize = 128;

pub fn tests() -> Vec<Test> {
    vec![Test::threads("quant/huge", &[1], huge)]
}

fn huge(rank: &Rank) -> Result<()> {
    let [rows, columns] = rank.machine.scale([256, 128], [65_536, 34_816]);
    let long = rank.machine.scale(1 << 12, 1 << 32);
    let memory = Memory::new(rank, (rows * columns).max(long + 16))?;
    for format in FORMATS {
        let layout =
            if format == Format::Nvfp4 { ScaleLayout::Tiles128x4 } else { ScaleLayout::Linear };
        let tail = Case { layout, ..Case::new(format, [1, TAIL_ROWS, columns]) };
        memory.check(&tail, [1, rows, columns]).with_context(|| format!("{format:?}"))?;
    }
    let fused = Case { norm: true, ..Case::new(Format::Mxfp8, [1, TAIL_ROWS, columns]) };
    memory.check(&fused, [1, rows, columns]).context("fused")?;
    let fp8_input = Some(PerTensorScale::Absent);
    let from_fp8 = Case {
        fp8_input,
        scale: PerTensorScale::Encode(3.0),
        ..Case::new(Format::Nvfp4, [1, TAIL_ROWS, columns])
    };
    memory.check(&from_fp8, [1, rows, columns]).context("from FP8")?;
    memory.check_interleave([rows, columns]).context("interleave")?;
    for extra in [8, 16] {
        memory
            .check(&Case::new(Format::Int8, [1, 1, 1024]), [1, 1, long + extra])
            .context("one row")?;
    }
    Ok(())
}

struct Memory<'a> {
    rank: &'a Rank<'a>,
    x: Buffer<bf16>,
    decoded: Buffer<bf16>,
    codes: Buffer<u8>,
    scales: Buffer<u8>,
}

impl<'a> Memory<'a> {
    fn new(rank: &'a Rank<'a>, len: usize) -> Result<Self> {
        let device = &rank.device;
        let (x, decoded) = (device.zeros(len)?, device.zeros(len)?);
        Ok(Self { rank, x, decoded, codes: device.zeros(len)?, scales: device.zeros(len / 16)? })
    }

    /// Runs the call of `tail` on a larger tensor of `shape`, which ends with the input of `tail`.
    fn check(&self, tail: &Case, shape: [usize; 3]) -> Result<()> {
        let Rank { device, stream, .. } = self.rank;
        let (case, format) = (Case { shape, ..tail.clone() }, tail.format);
        let expected = Expected::<bf16>::new(tail, &tail.sample());
        let gamma = device.upload(&expected.gamma)?;
        let scale =
            if tail.scale == PerTensorScale::Computed { f32::NAN } else { expected.global_scale };
        let (scale, codes_shape) = (device.upload(&[scale])?, format.codes_shape(shape)?);
        let addresses = Addresses::from([
            ("x", (address(&self.x)?, shape[2])),
            ("decoded", (address(&self.decoded)?, shape[2])),
            ("codes", (address(&self.codes)?, codes_shape[2])),
            ("scales", (address(&self.scales)?, 0)),
            ("scale", (address(&scale)?, 0)),
            ("gamma", (address(&gamma)?, 0)),
        ]);
        match tail.fp8_input {
            Some(_) => self.write_end(case.len(), &expected.fp8_input),
            None => self.write_end(2 * case.len(), bytemuck::cast_slice(&expected.x)),
        }?;
        let call = Call::<bf16> { device, case: &case, addresses, element: PhantomData };
        call.quantize(stream)?;
        call.dequantize(stream)?;

        let scale_bytes = format.scales_len(case.layout, shape)? * case.scale_bytes();
        for (name, bytes, expected) in [
            ("codes", codes_shape.iter().product(), &expected.code.pack(&expected.codes)[..]),
            ("scales", scale_bytes, &expected.scales),
            ("decoded", 2 * case.len(), bytemuck::cast_slice(&expected.decoded)),
        ] {
            self.check_end(name, call.addresses[name].0 + bytes as u64, expected)?;
        }
        Ok(())
    }

    fn check_interleave(&self, shape @ [rows, columns]: [usize; 2]) -> Result<()> {
        let tail: Vec<u8> = (0..TAIL_ROWS * columns).map(|index| (index % 251) as u8).collect();
        let (len, to) = (rows * columns, address(&self.codes)?);
        self.write_end(len, &tail)?;
        // SAFETY: both buffers hold at least `len` bytes, and `check_end` waits for the work.
        let (linear, tiled) = unsafe {
            (View::<u8, 2>::from_raw(address(&self.x)?, shape), ViewMut::from_raw(to, [len]))
        };
        let call = self.rank.device.interleave_scales(linear, tiled, ScaleLayout::Tiles128x4);
        call.launch(&self.rank.stream)?;
        self.check_end(
            "tiled",
            to + len as u64,
            &Layout::Tiles128x4.arrange(&tail, [TAIL_ROWS, columns]),
        )
    }

    /// Writes `bytes` into `x`, so that they end at offset `len`.
    fn write_end(&self, len: usize, bytes: &[u8]) -> Result<()> {
        let (from, to) =
            (self.rank.device.upload(bytes)?, address(&self.x)? + (len - bytes.len()) as u64);
        // SAFETY: both ranges are within buffers that outlive the wait.
        unsafe { self.rank.copy_late(address(&from)?, to, bytes.len(), Duration::ZERO) }?;
        Ok(self.rank.stream.synchronize()?)
    }

    /// Compares the bytes that end at the address `end`.
    fn check_end(&self, name: &str, end: u64, expected: &[u8]) -> Result<()> {
        let (found, len) = (self.rank.device.zeros::<u8>(expected.len())?, expected.len());
        // SAFETY: both ranges are within buffers that outlive the read below, which waits for the copy.
        unsafe { self.rank.copy_late(end - len as u64, address(&found)?, len, Duration::ZERO) }?;
        compare::same_bytes(name, &found.read(&self.rank.stream)?, expected).map_err(Error::msg)
    }
}
