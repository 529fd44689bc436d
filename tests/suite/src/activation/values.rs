//! An activation's inputs as plain lists, with its results from the reference and from a device.

use anyhow::Result;
use warpweld::{Activation, Device, Element};
use warpweld_reference::Storage;
use warpweld_reference::activation::{self as reference, Function};

/// The manual promises no relative accuracy for results below this.
const NEGLIGIBLE: f32 = 1e-34;

/// The inputs of an activation, with one element of each for every result.
pub struct Values<T> {
    pub activation: Activation,
    pub gate: Vec<T>,
    /// An activation with no gate does not read this.
    pub up: Vec<T>,
}

impl<T: Element + Storage> Values<T> {
    pub fn interleaved(&self) -> Vec<T> {
        self.gate.iter().zip(&self.up).flat_map(|(&gate, &up)| [gate, up]).collect()
    }

    pub fn expected(&self) -> Vec<T> {
        let function = match self.activation {
            Activation::ClampedSwiGlu { alpha, limit } => {
                return reference::clamped_swiglu(&self.interleaved(), alpha, limit);
            }
            Activation::SwiGlu => Function::Silu,
            Activation::SigmoidGate => Function::Sigmoid,
            Activation::GeGluTanh | Activation::GeluTanh => Function::GeluTanh,
            Activation::GeGluErf | Activation::GeluErf => Function::GeluErf,
            _ => Function::ReluSquared,
        };
        match self.activation.is_gated() {
            true => reference::gated(function, &self.gate, &self.up),
            false => reference::apply(function, &self.gate),
        }
    }

    /// Makes the simplest call: one contiguous row, to a plain output.
    pub fn computed(&self, device: &Device) -> Result<Vec<T>> {
        let (stream, len) = (device.stream()?, self.gate.len());
        let input = device.upload(&match self.activation {
            Activation::ClampedSwiGlu { .. } => self.interleaved(),
            gated if gated.is_gated() => [&self.gate[..], &self.up].concat(),
            _ => self.gate.clone(),
        })?;
        let mut y = device.zeros::<T>(len)?;
        let call = device.activation(self.activation, input.view([input.len()])?);
        call.output(y.view_mut([len])?).launch(&stream)?;
        Ok(y.read(&stream)?)
    }
}

/// Whether a result is within `units` in the last place, with the right sign even for 0. NaN and the
/// infinities must be exactly where they are expected.
pub fn is_near<T: Storage>(found: T, expected: T, units: u32) -> bool {
    let [a, b] = [found, expected].map(T::widen);
    if !(a.is_finite() && b.is_finite()) {
        return a == b || (a.is_nan() && b.is_nan());
    }
    a.is_sign_negative() == b.is_sign_negative()
        && (found.bits().abs_diff(expected.bits()) <= units || a.abs().max(b.abs()) < NEGLIGIBLE)
}
