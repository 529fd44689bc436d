//! The activations, as a [`Producer`](crate::fused::Producer) in front of the quantizers' sink.
//!
//! Their results have the same bits on every device. There are two sets of formulas that promise this:
//!
//! | Module | Serves | Method |
//! |---|---|---|
//! | `portable` | f16, `f32`, and the clamped SwiGLU | Only steps that are correctly rounded |
//! | `approximate` | bf16 | The GPU's approximate instructions, whose errors a test shows to vanish in the rounding |

mod approximate;
mod arithmetic;
mod functions;
mod kernels;
mod params;
mod portable;
mod producer;

pub use arithmetic::Arithmetic;
pub use functions::Function;
pub use kernels::{Only, Outputs, Plain, clamped, clusters, multi_pass, packed, tiles};
pub use params::{ActivationParams, Formula, Inputs, Second, Source};
pub use portable::sigmoid;
