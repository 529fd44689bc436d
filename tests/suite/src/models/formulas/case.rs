//! One case's tensors, and how near a result must be to the expected one.

use anyhow::{Result, ensure};
use warpweld::{Device, Stream};

use crate::harness::Machine;
use crate::models::matrix::{Matrix, Tensor};
use crate::models::vectors;

/// An error is counted in units of bf16's last place, at the expected value or at `floor` if that is larger.
#[derive(Clone, Copy)]
pub struct Bound {
    pub ulps: f32,
    /// The magnitude below which the expected values have lost their relative accuracy.
    pub floor: f32,
    /// The share of the elements that may be above the floor and differ at all.
    pub share: f32,
}

pub const SAME: Bound = Bound { ulps: 0.0, floor: 0.0, share: 0.0 };
/// Both round to bf16 at the same points, but their steps in `f32` differ in the last bits.
pub const NEARLY_SAME: Bound = Bound { ulps: 1.0, floor: 0.0, share: 0.01 };
/// transformers also rounds the normalised row before it applies the weight, and warpweld does not.
pub const ONE_MORE_ROUNDING: Bound = Bound { ulps: 1.0, floor: 0.0, share: 0.35 };

pub struct Case {
    pub device: Device,
    pub stream: Stream,
    name: &'static str,
}

impl Case {
    pub fn new(machine: Machine, name: &'static str) -> Result<Self> {
        let device = machine.device(0)?;
        Ok(Self { stream: device.stream()?, device, name })
    }

    pub fn load(&self, name: &str) -> Result<Matrix> {
        vectors::load(self.name, name)
    }

    pub fn upload(&self, name: &str) -> Result<Tensor> {
        self.load(name)?.to(&self.device)
    }

    pub fn expect(&self, name: &str, found: &Tensor, bound: Bound) -> Result<()> {
        self.compare(name, &found.read(&self.stream)?, bound)
    }

    pub fn compare(&self, name: &str, found: &Matrix, bound: Bound) -> Result<()> {
        let (expected, name) = (self.load(name)?.values, format!("{}/{name}", self.name));
        ensure!(found.values.len() == expected.len(), "`{name}` has another length");
        let mut different = 0;
        for (index, (found, expected)) in found.values.iter().zip(&expected).enumerate() {
            let magnitude = expected.abs().max(bound.floor);
            let ulp = f32::from_bits(magnitude.to_bits() & 0x7F80_0000) / 128.0;
            let is_near = (found - expected).abs() <= bound.ulps * ulp;
            ensure!(is_near, "`{name}`[{index}] is {found}, but transformers has {expected}");
            different += usize::from(found != expected && expected.abs() >= bound.floor);
        }
        let share = different as f32 / expected.len() as f32;
        ensure!(share <= bound.share, "{:.1}% of `{name}` differs", 100.0 * share);
        Ok(())
    }
}
