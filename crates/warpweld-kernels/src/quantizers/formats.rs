//! The formats that a kernel can be compiled for.

use bytemuck::bytes_of;
use warpweld_simt::global::DevPtr;

use crate::batch::Divisor;
use crate::quant::{Blocking, Code, Quantized, Scaling};

/// The format that a kernel is compiled for.
pub trait Format {
    /// Replaces run-time values with constants, so that the compiler drops the code of other formats.
    fn specialise(quantized: Quantized) -> Quantized;

    /// Tells the host whether a kernel for this format, with no clamp and no row sums, can write this tensor.
    #[inline]
    fn covers(quantized: &Quantized) -> bool {
        !quantized.limits() && bytes_of(&Self::specialise(*quantized)) == bytes_of(quantized)
    }
}

/// Any format, as the parameters say.
pub struct Any;

impl Format for Any {
    #[cfg_attr(gpu, inline(always))]
    fn specialise(quantized: Quantized) -> Quantized {
        quantized
    }
}

/// Any format, but with no global scale to compute for each row, which would take more registers.
pub struct AnyButNvfp4PerToken;

impl Format for AnyButNvfp4PerToken {
    #[cfg_attr(gpu, inline(always))]
    fn specialise(quantized: Quantized) -> Quantized {
        Quantized { computes_global_scales: 0, ..quantized }
    }
}

macro_rules! formats {
    ($($name:ident: $code:ident, $blocking:ident $(, $($field:ident).+ = $value:expr)*;)*) => {$(
        #[doc = concat!("`Code::", stringify!($code), "` with `Blocking::", stringify!($blocking), "`.")]
        pub struct $name;

        impl Format for $name {
            #[cfg_attr(gpu, inline(always))]
            fn specialise(mut quantized: Quantized) -> Quantized {
                (quantized.code, quantized.blocking) = (Code::$code, Blocking::$blocking);
                // A static format always has a scale, so the tests for the other modes can go.
                if quantized.blocking == Blocking::NONE && quantized.scaling != Scaling::DECODE {
                    quantized.scaling = Scaling::ENCODE;
                }
                // Only NVFP4 has global scales. Unless it computes them, it needs no whole row.
                if !matches!(quantized.blocking, Blocking::NVFP4 | Blocking::MEASURE) {
                    quantized.scale_rows = Divisor::NONE;
                } else if quantized.scaling == Scaling::PER_TOKEN {
                    quantized.scaling = Scaling::ONE;
                }
                quantized.computes_global_scales = 0;
                $(quantized.$($field).+ = $value;)*
                quantized
            }
        }
    )*};
}

formats! {
    Int8: INT8, NONE;
    Fp8: E4M3, NONE;
    Int8PerToken: INT8, NONE, scaling = Scaling::PER_TOKEN;
    Fp8PerToken: E4M3, NONE, scaling = Scaling::PER_TOKEN;
    Fp8PerGroup: E4M3, GROUP, scaling = Scaling::ONE;
    Fp8PerBlock: E4M3, SQUARE, scaling = Scaling::ONE;
    Nvfp4: E2M1, NVFP4, grid.column_bytes = 1;
    Nvfp4PerToken: E2M1, NVFP4, grid.column_bytes = 1, scaling = Scaling::PER_TOKEN,
        computes_global_scales = 1, scale_rows = Divisor::NONE;
    Mxfp4: E2M1, MX, scaling = Scaling::ONE, grid.column_bytes = 1;
    Mxfp8: E4M3, MX, scaling = Scaling::ONE, grid.column_bytes = 1;
    Amax: E4M3, MEASURE, scaling = Scaling::ONE, codes.base = DevPtr::NULL;
}
