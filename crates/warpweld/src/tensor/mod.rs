//! Borrowed tensors in device memory.
//!
//! [`View`] and [`ViewMut`] carry their element type and their number of axes as type parameters.
//! [`TensorRef`] and [`TensorMut`] carry both as values. All four change their shape through
//! `transform.rs`.

mod layout;
#[cfg(test)]
mod tests;
mod transform;
mod untyped;
mod view;

pub(crate) use layout::{Layout, product};
pub(crate) use untyped::MAX_AXES;
pub use untyped::{TensorMut, TensorRef};
pub use view::{View, ViewMut};
