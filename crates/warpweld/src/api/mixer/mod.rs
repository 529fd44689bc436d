//! The builders of the convolution and the gated norm.

mod conv;
mod gated_norm;
mod prepare;

pub use conv::Conv1d;
pub use gated_norm::GatedNorm;
