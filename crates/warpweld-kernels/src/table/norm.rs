//! The norms on one GPU.

use crate::fused::steps::{All, Early};
use crate::fused::{MultiPass, RegisterResident};
use crate::norm::{cluster_rows, rows};
use crate::quantizers::QuantizeParams;

kernels! {
    norm:

    /// Any steps and any format, with a CTA for each aligned row.
    any(QuantizeParams), packs 4, max_threads [bf16: 512, f16: 512, f32: 256]
        = rows::<T, RegisterResident<PACKS, All>>;
    /// Any steps and any format, with a cluster for each of a few aligned rows.
    any_cluster(QuantizeParams), packs 1, max_threads [bf16: 512, f16: 512]
        = cluster_rows::<T, RegisterResident<PACKS, Early<All>>>;
    /// Any steps and any format, on rows of any length and alignment.
    any_multi_pass(QuantizeParams), max_threads [bf16: 512, f16: 512, f32: 512]
        = rows::<T, MultiPass<All>>;
}
