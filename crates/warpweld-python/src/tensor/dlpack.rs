//! DLPack's table of C functions, by which PyTorch 2.10 and later describe a tensor.
//!
//! One call of it takes a tenth of the time that the tensor's Python attributes take. The layouts here
//! are those of `dlpack.h`, which keeps them within a major version.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;

/// `DLDataType`: a code, the bits of one number, and the numbers in one element.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct DataType(pub u8, pub u8, pub u16);

/// `DLTensor`.
#[repr(C)]
pub(crate) struct RawTensor {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub axes: i32,
    pub dtype: DataType,
    pub shape: *const usize,
    pub strides: *const usize,
    pub byte_offset: u64,
}

/// `DLPackExchangeAPI`, up to the one function that is used.
#[repr(C)]
struct Table {
    major: u32,
    _minor: u32,
    _earlier_table: *const c_void,
    _managed_tensor_functions: [*const c_void; 3],
    describe: Option<unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut RawTensor) -> c_int>,
}

/// What DLPack says of a tensor. PyTorch's lengths and strides are never negative.
pub(super) struct Description<'a> {
    pub address: u64,
    pub device_type: i32,
    pub device_id: i32,
    pub dtype: DataType,
    pub shape: &'a [usize],
    pub strides: &'a [usize],
}

#[derive(Clone, Copy)]
pub(super) struct Exchange(unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut RawTensor) -> c_int);

impl Exchange {
    /// Finds the function of a tensor type that has one.
    pub fn of(class: &Bound<'_, PyType>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
        let table = capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(c"dlpack_exchange_api"));
        let table = table.ok()?.cast::<Table>().as_ptr();
        // SAFETY: a capsule of this name holds a static table that starts with its version, and the rest is
        // read only in the version whose layout is known.
        unsafe { if (*table).major == 1 { (*table).describe.map(Self) } else { None } }
    }

    /// Describes a tensor.
    ///
    /// # Safety
    /// `tensor` must be of the type that the table came from. The result points into the tensor, so it
    /// must be dropped before any Python code runs.
    pub unsafe fn describe<'a>(self, tensor: &'a Bound<'_, PyAny>) -> PyResult<Description<'a>> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: the GIL is held. On success the function has filled `raw`, with `axes` lengths and strides.
        unsafe {
            if self.0(tensor.as_ptr(), raw.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            let raw: RawTensor = raw.assume_init();
            let of_axes = |values| match raw.axes {
                0 => &[][..],
                axes => slice::from_raw_parts(values, axes as usize),
            };
            Ok(Description {
                address: raw.data.expose_provenance() as u64 + raw.byte_offset,
                device_type: raw.device_type,
                device_id: raw.device_id,
                dtype: raw.dtype,
                shape: of_axes(raw.shape),
                strides: of_axes(raw.strides),
            })
        }
    }
}
