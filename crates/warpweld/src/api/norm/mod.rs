//! The builder of the norms on one GPU.

mod normalize;

pub use normalize::Normalize;
