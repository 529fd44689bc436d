//! GPU intrinsics for kernels written in Rust. On `nvptx64` each function is one PTX instruction,
//! or a short fixed sequence. On every other target it runs that instruction's model on
//! [`warpweld-sim`](https://docs.rs/warpweld-sim).
//!
//! Modules and functions that rust-cuda's `cuda_std` also has carry the same names. On a CPU,
//! functions must be called from a simulated kernel, except those of [`math`], [`lanes`] and the
//! submodules of [`convert`].
//!
//! Declare kernels with [`entry_points!`], compile them with `warpweld-builder`, and run them with
//! `warpweld`'s `Device::load_kernel`.

#![no_std]
#![cfg_attr(
    target_arch = "nvptx64",
    feature(asm_experimental_arch, link_llvm_intrinsics, stdarch_nvptx),
    allow(internal_features)
)]

#[cfg(not(target_arch = "nvptx64"))]
extern crate std;

/// Picks the instruction on a GPU and its model elsewhere.
macro_rules! on {
    (gpu => $gpu:expr, cpu => $cpu:expr $(,)?) => {{
        #[cfg(target_arch = "nvptx64")]
        let result = $gpu;
        #[cfg(not(target_arch = "nvptx64"))]
        let result = $cpu;
        result
    }};
}

/// Expands to an instruction that computes one register from others, or to its model.
macro_rules! arithmetic {
    ($ptx:literal, $out:ident, [$($class:ident $operand:expr),*], cpu => $cpu:expr) => {
        on! {
            gpu => {
                let result;
                // SAFETY: the instruction accesses only the registers that it is given.
                unsafe {
                    core::arch::asm!($ptx, out($out) result, $(in($class) $operand,)*
                        options(pure, nomem, nostack));
                }
                result
            },
            cpu => $cpu,
        }
    };
}

pub mod arch;
pub mod async_copy;
pub mod bulk;
pub mod cluster;
pub mod convert;
pub mod entry;
pub mod global;
pub mod grid;
pub mod hint;
pub mod lanes;
pub mod math;
pub mod matrix;
pub mod mbarrier;
pub mod multimem;
pub mod shared;
pub mod thread;
pub mod warp;
pub mod warpgroup;

#[cfg(not(target_arch = "nvptx64"))]
use warpweld_sim::thread as sim;

#[cfg(target_arch = "nvptx64")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: `trap` has no precondition. It ends the kernel with an error.
    unsafe { core::arch::nvptx::trap() }
}
