//! The untyped layer gives the reference's bytes, and refuses all that the typed builders' types rule out.

use anyhow::{Context, Result, ensure};
use warpweld::DType::{Bf16, E2m1x2, E4m3, E8m0, F16, F32, I8, I32, U8, U32};
use warpweld::untyped::{
    self, DequantizeArgs, MoveScalesArgs, Norm, QuantizeArgs, QuantizedTensorMut,
    QuantizedTensorRef, Residual, ScaleDirection, ScaleMove, Scales, TensorScaleRef,
};
use warpweld::{DType, Format, ScaleLayout, TensorMut, TensorRef, bf16};

use super::FORMATS;
use super::case::Case;
use super::expected::Expected;
use crate::harness::{Machine, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/untyped/every_format", every_format),
        Test::alone("quant/untyped/refusals", refusals),
    ]
}

/// The tensors have four axes, and the calls are replayed from a graph, which needs `prepare_format`.
fn every_format(machine: Machine) -> Result<()> {
    const SHAPE: &[usize] = &[2, 3, 5, 160];
    let device = machine.device(0)?;
    let stream = device.stream()?;
    for format in FORMATS {
        let case = Case { norm: format != Format::Fp8PerBlock, ..Case::new(format, [6, 5, 160]) };
        let expected = Expected::<bf16>::new(&case, &case.sample());
        let (codes_dtype, scales_dtype) = (format.codes_dtype(), format.scales_dtype(case.layout));
        let codes_shape = &untyped::codes_shape(format, SHAPE)?;
        let scales_shape = &[untyped::scales_len(format, case.layout, SHAPE)?];
        let (x, gamma) = (device.upload(&expected.x)?, device.upload(&expected.gamma)?);
        let mut codes = device.zeros::<u8>(codes_shape.iter().product())?;
        let mut scales = device.zeros::<u8>(expected.scales.len())?;
        let (multiplier, mut global) =
            (device.upload(&[expected.global_scale])?, device.zeros::<f32>(1)?);
        let mut decoded = device.zeros::<bf16>(case.len())?;
        let multiplier = TensorScaleRef::new(multiplier.tensor(F32, &[1])?, ScaleDirection::Encode);
        untyped::prepare_format(&device, Bf16, format)?;

        let graph = stream.capture(|| -> Result<()> {
            let written = match format.is_static() {
                true => Scales::Static(multiplier),
                false => Scales::Dynamic(scales.tensor_mut(scales_dtype, scales_shape)?),
            };
            let to = QuantizedTensorMut::new(
                format,
                codes.tensor_mut(codes_dtype, codes_shape)?,
                written,
            );
            let mut args = QuantizeArgs::new(x.tensor(Bf16, SHAPE)?, to);
            if format == Format::Nvfp4 {
                args.to.global_scale = Some(Scales::Dynamic(global.tensor_mut(F32, &[1])?));
            }
            let norm = Norm::Rms { gamma: gamma.tensor(Bf16, &[160])?, eps: case.norm_eps };
            args.epilogue.norm = case.norm.then_some(norm);
            args.launch(&device, &stream)?;

            let read = match format.is_static() {
                true => Scales::Static(multiplier),
                false => Scales::Dynamic(scales.tensor(scales_dtype, scales_shape)?),
            };
            let mut from =
                QuantizedTensorRef::new(format, codes.tensor(codes_dtype, codes_shape)?, read);
            let global = TensorScaleRef::new(global.tensor(F32, &[1])?, ScaleDirection::Encode);
            from.global_scale = (format == Format::Nvfp4).then_some(global);
            Ok(DequantizeArgs::new(from, decoded.tensor_mut(Bf16, SHAPE)?)
                .launch(&device, &stream)?)
        })?;
        // SAFETY: every buffer of the graph lives until the reads below have waited for it.
        unsafe { graph.launch(&stream) }?;

        ensure!(codes.read(&stream)? == expected.code.pack(&expected.codes), "{format:?}: codes");
        ensure!(scales.read(&stream)? == expected.scales, "{format:?}: scales");
        ensure!(decoded.read(&stream)? == expected.decoded, "{format:?}: decoded values");
    }
    Ok(())
}

