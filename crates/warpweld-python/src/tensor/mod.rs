//! PyTorch's tensors, as the library's.

pub(crate) mod dlpack;
mod operand;
pub(crate) mod overlap;
mod read;

pub(crate) use operand::{Input, Operand, Output};
pub(crate) use read::{Place, read};
