//! Stands in front of `libcuda.so.1`, in the mode that `MOCK_DRIVER` names:
//!
//! - `no-device`, `broken`: `cuInit` fails.
//! - `old-driver`, `driver-12.0`, `old-gpu`, `busy`: one GPU can be described but not used.
//! - `idle-launch`: the real driver does everything but launch kernels.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

const SUCCESS: c_int = 0;
const ERROR_DEVICE_UNAVAILABLE: c_int = 46;
const ERROR_NO_DEVICE: c_int = 100;
const ERROR_NOT_FOUND: c_int = 500;
const ERROR_SYSTEM_DRIVER_MISMATCH: c_int = 803;
const ATTRIBUTE_CAPABILITY_MAJOR: c_int = 75;
const ATTRIBUTE_CAPABILITY_MINOR: c_int = 76;

static MODE: LazyLock<String> = LazyLock::new(|| std::env::var("MOCK_DRIVER").unwrap_or_default());

/// Defines functions that describe the mode's machine, or else ask the real driver.
macro_rules! descriptions {
    ($($name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            if *MODE != "idle-launch" {
                return $body;
            }
            // SAFETY: the process has the driver loaded already, and this is its signature.
            unsafe {
                let real = libloading::Library::new("libcuda.so.1").and_then(|driver| {
                    Ok(*driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))?)
                });
                real.map_or(ERROR_NOT_FOUND, |real| real($($argument),*))
            }
        }
    )*};
}

fn answer<T>(result: &mut T, value: T) -> c_int {
    *result = value;
    SUCCESS
}

descriptions! {
    cuInit(flags: c_uint) {
        match MODE.as_str() {
            "no-device" => ERROR_NO_DEVICE,
            "broken" => ERROR_SYSTEM_DRIVER_MISMATCH,
            _ => SUCCESS,
        }
    }
    cuDriverGetVersion(version: &mut c_int) {
        match MODE.as_str() {
            "old-driver" => answer(version, 11_040),
            "driver-12.0" => answer(version, 12_000),
            _ => answer(version, 13_000),
        }
    }
    cuDeviceGetCount(count: &mut c_int) {
        answer(count, 1)
    }
    cuDeviceGet(device: &mut c_int, ordinal: c_int) {
        answer(device, ordinal)
    }
    cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) {
        if *MODE == "busy" { ERROR_DEVICE_UNAVAILABLE } else { answer(context, 1) }
    }
    cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: c_int) {
        answer(uuid, [1; 16])
    }
    cuDeviceGetName(name: *mut [c_char; 5], capacity: c_int, device: c_int) {
        // SAFETY: callers leave room for a real name, which is longer.
        answer(unsafe { &mut *name }, b"Mock\0".map(|letter| letter as c_char))
    }
    cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int) {
        let (major, minor) = if *MODE == "old-gpu" { (7, 5) } else { (9, 0) };
        match attribute {
            ATTRIBUTE_CAPABILITY_MAJOR => answer(value, major),
            ATTRIBUTE_CAPABILITY_MINOR => answer(value, minor),
            _ => answer(value, 0),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchKernelEx(_: *const c_void, _: usize, _: *const c_void, _: usize) -> c_int {
    SUCCESS
}
