//! An activation's call, described without any memory.

use anyhow::{Context, Result};
use warpweld::{Activation, Device, Element, Format, ScaleLayout};
use warpweld_reference::Storage;

use super::memory::UploadedCase;

/// How far a tensor is from being aligned and contiguous, in elements.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gaps {
    pub before: usize,
    pub after_row: usize,
    pub after_entry: usize,
}

/// NVFP4's global scales, with their number.
#[derive(Clone, Copy, Debug)]
pub enum GlobalScales {
    Given(usize),
    Computed(usize),
}

#[derive(Clone, Debug)]
pub struct Case {
    pub activation: Activation,
    /// The numbers of entries, of rows, and of results from each row.
    pub shape: [usize; 3],
    /// Whether the outputs have each entry as one row, as they may have a token's heads.
    pub joined: bool,
    /// The gaps of the input.
    pub gaps: Gaps,
    /// The gaps of the up projection, if that is a tensor of its own.
    pub up: Option<Gaps>,
    pub gate_factor: Option<f32>,
    pub bias: bool,
    /// The unused elements after each row of the plain output, if there is one.
    pub plain: Option<usize>,
    pub format: Option<Format>,
    pub layout: ScaleLayout,
    pub global_scales: GlobalScales,
    /// Whether a per-token format also stores row sums.
    pub sums: bool,
    pub counts: Option<Vec<i32>>,
    pub seed: u64,
}

impl Case {
    /// A contiguous call to this format, or else to a plain output.
    pub fn new(activation: Activation, shape: [usize; 3], format: Option<Format>) -> Self {
        Self {
            activation,
            shape,
            joined: false,
            gaps: Gaps::default(),
            up: None,
            gate_factor: None,
            bias: false,
            plain: format.is_none().then_some(0),
            format,
            layout: ScaleLayout::Linear,
            global_scales: GlobalScales::Given(1),
            sums: false,
            counts: None,
            seed: 1,
        }
    }

    pub fn result_shape(&self) -> Vec<usize> {
        let [entries, rows, width] = self.shape;
        if self.joined { vec![entries, rows * width] } else { self.shape.into() }
    }

    /// Makes the call, and compares every byte of its outputs.
    pub fn check<T: Element + Storage>(&self, device: &Device) -> Result<()> {
        let run = || {
            let (stream, mut uploaded) = (device.stream()?, UploadedCase::<T>::new(device, self)?);
            uploaded.launch(&stream)?;
            uploaded.check(&stream)
        };
        let (element, target) = (std::any::type_name::<T>(), device.info().target);
        run().with_context(|| format!("{element} on {target}: {self:?}"))
    }
}
