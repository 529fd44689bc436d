//! The kernels on either side of a recurrent layer's scan.

use crate::mixer::conv::{self, ConvParams};
use crate::mixer::gated_norm::{self, GatedNormParams};

kernels! {
    mixer:

    /// The causal convolution.
    conv(ConvParams), max_threads [bf16: 512, f16: 512] = conv::conv::<T>;
    /// The gated RMSNorm.
    gated_norm(GatedNormParams), max_threads [bf16: 1024, f16: 1024]
        = gated_norm::gated_norm::<T>;
}
