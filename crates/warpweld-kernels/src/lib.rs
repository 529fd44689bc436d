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
macro_rules! old_names {
    ($($variant:ident($params:ty): $bf16:ident $f16:ident;)*) => {$(
        old_names!($variant($params) $bf16 Bf16);
        old_names!($variant($params) $f16 F16);
    )*};
    ($variant:ident($params:ty) $name:ident $dtype:ident) => {
        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(non_upper_case_globals, missing_docs)]
        pub static $name: warpweld_simt::entry::Kernel<$params> = {
            let e = &table::mamba2::$variant.of(element::DType::$dtype).entry;
            let threads = [e.max_threads, e.max_threads_on_sm90a];
            warpweld_simt::entry::Kernel::declared(e.name, e.index, threads, e.simulate)
        };
    };
}
old_names! {
    scan_64(mamba2::scan::ScanParams): scan_64_bf16 scan_64_f16;
    scan_128(mamba2::scan::ScanParams): scan_128_bf16 scan_128_f16;
    scan_256(mamba2::scan::ScanParams): scan_256_bf16 scan_256_f16;
    chunk_scan(mamba2::chunk_scan::ChunkScanParams): chunk_scan_bf16 chunk_scan_f16;
    chunk_scan_dim80(mamba2::chunk_scan::ChunkScanParams): chunk_scan_80_bf16 chunk_scan_80_f16;
    chunk_scan_dim128(mamba2::chunk_scan::ChunkScanParams): chunk_scan_twins_bf16 chunk_scan_twins_f16;
    decode(mamba2::decode::DecodeParams): decode_bf16 decode_f16;
    conv(mamba2::conv::ConvParams): conv_bf16 conv_f16;
    gated_norm(mamba2::gated_norm::GatedNormParams): gated_norm_bf16 gated_norm_f16;
}
