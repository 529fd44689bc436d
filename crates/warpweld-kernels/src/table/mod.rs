//! The table of all kernels, by operation, variant and input type.
//!
//! The PTX entry points, their launch bounds, the simulator's functions and the host's look-up all come
//! from here. Take this row of `mod reduce`:
//!
//! ```text
//! few_rows(SumRowsParams), packs 1, max_threads [bf16: 1024, f32: 768] = sum_rows::<T, ...>;
//! ```
//!
//! - It makes the entry points `reduce_few_rows_bf16` and `reduce_few_rows_f32`. Each calls the function
//!   with `T` as its input type, and `PACKS` as the number after `packs`.
//! - `max_threads` caps the registers, so that an SM holds that many threads. `on sm_90a N` gives that
//!   target another cap.
//! - The host finds a kernel as `table::reduce::few_rows.get(dtype)`. A row that lists no types is one
//!   kernel, which the host names directly.

#[macro_use]
mod macros;
#[cfg(not(target_arch = "nvptx64"))]
mod variant;

#[cfg(not(target_arch = "nvptx64"))]
pub use variant::Variant;

kernels! {
    /// The Lamport all-reduces, each of which is one kernel.
    mod lamport {
        use crate::collective::lamport::{self, ANY_WORLD, LamportParams};
        use crate::fused::{MultiPass, RegisterResident};

        /// The one-shot for 2 ranks. It quantizes only to FP8 with a scale for the tensor or each token.
        one_shot_tp2(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
            = lamport::one_shot::<T, RegisterResident<PACKS>, 2>;
        /// The same for 4 ranks.
        one_shot_tp4(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
            = lamport::one_shot::<T, RegisterResident<PACKS>, 4>;
        /// The same for 8 ranks.
        one_shot_tp8(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
            = lamport::one_shot::<T, RegisterResident<PACKS>, 8>;
        /// The one-shot for 2 ranks, with no epilogue and no quantizer.
        plain_one_shot_tp2(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
            = lamport::plain_one_shot::<T, RegisterResident<PACKS>, 2>;
        /// The one-shot for 4 ranks, with no epilogue and no quantizer.
        plain_one_shot_tp4(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
            = lamport::plain_one_shot::<T, RegisterResident<PACKS>, 4>;
        /// The one-shot for 8 ranks, with no epilogue and no quantizer.
        plain_one_shot_tp8(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
            = lamport::plain_one_shot::<T, RegisterResident<PACKS>, 8>;
        /// The two-shot for 4 ranks, with no epilogue and no quantizer.
        plain_two_shot_tp4(LamportParams), packs 1, max_threads [bf16: 1024, f16: 1024]
            = lamport::plain_two_shot::<T, RegisterResident<PACKS>, 4>;
        /// The two-shot for 8 ranks, with no epilogue and no quantizer.
        plain_two_shot_tp8(LamportParams), packs 1, max_threads [bf16: 768, f16: 768]
            = lamport::plain_two_shot::<T, RegisterResident<PACKS>, 8>;
        /// The one-shot for any number of ranks and any format, on aligned rows.
        one_shot(LamportParams), packs 1, max_threads [bf16: 512, f16: 512, f32: 512]
            = lamport::one_shot::<T, RegisterResident<PACKS>, ANY_WORLD>;
        /// The one-shot on rows of any length and alignment.
        one_shot_multi_pass(LamportParams), max_threads [bf16: 384, f16: 384, f32: 384]
            = lamport::one_shot::<T, MultiPass, ANY_WORLD>;
        /// The two-shot on aligned rows.
        two_shot(LamportParams), packs 1, max_threads [bf16: 640, f16: 640, f32: 640]
            = lamport::two_shot::<T, RegisterResident<PACKS>>;
        /// The two-shot on rows of any length and alignment.
        two_shot_multi_pass(LamportParams), max_threads [bf16: 512, f16: 512, f32: 512]
            = lamport::two_shot::<T, MultiPass>;
    }

    /// The reductions between cross-rank barriers.
    mod reduce {
        use crate::collective::{SumParams, SumRowsParams, sum, sum_rows};
        use crate::element::Element;
        use crate::fused::{MultiPass, RegisterResident};

        /// The sum with no epilogue.
        plain(SumParams), max_threads [bf16: 768, f16: 768, f32: 768] = sum::<T>;
        /// The sum and the epilogue on aligned rows, if the GPU has a thread for every pack.
        few_rows(SumRowsParams), packs 1, max_threads [bf16: 1024, f16: 1024, f32: 768]
            = sum_rows::<T, RegisterResident<PACKS>, { 4 / T::LINES }, false>;
        /// The sum and the epilogue on any number of aligned rows.
        many_rows(SumRowsParams), packs 2, max_threads [bf16: 1024, f16: 1024, f32: 768]
            = sum_rows::<T, RegisterResident<PACKS>, { 2 / T::LINES }, false>;
        /// The sum, the epilogue and the quantizer on aligned rows.
        quantized(SumRowsParams), packs 4, max_threads [bf16: 512, f16: 512, f32: 384]
            = sum_rows::<T, RegisterResident<PACKS>, { 2 / T::LINES }, true>;
        /// The sum, the epilogue and the quantizer on rows of any length and alignment.
        multi_pass(SumRowsParams), max_threads [bf16: 512, f16: 512, f32: 384]
            = sum_rows::<T, MultiPass, 4, true>;
    }

    /// The kernels of a group that do no arithmetic.
    mod comm {
        use crate::collective::{CopyParams, CountParams, add_to_count, copy};

        /// Moves the ranks' shards bit for bit. With nothing to move, it is a barrier.
        copy_shards(CopyParams), max_threads [768] = copy;
        /// Adds to the rank's count of handshakes.
        count_handshakes(CountParams), max_threads [1024] = add_to_count;
    }

    /// The executor of MSCCL++ plans.
    mod plan {
        use crate::plan::{self, PlanCopyParams, PlanParams};

        /// Runs a plan's bytecode.
        interpreter(PlanParams), max_threads [1024] = plan::interpret;
        /// Copies operands to or from memory that peers can reach.
        copy(PlanCopyParams), max_threads [1024] = plan::copy_parts;
    }

    /// The quantizers on one GPU. A kernel for one format needs aligned rows, and has no epilogue.
    ///
    /// `f32` has only the kernels for any format: it has twice the bytes to move, which hides their
    /// extra instructions.
    mod quantize {
        use crate::quantizers::formats::*;
        use crate::quantizers::{QuantizeParams, WIDE_PACKS, cluster_rows, rows, tiles};
        use crate::fused::{MultiPass, RegisterResident};

        /// INT8 with a scale for the tensor.
        int8(QuantizeParams), max_threads [bf16: 1536, f16: 1536] = tiles::<T, Int8, WIDE_PACKS>;
        /// FP8 with a scale for the tensor.
        fp8(QuantizeParams), max_threads [bf16: 1536, f16: 1536] = tiles::<T, Fp8, WIDE_PACKS>;
        /// FP8 with a scale for each 1 x 128 group.
        fp8_per_group(QuantizeParams), max_threads [bf16: 1280, f16: 1280]
            = tiles::<T, Fp8PerGroup, WIDE_PACKS>;
        /// FP8 with a scale for each 128 x 128 block.
        fp8_per_block(QuantizeParams), max_threads [bf16: 1536, f16: 1536]
            = tiles::<T, Fp8PerBlock, WIDE_PACKS>;
        /// NVFP4.
        nvfp4(QuantizeParams), max_threads [bf16: 1280, f16: 1280, e4m3: 1024]
            = tiles::<T, Nvfp4, WIDE_PACKS>;
        /// MXFP4.
        mxfp4(QuantizeParams), max_threads [bf16: 1280, f16: 1280, e4m3: 1024]
            = tiles::<T, Mxfp4, WIDE_PACKS>;
        /// MXFP8.
        mxfp8(QuantizeParams), max_threads [bf16: 1280, f16: 1280] = tiles::<T, Mxfp8, WIDE_PACKS>;
        /// Finds the tensor's largest magnitude, for NVFP4's global scale.
        amax(QuantizeParams), max_threads [bf16: 1536, f16: 1536] = tiles::<T, Amax, WIDE_PACKS>;
        /// Any format that needs no whole row, on rows of any length and alignment.
        unaligned(QuantizeParams), max_threads [bf16: 1024, f16: 1024, f32: 1024, e4m3: 1024]
            = tiles::<T, Any, 1>;
        /// INT8 with a scale for each token.
        int8_per_token(QuantizeParams), packs 4, max_threads [bf16: 2048, f16: 2048]
            = rows::<T, Int8PerToken, RegisterResident<PACKS>, false>;
        /// FP8 with a scale for each token.
        fp8_per_token(QuantizeParams), packs 4, max_threads [bf16: 2048, f16: 2048]
            = rows::<T, Fp8PerToken, RegisterResident<PACKS>, false>;
        /// The epilogue and any format, with a CTA for each aligned row.
        fused(QuantizeParams), packs 4, max_threads [bf16: 512, f16: 512, f32: 512]
            = rows::<T, Any, RegisterResident<PACKS>, true>;
        /// The epilogue and any format, with a cluster for each of a few aligned rows.
        fused_cluster(QuantizeParams), packs 1, max_threads [bf16: 1024, f16: 1024, f32: 1024]
            = cluster_rows::<T, RegisterResident<PACKS>>;
        /// The epilogue and any format, on rows of any length and alignment.
        fused_multi_pass(QuantizeParams), max_threads [bf16: 512, f16: 512, f32: 512]
            = rows::<T, Any, MultiPass, true>;
    }

    /// The dequantizer. Its type is that of the output.
    mod dequantize {
        use crate::quantizers::{DequantizeParams, dequantize};

        /// Decodes any format.
        any(DequantizeParams), max_threads [bf16: 1280, f16: 1280, f32: 1280] = dequantize::<T>;
    }

    /// The kernels that touch only scales.
    mod scales {
        use crate::quantizers::{GlobalScaleParams, MoveScalesParams, global_scale, move_scales};

        /// Runs before and after [`quantize::amax`](super::quantize::amax), to make NVFP4's global scale.
        nvfp4_global(GlobalScaleParams), max_threads [32] = global_scale;
        /// Copies scales from one layout to another.
        relayout(MoveScalesParams), max_threads [1024] = move_scales;
    }

    /// The Mamba-2 mixer.
    mod mamba2 {
        use crate::mamba2::chunk_scan::{self, ChunkScanParams};
        use crate::mamba2::conv::{self, ConvParams};
        use crate::mamba2::decode::{self, DecodeParams};
        use crate::mamba2::gated_norm::{self, GatedNormParams};
        use crate::mamba2::scan::{ScanParams, scan};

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
        /// The state update for decoding.
        decode(DecodeParams), max_threads [bf16: 512, f16: 512] = decode::decode::<T>;
        /// The causal convolution.
        conv(ConvParams), max_threads [bf16: 512, f16: 512] = conv::conv::<T>;
        /// The gated RMSNorm.
        gated_norm(GatedNormParams), max_threads [bf16: 1024, f16: 1024]
            = gated_norm::gated_norm::<T>;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::DType;

    #[test]
    fn every_entry_knows_its_index_and_has_its_own_symbol() {
        for (index, entry) in ENTRIES.iter().enumerate() {
            assert_eq!(entry.index, index, "{}", entry.name);
        }
    }

    #[test]
    fn a_variant_has_a_kernel_for_each_listed_type_and_no_other() {
        let found = |dtype| {
            let entry = &reduce::few_rows.get(dtype)?.entry;
            Some((entry.name, entry.max_threads))
        };
        assert_eq!(found(DType::F16), Some(("reduce_few_rows_f16", 1024)));
        assert_eq!(found(DType::F32), Some(("reduce_few_rows_f32", 768)));
        assert_eq!(found(DType::E4m3), None);
    }
}
