//! Test tensors of any float type and any order of axes, with guard bytes in their gaps.

use anyhow::{Result, ensure};
use warpweld::{Buffer, DType, Device, Stream, TensorMut, TensorRef, bf16, f16};
use warpweld_reference::{Storage, sample};

use crate::harness::image::Misalignment;

pub const FLOATS: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];
/// The byte that fills the gaps. It makes NaN of every float type.
const GUARD: u8 = 0xFF;

/// The bytes of `value`, rounded to `dtype`.
fn encode(dtype: DType, value: f32) -> [u8; 4] {
    let bits = match dtype {
        DType::Bf16 => bf16::round_from(value).bits(),
        DType::F16 => f16::round_from(value).bits(),
        _ => value.to_bits(),
    };
    bits.to_le_bytes()
}

fn decode(dtype: DType, bytes: &[u8]) -> f32 {
    let bits =
        bytes[..dtype.bytes()].iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    match dtype {
        DType::Bf16 => bf16::with_bits(bits).widen(),
        DType::F16 => f16::with_bits(bits).widen(),
        _ => f32::from_bits(bits),
    }
}

pub fn rounded(dtype: DType, value: f32) -> f32 {
    decode(dtype, &encode(dtype, value))
}

/// Random values from `-bound` to `bound` that `dtype` holds exactly.
pub fn random(rng: &mut fastrand::Rng, dtype: DType, len: usize, bound: f32) -> Vec<f32> {
    let values = sample::uniform::<f32>(rng, len, [-bound, bound]);
    values.into_iter().map(|value| rounded(dtype, value)).collect()
}

/// Tests whether a value is within half an ulp of `dtype`, plus a margin for the arithmetic in `f32`. NaN
/// matches only NaN.
pub fn rounds_to(dtype: DType) -> impl Fn(&f32, &f64) -> bool {
    let epsilon = match dtype {
        DType::Bf16 => f64::from(bf16::EPSILON),
        DType::F16 => f64::from(f16::EPSILON),
        _ => 4e-6,
    };
    move |&found, &expected| {
        (f64::from(found) - expected).abs() <= 0.51 * epsilon * expected.abs() + 2e-6
            || found.is_nan() && expected.is_nan()
    }
}

/// A tensor on the device, which ends where its allocation ends.
pub struct Strided {
    buffer: Buffer<u8>,
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    shift: usize,
}

impl Strided {
    /// Uploads values that come in row-major order. `order` lists the axes from the outermost in memory to the
    /// dense one. The padding is added to every stride but that of the dense axis.
    pub fn new(
        device: &Device,
        (dtype, shape): (DType, &[usize]),
        (order, skew): (&[usize], Misalignment),
        values: &[f32],
    ) -> Result<Self> {
        let (mut strides, mut stride) = (vec![0; shape.len()], 1);
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride = stride * shape[axis] + skew.padding;
        }
        let places = Vec::from_iter(places(shape, &strides, skew.shift));
        let len = places.iter().max().map_or(skew.shift, |last| last + 1);
        let (size, mut bytes) = (dtype.bytes(), vec![GUARD; len * dtype.bytes()]);
        for (place, &value) in places.into_iter().zip(values) {
            bytes[place * size..][..size].copy_from_slice(&encode(dtype, value)[..size]);
        }
        Ok(Self {
            buffer: device.upload(&bytes)?,
            dtype,
            shape: shape.into(),
            strides,
            shift: skew.shift,
        })
    }

    /// Uploads a tensor whose axes keep their order.
    pub fn row_major(
        device: &Device,
        (dtype, shape): (DType, &[usize]),
        skew: Misalignment,
        values: &[f32],
    ) -> Result<Self> {
        Self::new(device, (dtype, shape), (&Vec::from_iter(0..shape.len()), skew), values)
    }

    pub fn tensor(&self) -> Result<TensorRef<'_>> {
        let all = self.buffer.tensor(self.dtype, &[self.buffer.len() / self.dtype.bytes()])?;
        Ok(all.as_strided(&self.shape, &self.strides, self.shift)?)
    }

    pub fn tensor_mut(&mut self) -> Result<TensorMut<'_>> {
        let len = self.buffer.len() / self.dtype.bytes();
        let all = self.buffer.tensor_mut(self.dtype, &[len])?;
        Ok(all.as_strided(&self.shape, &self.strides, self.shift)?)
    }

    /// Reads the elements in row-major order, and fails if anything was written to the gaps.
    pub fn read(&self, stream: &Stream) -> Result<Vec<f32>> {
        let (size, mut bytes) = (self.dtype.bytes(), self.buffer.read(stream)?);
        let values = Vec::from_iter(places(&self.shape, &self.strides, self.shift).map(|place| {
            let element = &mut bytes[place * size..][..size];
            let value = decode(self.dtype, element);
            element.fill(GUARD);
            value
        }));
        ensure!(
            bytes.iter().all(|&byte| byte == GUARD),
            "something was written to a tensor's gaps"
        );
        Ok(values)
    }
}

/// The index in memory of each element, in row-major order.
fn places(shape: &[usize], strides: &[usize], shift: usize) -> impl Iterator<Item = usize> {
    (0..shape.iter().product()).map(move |mut index: usize| {
        let mut place = shift;
        for (length, stride) in shape.iter().zip(strides).rev() {
            (place, index) = (place + index % length * stride, index / length);
        }
        place
    })
}
