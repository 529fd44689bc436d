//! The device code of warpweld: compiled to PTX for a GPU, and natively for the simulator.
//!
//! A fused kernel is a source, an epilogue and a sink, which [`row`] walks over a matrix. This
//! crate has no stable interface. Use the `warpweld` crate.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]
// Loops over register arrays count to a constant, which is what lets them unroll.
#![allow(clippy::needless_range_loop)]

pub mod batch;
pub mod collective;
pub mod element;
pub mod mamba2;
pub mod matrix;
pub mod norm;
pub mod plan;
pub mod quant;
pub mod recurrent;
pub mod row;
pub mod table;
pub mod tile;

#[cfg(not(target_arch = "nvptx64"))]
pub use table::ENTRIES;

/// An enum that any bits are valid for, as a kernel's parameter needs.
macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $choice:ident = $value:literal,)* }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name(u32);

        impl $name {
            $($(#[$about])* pub const $choice: Self = Self($value);)*
        }
    };
}

use choices;

// Until every caller takes its kernels from `table`.
#[cfg(not(target_arch = "nvptx64"))]
pub use table::{
    comm::{copy_shards as copy_parts, count_handshakes},
    plan::{copy as plan_copy, interpreter as plan_interpreter},
    scales::{nvfp4_global as nvfp4_global_scale, relayout as relayout_scales},
};
