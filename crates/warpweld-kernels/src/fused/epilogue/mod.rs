//! The third part of a fused kernel, which turns the sum `s` into `z` and `y`. Every step is optional.
//!
//! ```text
//! s = rn(s + bias)
//! s = rms_norm(s, sandwich)
//! s = rn(rn(s * own_factor) + rn(branch * branch_factor))
//! z = rn(residual + rn(s * scale))
//! y = norm(z, gamma) + beta
//! ```
//!
//! Only this folder knows the steps. [`Epilogue`] holds their operands, a [`StepSet`](steps::StepSet) says
//! which of them a kernel is compiled for, and the schedules call the [`EpiloguePhases`].

mod mixed;
mod norms;
mod params;
mod phases;
pub mod steps;

pub(crate) use norms::RowStats;
pub use params::{Epilogue, F32Operands};
pub(crate) use phases::{EpiloguePhases, Inputs, Weights, Z};
