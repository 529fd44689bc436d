//! PyTorch's tensors, as the library's.

mod dlpack;
mod operand;
mod read;

pub(crate) use operand::{Input, Operand, Output};
pub(crate) use read::{Place, read};
