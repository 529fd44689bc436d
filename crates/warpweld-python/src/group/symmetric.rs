//! Hands a symmetric buffer to PyTorch, as a DLPack vector of bytes that keeps the buffer alive.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use warpweld::Buffer;

use super::garbage;
use crate::device::{Kind, Opened};
use crate::error::raise;
use crate::staging::{self, Alias};
use crate::tensor::dlpack::{CPU, CUDA, DataType, RawTensor};

const BYTE: DataType = DataType(1, 8, 1);

/// `DLManagedTensor`, followed by what it owns.
#[repr(C)]
struct Managed {
    tensor: RawTensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
    bytes: usize,
    opened: &'static Opened,
    /// The alias comes first, so that it ends before its memory is freed.
    memory: (Option<Alias>, Buffer<u8>),
}

/// Returns a capsule for `torch.from_dlpack`. The buffer is leaked unless PyTorch takes that capsule.
pub(super) fn capsule<'py>(
    py: Python<'py>,
    opened: &'static Opened,
    buffer: Buffer<u8>,
) -> PyResult<Bound<'py, PyCapsule>> {
    let bytes = buffer.len();
    let on_device = buffer.view([bytes]).map_err(raise)?.address();
    // PyTorch reaches the simulator's memory where it lies on the host.
    let on_host = buffer.host_pointer().map(|start| start.as_ptr().expose_provenance());
    let alias = on_host.map(|start| staging::alias(start..start + bytes, on_device));
    let (device_type, device_id) = match opened.kind {
        Kind::Gpu { ordinal } => (CUDA, ordinal as i32),
        Kind::Simulated(_) => (CPU, 0),
    };
    let tensor = RawTensor {
        data: ptr::with_exposed_provenance_mut(on_host.unwrap_or(on_device as usize)),
        device_type,
        device_id,
        axes: 1,
        dtype: BYTE,
        shape: ptr::null(),
        strides: &1,
        byte_offset: 0,
    };
    let (context, memory) = (ptr::null_mut(), (alias, buffer));
    let managed = Managed { tensor, context, deleter: delete, bytes, opened, memory };
    let managed = NonNull::from(Box::leak(Box::new(managed)));
    // SAFETY: the box stays where it is until `delete`, and starts with what a capsule of this name holds.
    unsafe {
        (*managed.as_ptr()).tensor.shape = &raw const (*managed.as_ptr()).bytes;
        PyCapsule::new_with_pointer(py, managed.cast(), c"dltensor")
    }
}

/// Runs when the last tensor of the storage is gone, on any thread, with or without the GIL.
///
/// # Safety
/// `managed` must be a box that [`capsule`] has leaked, and that nothing uses any more.
unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: the caller has promised that box.
    let Managed { opened, memory, .. } = *unsafe { Box::from_raw(managed) };
    garbage::defer(opened, || drop(memory));
}
