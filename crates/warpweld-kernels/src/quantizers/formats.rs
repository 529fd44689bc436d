//! The formats that a kernel can be compiled for.

use warpweld_simt::global::DevPtr;

use crate::quant::{Blocking, Code, Quantized, Scaling};

/// The format that a kernel is compiled for.
pub trait Format {
    /// Replaces run-time values with constants, so that the compiler drops the code of other formats.
    fn specialise(quantized: Quantized) -> Quantized;
}

/// Any format, as the parameters say.
pub struct Any;

impl Format for Any {
    #[cfg_attr(gpu, inline(always))]
    fn specialise(quantized: Quantized) -> Quantized {
        quantized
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
    Mxfp4: E2M1, MX, scaling = Scaling::ONE, grid.column_bytes = 1;
    Mxfp8: E4M3, MX, scaling = Scaling::ONE, grid.column_bytes = 1;
    Amax: E4M3, MEASURE, scaling = Scaling::ONE, codes.base = DevPtr::NULL;
}
