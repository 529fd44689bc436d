//! A quantizing case's buffers, and what they should hold.

use anyhow::{Error, Result};
use warpweld::{
    Buffer, DecodeScale, Device, EncodeScale, Format, Quantized, QuantizedMut, Stream, View,
    ViewMut, bf16,
};
use warpweld_reference::{Storage, compare, fused, sample};

use super::case::{Case, Work};
use crate::formats::{self, MULTIPLIER, recipe};
use crate::peer_library::address;

/// Large inputs repeat after this many rows, so the reference computes only those.
const PERIOD: usize = 256;
const EPS: f32 = 1e-6;

struct Set {
    x: Buffer<bf16>,
    residual: [Buffer<bf16>; 2],
    codes: Buffer<u8>,
    scales: Buffer<u8>,
}

pub struct Operands<'a> {
    device: &'a Device,
    case: Case,
    sets: Vec<Set>,
    calls: usize,
    gamma: Buffer<bf16>,
    multiplier: Buffer<EncodeScale>,
    /// The expected codes and dequantized values of one period.
    codes: Vec<u8>,
    decoded: Vec<bf16>,
    /// The expected scales of all rows.
    scales: Vec<u8>,
}

impl<'a> Operands<'a> {
    pub fn new(device: &'a Device, case: Case) -> Result<Self> {
        let (shape @ [rows, columns], (recipe, scale_bytes)) = (case.shape, recipe(case.format));
        let period = [rows.min(PERIOD), columns];
        let (repeats, fuses) = (rows / period[0], case.work == Work::Fused);
        let x = sample::activations::<bf16>(1, period[0] * columns);
        let residual = sample::activations::<bf16>(2, if fuses { x.len() } else { 0 });
        let gamma = sample::activations::<bf16>(3, columns);
        let y = match fuses {
            true => fused::rms_norm(&fused::add_residual(&x, &residual), &gamma, None, EPS),
            false => x.clone(),
        };
        let (codes, scales) =
            recipe.quantize(&y.iter().map(|y| y.widen()).collect::<Vec<_>>(), period);
        let decoded = recipe.dequantize((&codes, &scales), period, 1.0 / MULTIPLIER);
        let scales = formats::layout(case.layout)
            .arrange(&scales.repeat(repeats), recipe.scales_shape(shape));
        let bytes = |bits: u32| bits.to_le_bytes().into_iter().take(scale_bytes);
        let (codes, scales): (_, Vec<u8>) =
            (recipe.code().pack(&codes), scales.into_iter().flat_map(bytes).collect());

        let (x, residual) = (x.repeat(repeats), residual.repeat(repeats));
        let set = |_| {
            let (x, codes, scales) = match case.work {
                Work::Dequantize => (
                    device.zeros(x.len())?,
                    device.upload(&codes.repeat(repeats))?,
                    device.upload(&scales)?,
                ),
                _ => (
                    device.upload(&x)?,
                    device.zeros(codes.len() * repeats)?,
                    device.zeros(scales.len())?,
                ),
            };
            Ok(Set {
                x,
                residual: [device.upload(&residual)?, device.zeros(residual.len())?],
                codes,
                scales,
            })
        };
        Ok(Self {
            device,
            case,
            sets: (0..case.buffers()).map(set).collect::<Result<_>>()?,
            calls: 0,
            gamma: device.upload(&gamma)?,
            multiplier: device.upload(&[EncodeScale(MULTIPLIER)])?,
            codes,
            decoded: decoded.into_iter().map(bf16::from_f32).collect(),
            scales,
        })
    }

    /// The bytes that a call must read and write.
    pub fn least_bytes(&self) -> usize {
        let Set { x, residual, codes, scales } = &self.sets[0];
        (x.len() + 2 * residual[0].len()) * size_of::<bf16>() + codes.len() + scales.len()
    }

