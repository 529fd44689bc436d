//! The builder of the activations.

mod activate;

pub use activate::Activate;

pub use crate::ops::activation::kind::Activation;
