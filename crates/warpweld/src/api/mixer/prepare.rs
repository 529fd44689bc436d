//! Loading the convolution and the gated norm ahead of their first use.

use crate::device::Device;
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::mixer::args::prepare_mixer;

impl Device {
    /// Loads every convolution and gated norm for activations of `T`. No later call of them allocates or waits,
    /// so a CUDA graph can capture the first. [`prepare_mamba2`](Self::prepare_mamba2) includes this.
    #[doc(alias = "warmup")]
    pub fn prepare_mixer<T: Element>(&self) -> Result<()> {
        prepare_mixer(self, T::DTYPE)
    }
}
