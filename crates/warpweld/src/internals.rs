//! Raw launches, for this project's own tests. Nothing here is stable.

use bytemuck::Pod;
use warpweld_simt::entry::Kernel;

pub use crate::device::Geometry;
use crate::{Device, Result, StreamRef};

/// The same device with the plans of one multiprocessor, so that small tensors take the paths of
/// large ones.
pub fn tiny(device: &Device) -> Device {
    device.planning_for(1)
}

/// A kernel from outside the library, ready to run on one device.
pub struct LoadedKernel<P: 'static> {
    device: Device,
    kernel: &'static Kernel<P>,
    function: crate::device::Function,
}

impl<P: Pod> LoadedKernel<P> {
    /// `modules` is the `index.rs` that was generated for the kernel's crate.
    pub fn new(device: &Device, kernel: &'static Kernel<P>, modules: &[[&str; 3]]) -> Result<Self> {
        let ptx = modules[kernel.entry.index][device.info().target as usize];
        let function = device.load(&kernel.entry, ptx)?;
        Ok(Self { device: device.clone(), kernel, function })
    }

    /// # Safety
    /// The kernel's own contract.
    pub unsafe fn launch(
        &self,
        stream: StreamRef<'_>,
        geometry: Geometry,
        params: &P,
    ) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe {
            self.device.launch_function(stream, self.kernel, &self.function, geometry, params)
        }
    }
}
