//! A tensor of an input file, and the exact conversion of its elements to the type that a kernel needs.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, pod_read_unaligned as read};
use safetensors::Dtype;
use warpweld::{DType, bf16, f16};
use warpweld_reference::casts::{Code, e8m0_up, from_e8m0};

use super::dtype::file_dtype;

/// A tensor as a file holds it.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

/// Drops the axes of length 1. Shapes that are then equal hold the same elements in the same order.
pub fn without_ones(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&length| length != 1).collect()
}

/// The function that turns an element's bytes into its value. It rounds only integers beyond 2^53, which
/// no operand can hold.
fn decoder(dtype: Dtype) -> Option<fn(&[u8]) -> f64> {
    Some(match dtype {
        Dtype::BOOL | Dtype::U8 => |bytes| bytes[0].into(),
        Dtype::I8 => |bytes| read::<i8>(bytes).into(),
        Dtype::I16 => |bytes| read::<i16>(bytes).into(),
        Dtype::U16 => |bytes| read::<u16>(bytes).into(),
        Dtype::I32 => |bytes| read::<i32>(bytes).into(),
        Dtype::U32 => |bytes| read::<u32>(bytes).into(),
        Dtype::I64 => |bytes| read::<i64>(bytes) as f64,
        Dtype::U64 => |bytes| read::<u64>(bytes) as f64,
        Dtype::F8_E4M3 => |bytes| Code::E4m3.decode(bytes[0]).into(),
        Dtype::F8_E8M0 => |bytes| from_e8m0(bytes[0]).into(),
        Dtype::F16 => |bytes| read::<f16>(bytes).into(),
        Dtype::BF16 => |bytes| read::<bf16>(bytes).into(),
        Dtype::F32 => |bytes| read::<f32>(bytes).into(),
        Dtype::F64 => read::<f64>,
        _ => return None,
    })
}

/// The function that turns a value into the bits of a nearby element. It is exact if the type can hold
/// the value.
fn encoder(dtype: Dtype) -> Option<fn(f64) -> u32> {
    Some(match dtype {
        Dtype::I32 => |value| (value as i32).cast_unsigned(),
        Dtype::F8_E4M3 => |value| Code::E4m3.encode(value as f32).into(),
        Dtype::F8_E8M0 => |value| if value.is_nan() { 255 } else { e8m0_up(value as f32).into() },
        Dtype::F16 => |value| f16::from_f64(value).to_bits().into(),
        Dtype::BF16 => |value| bf16::from_f64(value).to_bits().into(),
        Dtype::F32 => |value| (value as f32).to_bits(),
        _ => return None,
    })
}

impl<'a> Tensor<'a> {
    /// The library's type for this tensor, which must be one of the `allowed`. No kernel takes F64, which
    /// numpy writes by default, so F64 counts as F32.
    pub fn compute_dtype(self, allowed: &[DType]) -> Result<DType> {
        let Self { name, dtype, .. } = self;
        let wanted = if dtype == Dtype::F64 { Dtype::F32 } else { dtype };
        allowed.iter().copied().find(|&dtype| file_dtype(dtype) == wanted).with_context(|| {
            let names: Vec<_> =
                allowed.iter().map(|&dtype| file_dtype(dtype).to_string()).collect();
            let needed = match &names[..] {
                [others @ .., last] if !others.is_empty() => {
                    format!("{} or {last}", others.join(", "))
                }
                _ => names.concat(),
            };
            format!("`{name}` has type {dtype}, but {needed} is needed")
        })
    }

    /// The value of each element.
    pub fn numbers(self) -> Result<impl Iterator<Item = f64>> {
        let Self { name, dtype, bytes, .. } = self;
        let decode =
            decoder(dtype).with_context(|| format!("`{name}` cannot have type {dtype}"))?;
        Ok(bytes.chunks_exact(dtype.bitsize() / 8).map(decode))
    }

    /// The elements' bytes in another type, which must hold each of them exactly.
    pub fn bytes_as(self, dtype: Dtype) -> Result<Cow<'a, [u8]>> {
        self.convert(dtype, |given, stored| given == stored)
    }

    /// The elements as `T`, which is the Rust type of `dtype`. The tensor must have this shape.
    pub fn values<T: Pod>(self, dtype: Dtype, shape: &[usize]) -> Result<Vec<T>> {
        self.require_shape(shape)?;
        Ok(bytemuck::pod_collect_to_vec(&self.bytes_as(dtype)?))
    }

    /// The elements of an operand that kernels take in `f32`. An F64 is rounded to the nearest `f32`, as a
    /// parameter in JSON is. One that would overflow is refused.
    pub fn floats(self) -> Result<Vec<f32>> {
        let is_kept = |given: f64, stored: f64| {
            given == stored || (self.dtype == Dtype::F64 && stored.is_finite())
        };
        Ok(bytemuck::pod_collect_to_vec(&self.convert(Dtype::F32, is_kept)?))
    }

    /// Refuses a shape that differs from `needed` in more than axes of length 1.
    pub fn require_shape(self, needed: &[usize]) -> Result<()> {
        let Self { name, shape, .. } = self;
        ensure!(
            without_ones(shape) == without_ones(needed),
            "`{name}` has shape {shape:?}, but {needed:?} is needed"
        );
        Ok(())
    }

    /// Converts each element, and refuses the tensor unless `is_kept(given, stored)` holds for all.
    fn convert(self, to: Dtype, is_kept: impl Fn(f64, f64) -> bool) -> Result<Cow<'a, [u8]>> {
        let Self { name, dtype, bytes, .. } = self;
        if dtype == to {
            return Ok(bytes.into());
        }
        let mismatch = || format!("`{name}` has type {dtype}, but {to} is needed");
        let (encode, decode) = encoder(to).zip(decoder(to)).with_context(mismatch)?;
        let mut converted = Vec::new();
        for (index, given) in self.numbers().ok().with_context(mismatch)?.enumerate() {
            let element = &encode(given).to_le_bytes()[..to.bitsize() / 8];
            let stored = decode(element);
            ensure!(
                is_kept(given, stored) || (given.is_nan() && stored.is_nan()),
                "{}, which cannot hold its element {index}, {given:?}; convert the tensor first",
                mismatch()
            );
            converted.extend_from_slice(element);
        }
        Ok(converted.into())
    }
}
