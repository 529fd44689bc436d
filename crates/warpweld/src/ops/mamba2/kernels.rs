//! Which kernel serves a type and a state size.

use warpweld_kernels as k;
use warpweld_kernels::mamba2::chunk_scan::ChunkScanParams;
use warpweld_kernels::mamba2::conv::ConvParams;
use warpweld_kernels::mamba2::decode::DecodeParams;
use warpweld_kernels::mamba2::gated_norm::GatedNormParams;
use warpweld_kernels::mamba2::scan::ScanParams;
use warpweld_kernels::tile::TILE;
use warpweld_simt::entry::{Entry, Kernel};

use super::{errors, heuristics};
use crate::device::SharedMemory;
use crate::dtype::ElementType;
use crate::{Device, Half, Result};

fn typed<T: Half, P>([bf16, f16]: [&'static Kernel<P>; 2]) -> &'static Kernel<P> {
    if T::TYPE == ElementType::Bf16 { bf16 } else { f16 }
}

/// Loads a kernel that takes more shared memory than a launch may ask for by default.
fn large<P>(device: &Device, kernel: &'static Kernel<P>) -> Result<&'static Kernel<P>> {
    let shared = SharedMemory::Large;
    device.prepare_with(&kernel.entry, shared).map(|_| kernel)
}

pub(super) fn scan<T: Half>(device: &Device, n_tiles: u32) -> Result<&'static Kernel<ScanParams>> {
    let kernels = match n_tiles {
        1 => [&k::scan_64_bf16, &k::scan_64_f16],
        2 => [&k::scan_128_bf16, &k::scan_128_f16],
        _ => [&k::scan_256_bf16, &k::scan_256_f16],
    };
    large(device, typed::<T, _>(kernels))
}

pub(super) fn stage<T: Half>(
    device: &Device,
    channels: u32,
) -> Result<&'static Kernel<ChunkScanParams>> {
    let kernels = match (channels.div_ceil(TILE) % 2, channels) {
        (1, _) => [&k::chunk_scan_bf16, &k::chunk_scan_f16],
        (_, ..=80) => [&k::chunk_scan_80_bf16, &k::chunk_scan_80_f16],
        _ => [&k::chunk_scan_twins_bf16, &k::chunk_scan_twins_f16],
    };
    large(device, typed::<T, _>(kernels))
}

pub(super) fn decode<T: Half>() -> &'static Kernel<DecodeParams> {
    typed::<T, _>([&k::decode_bf16, &k::decode_f16])
}

pub(super) fn conv<T: Half>() -> &'static Kernel<ConvParams> {
    typed::<T, _>([&k::conv_bf16, &k::conv_f16])
}

pub(super) fn gated_norm<T: Half>() -> &'static Kernel<GatedNormParams> {
    typed::<T, _>([&k::gated_norm_bf16, &k::gated_norm_f16])
}

impl Device {
    /// Loads every Mamba-2 kernel for activations of `T` and states of `state_size` columns.
    ///
    /// Without this, a call loads its kernel when it first needs it. That takes a moment, and waits
    /// for the kernels that are running on the GPU. The first call also allocates the host memory that
    /// kernels report errors in, which cannot be done during a capture.
    pub fn prepare_mamba2<T: Half>(&self, state_size: usize) -> Result<()> {
        scan::<T>(self, heuristics::n_tiles(state_size)?)?;
        errors::records(self)?;
        for channels in [64, 80, 128] {
            stage::<T>(self, channels)?;
        }
        let others: [&Entry; 3] =
            [&decode::<T>().entry, &conv::<T>().entry, &gated_norm::<T>().entry];
        others.into_iter().try_for_each(|entry| self.prepare(entry).map(drop))
    }
}
