//! Tests of the activations.

mod accuracy;
mod case;
mod memory;
mod refusals;
mod sequences;
mod shapes;
mod values;

pub use values::is_near;

use warpweld::Activation;

use crate::harness::Test;

const CLAMPED: Activation = Activation::ClampedSwiGlu { alpha: 1.702, limit: 7.0 };
const ACTIVATIONS: [Activation; 8] = [
    Activation::SwiGlu,
    CLAMPED,
    Activation::GeGluTanh,
    Activation::GeGluErf,
    Activation::SigmoidGate,
    Activation::GeluTanh,
    Activation::GeluErf,
    Activation::ReluSquared,
];

pub fn tests() -> Vec<Test> {
    [accuracy::tests(), shapes::tests(), sequences::tests(), refusals::tests()].concat()
}
