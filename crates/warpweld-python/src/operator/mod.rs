//! Operators: a struct of arguments, the schema that PyTorch is given for it, and the way of a call.

mod argument;
mod call;
mod class;
mod signature;

pub(crate) use argument::{Argument, Parameter, Values, arguments, choose, together};
pub(crate) use call::Call;
pub(crate) use class::{Operator, register};
