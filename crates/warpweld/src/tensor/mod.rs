//! Borrowed tensors in device memory, with and without a type parameter.

mod layout;
mod untyped;
mod view;

pub(crate) use layout::{Layout, product};
pub(crate) use untyped::MAX_AXES;
pub use untyped::{TensorMut, TensorRef};
pub use view::{View, ViewMut};
