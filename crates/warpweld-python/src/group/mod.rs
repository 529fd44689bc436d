//! Groups over `torch.distributed`, with their collectives, symmetric buffers and plans.

mod bootstrap;
mod class;
mod collectives;
mod executor;
mod garbage;
mod options;
mod plan;
mod shared;
mod symmetric;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<class::Group>()?;
    module.add_class::<executor::Executor>()?;
    module.add_class::<plan::Plan>()?;
    collectives::register(module)?;
    executor::register(module)
}
