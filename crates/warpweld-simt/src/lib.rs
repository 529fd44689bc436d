//! A kernel's vocabulary. Each function is one PTX instruction on `nvptx64`, and that
//! instruction's model on [`warpweld-sim`](https://docs.rs/warpweld-sim) everywhere else.
//!
//! Modules and functions that rust-cuda's `cuda_std` also has carry its names. Off the GPU, all
//! but [`math`], [`lanes`] and the submodules of [`convert`] must be called from a simulated kernel.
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

/// An instruction that computes one register from others, and its model.
macro_rules! arithmetic {
    ($ptx:literal, $out:ident, [$($class:ident $operand:expr),*], cpu => $cpu:expr) => {
        on! {
            gpu => {
                let result;
                // SAFETY: touches registers only.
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
    // SAFETY: ends the kernel with an error.
    unsafe { core::arch::nvptx::trap() }
}
