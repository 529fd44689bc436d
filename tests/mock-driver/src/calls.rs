//! What every call goes through, and how a test makes one fail.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use crate::state::CONTEXT;

pub const INVALID_VALUE: c_int = 1;
pub const DEVICE_UNAVAILABLE: c_int = 46;
pub const NO_DEVICE: c_int = 100;
pub const INVALID_DEVICE: c_int = 101;
pub const PEER_ACCESS_UNSUPPORTED: c_int = 217;
pub const NOT_FOUND: c_int = 500;
pub const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;
pub const NOT_PERMITTED: c_int = 800;
pub const NOT_SUPPORTED: c_int = 801;
pub const SYSTEM_DRIVER_MISMATCH: c_int = 803;

pub type Outcome<T = ()> = Result<T, c_int>;

/// A rank's calls are those of its thread, and those that other threads make on its device.
struct Plan {
    thread: ThreadId,
    context: usize,
    /// How many of them still succeed.
    spared: usize,
    code: c_int,
    failed: Option<&'static CStr>,
}

fn plan() -> MutexGuard<'static, Option<Plan>> {
    static PLAN: Mutex<Option<Plan>> = Mutex::new(None);
    PLAN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes one of the calling rank's coming calls fail.
#[unsafe(no_mangle)]
extern "C" fn mock_fail_after(device: usize, spared: usize, code: c_int) {
    let (thread, context) = (thread::current().id(), device + 1);
    *plan() = Some(Plan { thread, context, spared, code, failed: None });
}

/// Ends the plan, and names the call that failed. Null if it was not reached.
#[unsafe(no_mangle)]
extern "C" fn mock_failed_call() -> *const c_char {
    plan().take().and_then(|plan| plan.failed).map_or(std::ptr::null(), CStr::as_ptr)
}

pub fn planned_failure(name: &'static str) -> Outcome {
    let mut plan = plan();
    let Some(plan) = plan.as_mut().filter(|plan| plan.failed.is_none()) else { return Ok(()) };
    if plan.thread != thread::current().id() && plan.context != CONTEXT.get() {
        return Ok(());
    }
    if plan.spared > 0 {
        plan.spared -= 1;
        return Ok(());
    }
    plan.failed = CStr::from_bytes_with_nul(name.as_bytes()).ok();
    Err(plan.code)
}

/// Ends the process unless the caller has kept a rule.
macro_rules! rule {
    ($kept:expr, $($rule:tt)*) => {
        if !$kept {
            $crate::calls::broken(format_args!($($rule)*))
        }
    };
}

pub fn broken(rule: impl std::fmt::Display) -> ! {
    eprintln!("mock driver: {rule}");
    // SAFETY: takes no pointers. Unlike `exit`, it runs no handler that would need the state's lock.
    unsafe { libc::_exit(70) }
}

/// Defines driver functions. Those that are `reliable` are never made to fail: they release things,
/// and a failure could only leak.
macro_rules! calls {
    (@plan reliable $name:ident) => { Ok(()) };
    (@plan fallible $name:ident) => { $crate::calls::planned_failure(concat!(stringify!($name), "\0")) };
    ($($kind:ident fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            type Real = unsafe extern "C" fn($($type),*) -> std::ffi::c_int;
            static REAL: std::sync::LazyLock<Option<Option<Real>>> = std::sync::LazyLock::new(|| {
                // SAFETY: this is that function's signature.
                $crate::mode("idle-launch").then(|| unsafe { $crate::calls::real(stringify!($name)) })
            });
            if let Some(real) = *REAL {
                // SAFETY: the caller's duty.
                return real.map_or($crate::calls::NOT_FOUND, |real| unsafe { real($($argument),*) });
            }
            $crate::vmm::check_last_export();
            let planned: $crate::calls::Outcome = calls!(@plan $kind $name);
            planned.and_then(|()| $body).err().unwrap_or(0)
        }
    )*};
}

/// # Safety
/// `F` is the function's signature.
pub unsafe fn real<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller's duty. The process has the driver loaded already, so it stays loaded.
    unsafe {
        libloading::Library::new("libcuda.so.1").ok()?.get::<F>(name).ok().map(|found| *found)
    }
}

pub fn answer<T>(result: &mut T, value: T) -> Outcome {
    *result = value;
    Ok(())
}
