//! A quantizing call, described without any memory.

use anyhow::{Context, Result};
use warpweld::{Device, Element, Format, ScaleLayout, ScaleRule, bf16};
use warpweld_reference::{Storage, sample};

use super::call::Placed;
use super::expected::Expected;
use crate::harness::Machine;
use crate::harness::image::{Packing, Skew};

/// A static format's scale, or NVFP4's global one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tensorwide {
    Absent,
    Encode(f32),
    Decode(f32),
    Computed,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub format: Format,
    pub shape: [usize; 3],
    pub layout: ScaleLayout,
    pub scale: Tensorwide,
    pub rule: Option<ScaleRule>,
    pub eps: Option<f32>,
    pub power_of_two: bool,
    /// Whether the scales of groups are UE8M0.
    pub in_bytes: bool,
    pub min_scale: bool,
    pub clamp: Option<[f32; 2]>,
    pub sums: bool,
    pub counts: Option<Vec<i32>>,
    /// The input is first cast to FP8, which has this scale.
    pub fp8_input: Option<Tensorwide>,
    pub residual: bool,
    pub norm: bool,
    pub norm_eps: f32,
    pub beta: bool,
    pub plain: bool,
    /// Of the wide tensors, and of the codes.
    pub skews: [Skew; 2],
    pub packing: Packing,
    pub seed: u64,
}

impl Case {
    pub fn new(format: Format, shape: [usize; 3]) -> Self {
        Self {
            format,
            shape,
            layout: ScaleLayout::Linear,
            scale: match format {
                Format::Int8 | Format::Fp8 => Tensorwide::Encode(23.5),
                Format::Nvfp4 => Tensorwide::Computed,
                _ => Tensorwide::Absent,
            },
            rule: None,
            eps: None,
            power_of_two: false,
            in_bytes: false,
            min_scale: false,
            clamp: None,
            sums: false,
            counts: None,
            fp8_input: None,
            residual: false,
            norm: false,
            norm_eps: 1e-5,
            beta: false,
            plain: false,
            skews: Default::default(),
            packing: Packing::Guarded,
            seed: 1,
        }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn scale_bytes(&self) -> usize {
        let mx_or_nv = matches!(self.format, Format::Nvfp4 | Format::Mxfp4 | Format::Mxfp8);
        if mx_or_nv || self.in_bytes { 1 } else { size_of::<f32>() }
    }

    /// Rows of an entry that count.
    pub fn valid_rows(&self, entry: usize) -> usize {
        self.counts.as_ref().map_or(self.shape[1], |counts| counts[entry] as usize)
    }

    pub fn sample<T: Storage>(&self) -> Vec<T> {
        sample::activations(self.seed, self.len())
    }

    /// Quantizes and dequantizes `x`, and compares every byte with the reference's.
    pub fn check<T: Element + Storage>(&self, devices: &[Device], x: &[T]) -> Result<Expected<T>> {
        let expected = Expected::new(self, x);
        for device in devices {
            let run = || {
                let (stream, placed) = (device.stream()?, Placed::new(device, self, &expected)?);
                placed.launch(&stream)?;
                placed.memory.check(&stream)
            };
            let (element, target) = (std::any::type_name::<T>(), device.info().target);
            run().with_context(|| format!("{element} on {target}: {self:?}"))?;
        }
        Ok(expected)
    }

    /// The same with sample data in `bf16`.
    pub fn check_sample(&self, machine: Machine) -> Result<()> {
        self.check::<bf16>(&machine.variants()?, &self.sample()).map(drop)
    }
}