    /// Moves on to the next set, and returns the addresses of its values, codes and scales.
    /// A static format's scale is its multiplier.
    pub fn next_addresses(&mut self) -> Result<[u64; 3]> {
        self.calls += 1;
        let Set { x, codes, scales, .. } = &self.sets[self.calls % self.sets.len()];
        let scales = if scales.is_empty() { address(&self.multiplier) } else { address(scales) };
        Ok([address(x), address(codes), scales])
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let (Case { format, layout, shape, work }, [x, codes, scales]) =
            (self.case, self.next_addresses()?);
        let (codes_shape, len) = (format.codes_shape(shape)?, format.scales_len(layout, shape)?);
        let (multiplier, set) = (self.multiplier.view([1])?, self.calls % self.sets.len());
        macro_rules! with {
            ($tensor:ident :: $constructor:ident, $view:ident $(, $scale:ty)?) => {
                $tensor::$constructor$(::<$scale>)?($view::from_raw(codes, codes_shape), $view::from_raw(scales, [len]))
            };
        }
        // SAFETY: the addresses are those of buffers of these sizes, which only this stream uses.
        unsafe {
            if work == Work::Dequantize {
                let from = match format {
                    Format::Nvfp4 => with!(Quantized::nvfp4, View).global_scale(multiplier),
                    _ => with!(Quantized::fp8_per_token, View),
                };
                let output = ViewMut::<bf16, 2>::from_raw(x, shape);
                return Ok(self.device.dequantize(from.layout(layout), output).launch(stream)?);
            }
            let to = match format {
                Format::Int8 => QuantizedMut::int8(ViewMut::from_raw(codes, shape), multiplier),
                Format::Fp8 => QuantizedMut::fp8(ViewMut::from_raw(codes, shape), multiplier),
                Format::Int8PerToken => with!(QuantizedMut::int8_per_token, ViewMut),
                Format::Fp8PerToken => with!(QuantizedMut::fp8_per_token, ViewMut),
                Format::Fp8PerGroup => with!(QuantizedMut::fp8_per_group, ViewMut, DecodeScale),
                Format::Fp8PerBlock => with!(QuantizedMut::fp8_per_block, ViewMut, DecodeScale),
                Format::Nvfp4 => with!(QuantizedMut::nvfp4, ViewMut).global_scale(multiplier),
                Format::Mxfp4 => with!(QuantizedMut::mxfp4, ViewMut),
                _ => with!(QuantizedMut::mxfp8, ViewMut),
            };
            let mut call =
                self.device.quantize(View::<bf16, 2>::from_raw(x, shape), to.layout(layout));
            if work == Work::Fused {
                let [residual, residual_out] = &mut self.sets[set].residual;
                call = call
                    .add_residual_from(residual.view(shape)?)
                    .residual_out(residual_out.view_mut(shape)?);
                call = call.rms_norm(self.gamma.view([shape[1]])?, EPS);
            }
            Ok(call.launch(stream)?)
        }
    }

    /// Checks the first set's outputs. Codes may be off by `steps`, and scales are checked only if
    /// `steps` is 0. It then overwrites the codes, so that the next check needs new ones.
    pub fn check(&mut self, stream: &Stream, steps: u8) -> Result<()> {
        let Set { x, codes, scales, .. } = &mut self.sets[0];
        if self.case.work == Work::Dequantize {
            let same = |found| compare::same_floats("x", found, &self.decoded);
            return x
                .read(stream)?
                .chunks(self.decoded.len())
                .try_for_each(same)
                .map_err(Error::msg);
        }
        let near = |a: &u8, b: &u8| (a.wrapping_sub(*b) as i8).unsigned_abs() <= steps;
        let mut found = codes.read(stream)?;
        for period in found.chunks(self.codes.len()).filter(|&period| period != self.codes) {
            compare::all("codes", period, &self.codes, near).map_err(Error::msg)?;
        }
        if steps == 0 {
            compare::same_bytes("scales", &scales.read(stream)?, &self.scales)
                .map_err(Error::msg)?;
        }
        found.fill(0x55);
        Ok(codes.write(stream, &found)?)
    }
}
