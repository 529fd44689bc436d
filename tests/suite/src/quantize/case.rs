//! A quantizing call, described without any memory.

use anyhow::{Context, Result};
use warpweld::{Device, Element, Format, ScaleLayout, ScaleRule, bf16};
use warpweld_reference::{Storage, sample};

use super::call::UploadedCase;
use super::expected::Expected;
use crate::harness::Machine;
use crate::harness::image::{Misalignment, Packing};

/// The scale of a static format, or NVFP4's global scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PerTensorScale {
    Absent,
    Encode(f32),
    Decode(f32),
    Computed,
}

/// Which values share one of NVFP4's global scales.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    Tensor,
    Entry,
    Row,
}

/// The format, shape and options of a call.
#[derive(Clone, Debug)]
pub struct Case {
    pub format: Format,
    /// The numbers of entries, rows and columns.
    pub shape: [usize; 3],
    pub layout: ScaleLayout,
    /// The length of a row of codes in elements, if it is padded to whole blocks.
    pub padded_columns: Option<usize>,
    pub scale: PerTensorScale,
    pub scope: Scope,
    /// Successive given scales are `scale` times each of these in turn.
    pub scale_factors: &'static [f32],
    pub rule: Option<ScaleRule>,
    pub eps: Option<f32>,
    pub power_of_two: bool,
    /// Whether the scales of groups are UE8M0.
    pub in_bytes: bool,
    pub min_scale: bool,
    pub clamp: Option<[f32; 2]>,
    /// Whether the call stores row sums.
    pub sums: bool,
    /// The row counts.
    pub counts: Option<Vec<i32>>,
    /// If set, the input is first cast to FP8, and the call gives it this scale.
    pub fp8_input: Option<PerTensorScale>,
    pub residual: bool,
    pub norm: bool,
    pub norm_eps: f32,
    pub beta: bool,
    /// Whether the call also stores the unquantized output `y`.
    pub plain: bool,
    /// The misalignment and row padding of the unquantized tensors, and those of the codes.
    pub skews: [Misalignment; 2],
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
                Format::Int8 | Format::Fp8 => PerTensorScale::Encode(23.5),
                Format::Nvfp4 => PerTensorScale::Computed,
                _ => PerTensorScale::Absent,
            },
            scope: Scope::Tensor,
            scale_factors: &[1.0, 0.37, 5.5, 0.011, 1.9],
            padded_columns: None,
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

    /// The shape that the codes and the scales are made for.
    pub fn padded_shape(&self) -> [usize; 3] {
        let [entries, rows, columns] = self.shape;
        [entries, rows, self.padded_columns.unwrap_or(columns)]
    }

    /// The number of static or global scales.
    pub fn scales(&self) -> usize {
        match self.scope {
            Scope::Tensor => 1,
            Scope::Entry => self.shape[0],
            Scope::Row => self.shape[0] * self.shape[1],
        }
    }

    /// The static or global scale that has this index.
    pub fn nth_scale(&self, index: usize) -> PerTensorScale {
        let factor = self.scale_factors[index % self.scale_factors.len()];
        match self.scale {
            PerTensorScale::Encode(scale) => PerTensorScale::Encode(scale * factor),
            PerTensorScale::Decode(scale) => PerTensorScale::Decode(scale * factor),
            other => other,
        }
    }

    pub fn scale_bytes(&self) -> usize {
        let mx_or_nv = matches!(self.format, Format::Nvfp4 | Format::Mxfp4 | Format::Mxfp8);
        if mx_or_nv || self.in_bytes { 1 } else { size_of::<f32>() }
    }

    /// The number of valid rows in an entry.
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
                let (stream, uploaded) =
                    (device.stream()?, UploadedCase::new(device, self, &expected)?);
                uploaded.launch(&stream)?;
                uploaded.memory.check(&stream)
            };
            let (element, target) = (std::any::type_name::<T>(), device.info().target);
            run().with_context(|| format!("{element} on {target}: {self:?}"))?;
        }
        Ok(expected)
    }

    /// As [`Self::check`], with sample data in `bf16`.
    pub fn check_sample(&self, machine: Machine) -> Result<()> {
        self.check::<bf16>(&machine.variants()?, &self.sample()).map(drop)
    }
}
