//! The delta rule, token by token.

use crate::delta::decode::deferred::{self, DeferredParams};
use crate::delta::decode::{self, DecodeParams};

kernels! {
    delta:

    /// The decode step for one token of each sequence, with bf16 heads of 128 channels, on `f32` states of `[V, K]`.
    step_v_by_k(DecodeParams), max_threads [512] = decode::usual::<false, true>;
    /// The same on states of `[K, V]`.
    step_k_by_v(DecodeParams), max_threads [512] = decode::usual::<true, true>;
    /// The same on bf16 states of `[V, K]`.
    step_16_bits_v_by_k(DecodeParams), max_threads [512] = decode::usual::<false, false>;
    /// The same on bf16 states of `[K, V]`.
    step_16_bits_k_by_v(DecodeParams), max_threads [512] = decode::usual::<true, false>;
    /// The recurrence for any tables, sizes and activations, on `f32` states of `[V, K]`.
    general_v_by_k(DecodeParams), max_threads [384] = decode::general::<false, true>;
    /// The same on states of `[K, V]`.
    general_k_by_v(DecodeParams), max_threads [384] = decode::general::<true, true>;
    /// The same on 16-bit states of `[V, K]`.
    general_16_bits_v_by_k(DecodeParams), max_threads [384] = decode::general::<false, false>;
    /// The same on 16-bit states of `[K, V]`.
    general_16_bits_k_by_v(DecodeParams), max_threads [384] = decode::general::<true, false>;
    /// The recurrence on states of INT8, in either layout.
    int8(DecodeParams), max_threads [384] = decode::on_8_bits::<true>;
    /// The same on states of E4M3.
    e4m3(DecodeParams), max_threads [384] = decode::on_8_bits::<false>;
    /// The decode step for one token of each sequence, with bf16 heads of 128 channels, on deferred `f32` states of `[V, K]`.
    deferred_v_by_k(DeferredParams), max_threads [512] = deferred::usual::<false>;
    /// The same on states of `[K, V]`.
    deferred_k_by_v(DeferredParams), max_threads [512] = deferred::usual::<true>;
    /// The decode step with every option, or a flush, on deferred states of `[V, K]`.
    deferred_general_v_by_k(DeferredParams), max_threads [384] = deferred::general::<false>;
    /// The same on states of `[K, V]`.
    deferred_general_k_by_v(DeferredParams), max_threads [384] = deferred::general::<true>;
}