/// Makes contiguous tensors that all start at one address.
#[derive(Clone, Copy)]
struct Aliases(u64);

impl Aliases {
    fn strides(shape: &[usize]) -> Vec<usize> {
        (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
    }

    fn read(self, dtype: DType, shape: &[usize]) -> TensorRef<'static> {
        // SAFETY: every call that is given such a tensor is refused, or else the test has failed.
        unsafe { TensorRef::from_raw(self.0, dtype, shape, &Self::strides(shape)) }.unwrap()
    }

    fn write(self, dtype: DType, shape: &[usize]) -> TensorMut<'static> {
        // SAFETY: every call that is given such a tensor is refused, or else the test has failed.
        unsafe { TensorMut::from_raw(self.0, dtype, shape, &Self::strides(shape)) }.unwrap()
    }

    fn scale(self, dtype: DType, shape: &[usize]) -> TensorScaleRef<'static> {
        TensorScaleRef::new(self.read(dtype, shape), ScaleDirection::Decode)
    }
}

/// Each row spoils one argument of a valid call.
fn refusals(machine: Machine) -> Result<()> {
    use Format::{Fp8, Fp8PerGroup, Fp8PerToken, Mxfp8, Nvfp4};

    const SHAPE: &[usize] = &[4, 64];
    const UNTOUCHED: [u8; 4096] = [0x7F; 4096];
    let device = machine.device(0)?;
    let (memory, stream) = (device.upload(&UNTOUCHED)?, device.stream()?);
    let at = Aliases(memory.view([UNTOUCHED.len()])?.address());
    let linear = ScaleLayout::Linear;

    macro_rules! quantize {
        ($format:expr, { $($($field:ident).+ = $value:expr),+ } => $($word:literal),+) => {{
            let codes = at.write($format.codes_dtype(), &untyped::codes_shape($format, SHAPE)?);
            let len = untyped::scales_len($format, linear, SHAPE)?;
            let scales = match $format.is_static() {
                true => Scales::Static(at.scale(F32, &[1])),
                false => Scales::Dynamic(at.write($format.scales_dtype(linear), &[len])),
            };
            let to = QuantizedTensorMut::new($format, codes, scales);
            let mut args = QuantizeArgs::new(at.read(Bf16, SHAPE), to);
            $(args.$($field).+ = $value;)+
            refused(args.launch(&device, &stream), &[$($word),+]).context(stringify!($($value),+))?;
        }};
    }
    let dynamic = |dtype, shape: &[usize]| Scales::Dynamic(at.write(dtype, shape));
    let given = |dtype, shape: &[usize]| Scales::Static(at.scale(dtype, shape));
    let (fp8, one) = (at.read(E4m3, SHAPE), Some(at.scale(F32, &[1])));
    quantize!(Fp8, { input = at.read(I8, SHAPE) } => "`input`", "i8", "bf16", "e4m3");
    quantize!(Fp8, { input = at.read(Bf16, &[]) } => "`input`", "0 axes");
    quantize!(Fp8, { to.codes = at.write(I8, SHAPE) } => "`codes`", "i8", "e4m3");
    quantize!(Fp8, { to.codes = at.write(E4m3, &[1, 4, 64]) } => "`codes`", "[4, 64]");
    quantize!(Fp8, { to.scales = given(F16, &[1]) } => "`scale`", "f16", "f32");
    quantize!(Fp8, { to.scales = given(F32, &[]) } => "`scale`", "[1]");
    quantize!(Fp8, { to.scales = dynamic(F32, &[1]) } => "`scales`", "Scales::Static");
    quantize!(Fp8PerToken, { to.scales = given(F32, &[1]) } => "`scales`", "Scales::Dynamic");
    quantize!(Fp8PerToken, { to.scales = dynamic(E8m0, &[4]) } => "`scales`", "e8m0", "f32");
    quantize!(Fp8PerToken, { to.scales = dynamic(F32, &[4, 1]) } => "`scales`", "[4]");
    quantize!(Fp8PerToken, { to.clamp = Some(at.read(Bf16, &[2])) } => "`clamp`", "f32");
    quantize!(Fp8PerToken, { to.row_sums = Some(at.write(F16, &[4])) } => "`row_sums`", "f32");
    quantize!(Fp8PerGroup, { to.scales = dynamic(E4m3, &[4]) } => "`scales`", "e4m3", "f32");
    quantize!(Fp8PerGroup, { to.layout = ScaleLayout::Packed } => "`layout`", "Packed");
    quantize!(Mxfp8, { to.scales = dynamic(F32, &[8]) } => "`scales`", "e8m0");
    quantize!(Nvfp4, { to.codes = at.write(U8, &[4, 32]) } => "`codes`", "e2m1x2");
    quantize!(Nvfp4, { to.global_scale = Some(dynamic(U8, &[1])) } => "`global_scale`", "f32");
    quantize!(Nvfp4, { row_counts = Some(at.read(U32, &[1])) } => "`row_counts`", "i32");
    quantize!(Nvfp4, { epilogue.output = Some(at.write(F16, SHAPE)) } => "`output`", "bf16");
    quantize!(Nvfp4, { input_scale = one } => "`input_scale`", "e4m3", "bf16");
    quantize!(Nvfp4, { input = fp8, input_scale = Some(at.scale(U8, &[1])) } => "`input_scale`", "f32");
    let residual = Some(Residual::ReadOnly(fp8));
    quantize!(Nvfp4, { input = fp8, input_scale = one, epilogue.residual = residual } => "FP8", "residual");

    macro_rules! dequantize {
        ($($field:ident).+ = $value:expr => $($word:literal),+) => {{
            let from = QuantizedTensorRef::new(Mxfp8, fp8, Scales::Dynamic(at.read(E8m0, &[8])));
            let mut args = DequantizeArgs::new(from, at.write(F32, SHAPE));
            args.$($field).+ = $value;
            refused(args.launch(&device, &stream), &[$($word),+]).context(stringify!($value))?;
        }};
    }
    dequantize!(output = at.write(E4m3, SHAPE) => "`output`", "e4m3", "f32");
    dequantize!(output = at.write(F32, &[]) => "`output`", "0 axes");
    dequantize!(from.codes = at.read(E2m1x2, SHAPE) => "`codes`", "e4m3");
    dequantize!(from.scales = Scales::Dynamic(at.read(E4m3, &[8])) => "`scales`", "e8m0");
    dequantize!(from.scales = Scales::Static(at.scale(F32, &[1])) => "`scales`", "Scales::Dynamic");
    dequantize!(from.global_scale = one => "`global_scale`", "Nvfp4");
    dequantize!(row_counts = Some(at.read(I32, &[1, 1])) => "`row_counts`", "[1]");

    let len = untyped::stored_len(ScaleLayout::Tiles8x4, &[2, 2])?;
    let interleave = |from, to| {
        MoveScalesArgs::new(from, to, ScaleMove::Interleave(ScaleLayout::Tiles8x4))
            .launch(&device, &stream)
    };
    refused(interleave(at.read(F16, &[2, 2]), at.write(F16, &[len])), &["`linear`", "2 bytes"])?;
    refused(interleave(at.read(U8, &[]), at.write(U8, &[len])), &["`linear`", "0 axes"])?;
    refused(interleave(at.read(U8, &[2, 2]), at.write(F32, &[len])), &["`interleaved`", "u8"])?;
    refused(interleave(at.read(U8, &[2, 2]), at.write(U8, &[8, 4])), &["`interleaved`", "[32]"])?;
    refused(untyped::prepare_format(&device, I32, Fp8), &["`dtype`", "i32"])?;

    ensure!(memory.read(&stream)? == UNTOUCHED, "a refused call wrote something");
    Ok(())
}
