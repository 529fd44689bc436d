//! Loads the kernels of the collectives ahead of their first call.

use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::group::Group;
use crate::ops::collective::launch;

impl Group {
    /// Loads the kernels for another element type than that of the group's options.
    ///
    /// Otherwise the first call with that type loads them. That is slow, cannot be captured in a graph,
    /// and stalls until the timeout if another rank is already waiting in the same CUDA context.
    pub fn prepare<T: Element>(&self) -> Result<()> {
        self.prepare_dtype(T::DTYPE)
    }

    /// Does what [`prepare`](Self::prepare) does, for a type that is known only at run time.
    pub fn prepare_dtype(&self, dtype: DType) -> Result<()> {
        launch::prepare(&self.comm, dtype)
    }
}
