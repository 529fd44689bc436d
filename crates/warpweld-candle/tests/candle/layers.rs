//! The norms, the activations and the quantizers.

use candle_core::{D, DType, Device, Tensor};
use warpweld::{Activation, Format, ScaleLayout};
use warpweld_candle::{Epilogue, Quantizer, Result};

use crate::rig::{EPS, FLOATS, Rig, assert_near, assert_refused, host, normalised, values};

#[test]
fn rms_norm_updates_its_residual() -> Result<()> {
    for dtype in FLOATS {
        let rig = Rig::new(dtype)?;
        let (x, residual, gamma) =
            (rig.random((2, 3, 72))?, rig.random((2, 3, 72))?, rig.random(72)?);
        let plain = normalised(&host(&x)?)?.broadcast_mul(&host(&gamma)?)?;
        rig.check(&rig.kernels.rms_norm(&x, &gamma, EPS)?, &plain)?;

        let sum = (host(&x)? + host(&residual)?)?;
        let epilogue = Epilogue::rms_norm(&gamma, EPS).weight_bias(1.0).add_residual(&residual);
        let y = rig.kernels.norm(&x, epilogue).launch()?;
        rig.check(&y, &normalised(&sum)?.broadcast_mul(&(host(&gamma)? + 1.0)?)?)?;
        assert_near(&residual, &sum.to_dtype(dtype)?, 0.0)?;
    }
    Ok(())
}

#[test]
fn layer_norm_has_both_biases() -> Result<()> {
    let rig = Rig::new(DType::F32)?;
    let (x, bias, gamma, beta) =
        (rig.random((3, 40))?, rig.random(40)?, rig.random(40)?, rig.random(40)?);
    let sum = host(&x)?.broadcast_add(&host(&bias)?)?;
    let centred = sum.broadcast_sub(&sum.mean_keepdim(1)?)?;
    let expected =
        normalised(&centred)?.broadcast_mul(&host(&gamma)?)?.broadcast_add(&host(&beta)?)?;
    let epilogue = Epilogue::layer_norm(&gamma, EPS).bias(&bias).beta(&beta);
    rig.check(&rig.kernels.norm(&x, epilogue).launch()?, &expected)
}

#[test]
fn activations_equal_candles() -> Result<()> {
    for dtype in FLOATS {
        let rig = Rig::new(dtype)?;
        let x = rig.random((3, 48))?;
        let (whole, halves) = (host(&x)?, x.chunk(2, 1)?);
        let (gate, up) = (host(&halves[0])?, host(&halves[1])?);
        for (activation, expected) in [
            (Activation::SwiGlu, (gate.silu()? * &up)?),
            (Activation::GeGluTanh, (gate.gelu()? * &up)?),
            (Activation::GeGluErf, (gate.gelu_erf()? * &up)?),
            (Activation::GeluTanh, whole.gelu()?),
            (Activation::ReluSquared, whole.relu()?.sqr()?),
        ] {
            rig.check(&rig.kernels.activation(activation, &x).launch()?, &expected)?;
            let apart = rig.kernels.gated_activation(activation, &halves[0], &halves[1]).launch();
            if activation.is_gated() {
                rig.check(&apart?, &expected)?;
            } else {
                assert_refused(apart, "`up` is for gated");
            }
        }
    }
    Ok(())
}

#[test]
fn static_fp8_equals_candles_cast() -> Result<()> {
    let rig = Rig::new(DType::F32)?;
    let x = rig.random((4, 64))?;
    let expected = (host(&x)? * 8.0)?.to_dtype(DType::F8E4M3)?;
    let scale = |scale: f32| rig.place(Tensor::new(&[scale], &Device::Cpu)?);
    let fp8 = Quantizer::from(Format::Fp8);
    for quantizer in [fp8.clone().encode_scale(&scale(8.0)?), fp8.decode_scale(&scale(0.125)?)] {
        let quantized = rig.kernels.quantize(&x, quantizer)?;
        assert_eq!(values(&quantized.codes)?, values(&expected)?);
        assert_near(
            &rig.kernels.dequantize(&quantized, DType::F32)?,
            &(host(&expected)? / 8.0)?,
            0.0,
        )?;
    }
    assert_refused(rig.kernels.quantize(&x, Format::Fp8), "has no scale for Fp8");
    let per_token = Quantizer::from(Format::Fp8PerToken).encode_scale(&scale(1.0)?);
    assert_refused(rig.kernels.quantize(&x, per_token), "`global_scale`");
    Ok(())
}

#[test]
fn a_token_is_scaled_by_its_largest_value() -> Result<()> {
    let rig = Rig::new(DType::BF16)?;
    let x = rig.random((5, 64))?;
    let quantized = rig.kernels.quantize(&x, Format::Fp8PerToken)?;
    let scales = quantized.scales.expect("the format is dynamic");
    assert_near(&scales, &(host(&x)?.abs()?.max(D::Minus1)? / 448.0)?, 1e-6)?;
    assert_near(&host(&quantized.codes)?.broadcast_mul(&host(&scales)?.unsqueeze(1)?)?, &x, 0.04)
}

#[test]
fn every_dynamic_format_survives_a_round_trip() -> Result<()> {
    let rig = Rig::new(DType::BF16)?;
    let (x, gamma) = (rig.random((3, 128))?, rig.random(128)?);
    let normed = normalised(&host(&x)?)?.broadcast_mul(&host(&gamma)?)?;
    let global = rig.place(Tensor::new(&[64.0f32], &Device::Cpu)?)?;
    let nvfp4 =
        Quantizer::from(Format::Nvfp4).layout(ScaleLayout::Tiles128x4).encode_scale(&global);
    for (quantizer, tolerance) in [
        (Format::Int8PerToken.into(), 0.02),
        (Format::Fp8PerGroup.into(), 0.05),
        (Format::Mxfp8.into(), 0.07),
        (Format::Mxfp4.into(), 0.25),
        (nvfp4, 0.2),
    ] {
        let restore = |quantized| rig.kernels.dequantize(&quantized, DType::F32);
        assert_near(&restore(rig.kernels.quantize(&x, quantizer.clone())?)?, &x, tolerance)?;
        let norm = rig.kernels.norm(&x, Epilogue::rms_norm(&gamma, EPS));
        assert_near(&restore(norm.quantize(quantizer.clone())?)?, &normed, tolerance)?;
        let gelu = rig.kernels.activation(Activation::GeluErf, &x).quantize(quantizer)?;
        assert_near(&restore(gelu)?, &host(&x)?.gelu_erf()?, tolerance)?;
    }
    Ok(())
}
