//! The Mamba-2 mixer.

use crate::mamba2::chunk_scan::{self, ChunkScanParams};
use crate::mamba2::decode::{self, DecodeParams};
use crate::mamba2::scan::{ScanParams, scan};

kernels! {
    mamba2:

    /// The prefill scan, for a state size of up to 64.
    scan_64(ScanParams), max_threads [bf16: 256, f16: 256], on sm_90a 384 = scan::<T, 1>;
    /// The prefill scan, for a state size of up to 128.
    scan_128(ScanParams), max_threads [bf16: 256, f16: 256], on sm_90a 384 = scan::<T, 2>;
    /// The prefill scan, for a state size of up to 256.
    scan_256(ScanParams), max_threads [bf16: 256, f16: 256], on sm_90a 384 = scan::<T, 4>;
    /// The chunk scan, for any head dimension.
    chunk_scan(ChunkScanParams), max_threads [bf16: 512, f16: 512]
        = chunk_scan::chunk_scan::<T, 0>;
    /// The chunk scan, for a head dimension of 72 or 80.
    chunk_scan_dim80(ChunkScanParams), max_threads [bf16: 512, f16: 512]
        = chunk_scan::chunk_scan::<T, 1>;
    /// The chunk scan, for a head that has an even number of 64-channel tiles.
    chunk_scan_dim128(ChunkScanParams), max_threads [bf16: 512, f16: 512]
        = chunk_scan::chunk_scan::<T, 4>;
    /// The decode step, with contiguous tables and vectors of `f32`.
    decode(DecodeParams), max_threads [bf16: 512, f16: 512] = decode::decode_plain::<T>;
    /// The decode step, with any tables, speculation, and vectors of any float type.
    decode_general(DecodeParams), max_threads [bf16: 512, f16: 512] = decode::decode::<T>;
    /// The decode step, for states of INT8.
    decode_int8(DecodeParams), max_threads [384] = decode::decode_8_bits::<true>;
    /// The decode step, for states of E4M3.
    decode_e4m3(DecodeParams), max_threads [384] = decode::decode_8_bits::<false>;
    /// The recurrence for any types, which serves `f32` activations.
    sequential(DecodeParams), max_threads [256] = decode::sequential;
}
