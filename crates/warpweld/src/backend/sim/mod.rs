//! The backend that runs kernels on the CPU simulator.

mod error;
mod gpu;
mod machine;
mod share;

pub(crate) use machine::SimulatedMachine;
