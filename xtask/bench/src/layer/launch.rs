//! Makes warpweld's call for a case.

use anyhow::Result;
use warpweld::{
    DecodeScale, Device, EncodeScale, Format, Normalize, QuantizedMut, Stream, View, ViewMut, bf16,
};

use super::case::{Case, Operation};
use super::operands::{Addresses, EPS};

/// # Safety
/// The addresses are those of buffers that are large enough for the case, that only `stream` uses,
/// and that outlive the kernel.
pub unsafe fn launch(device: &Device, case: Case, at: Addresses, stream: &Stream) -> Result<()> {
    let ([tokens, heads, width], shape) = (case.shape, case.matrix());
    // SAFETY: the caller vouches for the buffers.
    unsafe {
        let x = View::<bf16, 2>::from_raw(at.x, [tokens, case.stride()]);
        let [gamma, beta] = [at.gamma, at.beta].map(|at| View::<bf16, 1>::from_raw(at, [width]));
        let residual = ViewMut::<bf16, 2>::from_raw(at.residual, shape);
        let norm = match case.operation {
            Operation::Rms => device.norm(x).rms_norm(gamma, EPS),
            Operation::AddRms => device.norm(x).add_residual(residual).rms_norm(gamma, EPS),
            Operation::Gemma => device.norm(x).rms_norm(gamma, EPS).weight_bias(1.0),
            Operation::Sandwich => {
                let norm = device.norm(x).sandwich_norm(beta, EPS).add_residual(residual);
                norm.rms_norm(gamma, EPS).weight_bias(1.0)
            }
            Operation::LayerNorm => device.norm(x).layer_norm(gamma, EPS).beta(beta),
            Operation::HeadNorm { others } => {
                let qkv = ViewMut::<bf16, 3>::from_raw(at.x, [tokens, heads + others, width]);
                let q = qkv.narrow(1, 0..heads)?;
                if case.is_in_place() {
                    return Ok(device.norm_in_place(q).rms_norm(gamma, EPS).launch(stream)?);
                }
                let norm = device.norm(q.as_view()).rms_norm(gamma, EPS);
                return finish(norm, case, at, case.shape, stream);
            }
            Operation::Activation(activation) => {
                let call = device.activation(activation, x);
                let call = match quantized(case, at, shape)? {
                    Some(to) => call.quantize(to),
                    None => call.output(ViewMut::from_raw(at.y, shape)),
                };
                return Ok(call.launch(stream)?);
            }
        };
        finish(norm, case, at, shape, stream)
    }
}

/// # Safety
/// The same as for [`launch`].
unsafe fn finish<const N: usize>(
    norm: Normalize<'_, bf16, N>,
    case: Case,
    at: Addresses,
    shape: [usize; N],
    stream: &Stream,
) -> Result<()> {
    // SAFETY: the caller vouches for the buffers.
    let norm = unsafe {
        match quantized(case, at, shape)? {
            Some(to) => norm.quantize(to),
            None => norm.output(ViewMut::from_raw(at.y, shape)),
        }
    };
    Ok(norm.launch(stream)?)
}

/// # Safety
/// The same as for [`launch`].
unsafe fn quantized<'a, const N: usize>(
    case: Case,
    at: Addresses,
    shape: [usize; N],
) -> Result<Option<QuantizedMut<'a, N>>> {
    let Some(format) = case.format else { return Ok(None) };
    let (codes, scales) = (format.codes_shape(shape)?, [format.scales_len(case.layout(), shape)?]);
    // SAFETY: the caller vouches for the buffers.
    let to =
        unsafe {
            if format == Format::Nvfp4 {
                let codes = ViewMut::from_raw(at.codes, codes);
                QuantizedMut::nvfp4(codes, ViewMut::from_raw(at.scales, scales))
                    .global_scale(View::<EncodeScale, 1>::from_raw(at.global_scale, [1]))
            } else {
                let fp8 = match format {
                    Format::Fp8PerGroup => QuantizedMut::fp8_per_group::<DecodeScale>,
                    _ => QuantizedMut::fp8_per_token,
                };
                fp8(ViewMut::from_raw(at.codes, codes), ViewMut::from_raw(at.scales, scales))
            }
        };
    Ok(Some(to.layout(case.layout())))
}
