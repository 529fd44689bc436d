//! The operators on one GPU. Each fills one of the library's untyped structs, and launches it.

mod activation;
mod deferred;
mod delta;
pub(crate) mod epilogue;
mod mamba2;
mod mamba2_mixer;
mod mixer;
pub(crate) mod moe;
mod norm;
mod quantize;
pub(crate) mod quantizer;
mod recurrent;
mod sequences;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    activation::register(module)?;
    deferred::register(module)?;
    delta::register(module)?;
    mamba2::register(module)?;
    mamba2_mixer::register(module)?;
    mixer::register(module)?;
    moe::register(module)?;
    norm::register(module)?;
    quantize::register(module)
}
