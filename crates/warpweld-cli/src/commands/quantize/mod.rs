//! `warpweld run quantize` and `warpweld run dequantize`.

pub mod decode;
pub mod encode;

/// The tensor that a `QuantizedSpec` describes, as a `$tensor` of `$shape`, made of `$view`s of two buffers of bytes. `$scale`
/// serves a static format.
///
/// # Safety
/// The buffers have the sizes of its codes and its scales, and outlive the work.
macro_rules! quantized {
    ($tensor:ident, $view:ident, $stored:expr, $shape:expr, $codes:expr, $scales:expr, $scale:expr) => {{
        use warpweld::{DecodeScale, E8m0};
        use $crate::files::quantized::FormatName::*;
        let (format, layout, shape) = ($stored.format(), $stored.layout(), $shape);
        let codes = ($codes.view([$codes.len()])?.address(), format.codes_shape(shape)?);
        let scales =
            ($scales.view([$scales.len()])?.address(), [format.scales_len(layout, shape)?]);
        macro_rules! with {
            ($constructor:ident, $type:ty) => {
                $tensor::$constructor(
                    $view::from_raw(codes.0, codes.1),
                    $view::<$type, 1>::from_raw(scales.0, scales.1),
                )
            };
        }
        match $stored.format {
            Int8 => $tensor::int8($view::from_raw(codes.0, codes.1), $scale),
            Fp8 => $tensor::fp8($view::from_raw(codes.0, codes.1), $scale),
            Int8Token => with!(int8_per_token, _),
            Fp8Token => with!(fp8_per_token, _),
            Fp8Group if $stored.has_ue8m0_groups() => with!(fp8_per_group, E8m0),
            Fp8Group => with!(fp8_per_group, DecodeScale),
            Fp8Block if $stored.has_ue8m0_groups() => with!(fp8_per_block, E8m0),
            Fp8Block => with!(fp8_per_block, DecodeScale),
            Nvfp4 => with!(nvfp4, _),
            Mxfp4 => with!(mxfp4, _),
            Mxfp8 => with!(mxfp8, _),
        }
        .layout(layout)
    }};
}

pub(crate) use quantized;
