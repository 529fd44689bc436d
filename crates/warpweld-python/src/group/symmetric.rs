//! The Python class that keeps a symmetric buffer alive.

use pyo3::prelude::*;
use warpweld::Buffer;

use super::garbage;
use crate::device::Opened;
use crate::error::raise;
use crate::staging::{self, Alias};

#[pyclass(frozen, module = "warpweld._native")]
pub(super) struct SymmetricBuffer {
    /// Where PyTorch reaches the buffer: on its GPU, or in host memory on the simulator.
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    bytes: usize,
    opened: &'static Opened,
    /// Only the drop takes this. The alias comes first, so that it ends before its memory is freed.
    memory: Option<(Option<Alias>, Buffer<u8>)>,
}

impl SymmetricBuffer {
    pub fn new(opened: &'static Opened, buffer: Buffer<u8>) -> PyResult<Self> {
        let bytes = buffer.len();
        let on_device = buffer.view([bytes]).map_err(raise)?.address();
        let on_host = buffer.host_pointer().map(|start| start.as_ptr().expose_provenance());
        let alias = on_host.map(|start| staging::alias(start..start + bytes, on_device));
        let address = on_host.map_or(on_device, |start| start as u64);
        Ok(Self { address, bytes, opened, memory: Some((alias, buffer)) })
    }
}

impl Drop for SymmetricBuffer {
    fn drop(&mut self) {
        let memory = self.memory.take();
        garbage::defer(self.opened, || drop(memory));
    }
}
