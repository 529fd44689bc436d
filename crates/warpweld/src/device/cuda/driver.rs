//! The driver calls that `cust` lacks or cannot make safely.
//!
//! Its bindings are those of CUDA 11.4, where a result is a closed enum, so a newer code would be
//! undefined behaviour. These are looked up at run time and return plain integers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::os::unix::Library;

use crate::device::backend::ShareHandle;
use crate::{Error, Result};

/// A context, stream, function, event or graph.
pub(super) type Handle = usize;

pub(super) const ERROR_STUB_LIBRARY: c_int = 34;
pub(super) const ERROR_NO_DEVICE: c_int = 100;
const ERROR_NOT_FOUND: c_int = 500;
pub(super) const ERROR_PEER_ACCESS_ALREADY_ENABLED: c_int = 704;

pub(super) const ATTRIBUTE_MULTIPROCESSORS: c_int = 16;
pub(super) const ATTRIBUTE_CAPABILITY_MAJOR: c_int = 75;
pub(super) const ATTRIBUTE_CAPABILITY_MINOR: c_int = 76;
pub(super) const ATTRIBUTE_MULTICAST: c_int = 132;

pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const CAPTURE_THREAD_LOCAL: c_int = 1;
pub(super) const HOST_ALLOC_PORTABLE_MAPPED: c_uint = 3;
pub(super) const IPC_LAZY_PEER_ACCESS: c_uint = 1;

/// `CUipcMemHandle`.
#[repr(C)]
pub(super) struct IpcHandle(pub ShareHandle);

/// `CUlaunchAttribute`, for values that are a few words.
#[repr(C, align(8))]
#[derive(Clone, Copy)]
pub(super) struct LaunchAttribute {
    id: c_int,
    padding: u32,
    value: [u32; 16],
}

impl LaunchAttribute {
    pub fn cluster(blocks: u32) -> Self {
        Self::new(4, [blocks, 1, 1])
    }

    pub fn dependent(allowed: bool) -> Self {
        Self::new(6, [allowed.into(), 0, 0])
    }

    fn new(id: c_int, words: [u32; 3]) -> Self {
        let mut value = [0; 16];
        value[..3].copy_from_slice(&words);
        Self { id, padding: 0, value }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(super) struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

const _: () = assert!(size_of::<LaunchAttribute>() == 72 && size_of::<LaunchConfig>() == 56);

/// Finds a function in the driver, which `cust` has linked into the process.
///
/// The global scope comes first, as it does for `cust`'s calls. It lacks the driver if this code is
/// in a library that was opened privately, such as a Python extension.
fn resolve<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: each caller names the function's real signature. The driver is loaded already, so
    // opening it runs nothing and closing it unloads nothing.
    unsafe {
        let find = |library: Library| library.get::<F>(name).ok().map(|function| *function);
        find(Library::this()).or_else(|| find(Library::new("libcuda.so.1").ok()?))
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// As the driver's manual says.
        #[allow(non_snake_case)]
        pub(super) unsafe fn $name($($argument: $type),*) -> Result<()> {
            static FUNCTION: LazyLock<Option<unsafe extern "C" fn($($type),*) -> c_int>> =
                LazyLock::new(|| resolve(stringify!($name)));
            // SAFETY: the caller's duty.
            match FUNCTION.map_or(ERROR_NOT_FOUND, |function| unsafe { function($($argument),*) }) {
                0 => Ok(()),
                code => Err(failure(stringify!($name), code)),
            }
        }
    )*};
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: &mut c_int);
    cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: c_int);
    cuDeviceCanAccessPeer(can: &mut c_int, device: c_int, peer: c_int);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxSetCurrent(context: Handle);
    cuCtxGetDevice(device: &mut c_int);
    cuCtxEnablePeerAccess(peer: Handle, flags: c_uint);
    cuCtxSynchronize();
    cuMemHostAlloc(pointer: &mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostGetDevicePointer_v2(address: &mut u64, pointer: *mut c_void, flags: c_uint);
    cuMemFreeHost(pointer: *mut c_void);
    cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: Handle);
    cuMemsetD32Async(to: u64, word: c_uint, words: usize, stream: Handle);
    cuIpcGetMemHandle(handle: &mut IpcHandle, address: u64);
    cuIpcOpenMemHandle_v2(address: &mut u64, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: u64);
    cuStreamCreate(stream: &mut Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuGraphDestroy(graph: Handle);
    cuEventCreate(event: &mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventSynchronize(event: Handle);
    cuEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);
    cuEventDestroy_v2(event: Handle);
    cuLaunchKernelEx(config: &LaunchConfig, function: Handle, params: &*const u8, extra: Handle);
}

/// Makes a call that writes its result through a pointer.
pub(super) fn returned<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

#[cold]
pub(super) fn failure(call: &'static str, code: c_int) -> Error {
    let describe =
        resolve::<unsafe extern "C" fn(c_int, &mut *const c_char) -> c_int>("cuGetErrorString");
    let mut text = std::ptr::null();
    // SAFETY: on success the driver points `text` at a static C string.
    let description = unsafe {
        if describe.is_some_and(|describe| describe(code, &mut text) == 0) && !text.is_null() {
            CStr::from_ptr(text).to_string_lossy().into_owned()
        } else {
            "no description".into()
        }
    };
    Error::Driver { call, code, description }
}

/// Converts the error of a call that `cust` made.
pub(super) fn from_cust(call: &'static str) -> impl Fn(cust::error::CudaError) -> Error {
    move |error| failure(call, error as c_int)
}
