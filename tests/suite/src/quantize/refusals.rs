//! Typed calls that cannot work. Each error names its cause and the number needed, and nothing is written.

use anyhow::{Result, ensure};
use warpweld::ScaleLayout::{ColumnMajor, Linear, Tiles128x4};
use warpweld::{
    DecodeScale, E4m3, E8m0, EncodeScale, Format, Quantized, QuantizedMut, ScaleRule, Simulator,
    View, ViewMut, bf16,
};

use crate::harness::{Machine, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![Test::alone("quant/refusals", refusals)]
}

fn refusals(machine: Machine) -> Result<()> {
    const SHAPE: [usize; 2] = [4, 64];
    const UNTOUCHED: [u8; 4096] = [0x7F; 4096];
    let device = machine.device(0)?;
    let (mut memory, stream) = (device.upload(&UNTOUCHED)?, device.stream()?);
    let at = memory.view_mut([UNTOUCHED.len()])?.address();
    macro_rules! view {
        ($view:ty, $shape:expr $(, + $offset:expr)?) => {
            // SAFETY: every call that is given such a view is refused, or else the test has failed.
            unsafe { <$view>::from_raw(at $(+ $offset)?, $shape) }
        };
    }
    macro_rules! refuses {
        ($x:expr, $to:expr $(, $step:ident($($argument:expr),*))* => $($word:literal),+) => {
            let call = device.quantize($x, $to)$(.$step($($argument),*))*;
            refused(call.launch(&stream), &[$($word),+])?;
        };
    }
    let input = |shape| view!(View<bf16, 2>, shape);
    let (x, fp8) = (input(SHAPE), view!(View<E4m3, 2>, SHAPE));
    let one = view!(View<EncodeScale, 1>, [1]);
    let nvfp4 = |codes, scales| {
        QuantizedMut::nvfp4(view!(ViewMut<_, 2>, codes), view!(ViewMut<_, 1>, [scales]))
    };
    let token = |shape @ [rows, _]: [usize; 2]| {
        QuantizedMut::fp8_per_token(view!(ViewMut<_, 2>, shape), view!(ViewMut<_, 1>, [rows]))
    };
    let (codes, floats) =
        (|| view!(ViewMut<E4m3, 2>, SHAPE), |len| view!(ViewMut<DecodeScale, 1>, [len]));
    let mxfp8 =
        |len, offset| QuantizedMut::mxfp8(codes(), view!(ViewMut<E8m0, 1>, [len], + offset));

    refuses!(input([4, 40]), nvfp4([4, 22], 12) => "`codes`", "22 bytes", "need 20", "such as 24");
    refuses!(input([4, 40]), nvfp4([4, 20], 10) => "`scales`", "[10]", "[12]");
    refuses!(x, nvfp4([4, 24], 16) => "`codes`", "[4, 24]", "[4, 32]");
    refuses!(x, nvfp4([3, 64], 32) => "`codes`", "[3, 64]", "[4, 64]");
    refuses!(x, nvfp4(SHAPE, 16) => "`scales`", "[16]", "[32]");
    refuses!(x, token([4, 128]) => "`codes`", "[4, 128]", "[4, 64]");
    // SAFETY: the call that is given this view is refused, or else the test has failed.
    let overlapping = unsafe { ViewMut::from_raw_strided(at, [4, 24], [20, 1]) };
    let to = QuantizedMut::nvfp4(overlapping, view!(ViewMut<_, 1>, [12]));
    refuses!(input([4, 40]), to => "`codes`", "stride of 20", "overlap");
    let globals = |len| view!(View<EncodeScale, 1>, [len]);
    let to = nvfp4([4, 32], 16).global_scale(globals(3));
    refuses!(x, to => "`global_scale`", "[3]", "[1] for the tensor", "[4] for each row");
    refuses!(fp8, nvfp4([4, 32], 16).global_scale(globals(4)) => "`input_scale`", "one given");
    let to = nvfp4([4, 32], 16).compute_global_scale(view!(ViewMut<_, 1>, [4]));
    refuses!(fp8, to, input_scale(one) => "`global_scale`", "each row", "dequantize it first");
    refuses!(x, nvfp4([4, 32], 16).layout(Tiles128x4) => "`scales`", "[16]", "[512]");
    refuses!(x, mxfp8(512, 2).layout(Tiles128x4) => "`scales`", "multiple of 4");
    refuses!(x, mxfp8(8, 0).layout(ColumnMajor) => "`layout`", "ColumnMajor", "4 bytes");
    refuses!(x, mxfp8(8, 0).global_scale(one) => "`global_scale`", "Nvfp4", "Mxfp8");
    refuses!(x, mxfp8(8, 0).min_scale(true) => "`min_scale`", "per-token");
    refuses!(x, mxfp8(8, 0), row_counts(view!(View<i32, 1>, [4])) => "`row_counts`", "[4]", "[1]");
    refuses!(x, mxfp8(8, 0), rms_norm(view!(View<bf16, 1>, [63]), 1e-6) => "`gamma`", "[64]");
    refuses!(x, token(SHAPE).layout(Tiles128x4) => "`layout`", "Linear");
    refuses!(x, token(SHAPE).rule(ScaleRule::Floor) => "`rule`", "MX");
    refuses!(x, token(SHAPE).clamp(view!(View<f32, 1>, [1])) => "`clamp`", "[2]");
    refuses!(x, token(SHAPE).row_sums(view!(ViewMut<f32, 1>, [4], + 2)) => "`row_sums`", "4");
    refuses!(x, QuantizedMut::fp8_per_group(codes(), floats(4)).eps(0.0) => "`eps`", "1e-35");
    refuses!(x, QuantizedMut::fp8_per_block(codes(), floats(1)), add_residual_from(x) => "spans rows");
    refuses!(fp8, token(SHAPE) => "`input`", "FP8", "Nvfp4");
    refuses!(fp8, nvfp4([4, 32], 16) => "`input_scale`", "given global scale");
    refuses!(fp8, mxfp8(8, 0) => "`input_scale`", "missing");
    refuses!(input([1 << 40, 8]), token([1 << 40, 8]) => "1099511627776 rows", "split");
    refuses!(input([1, 1 << 40]), token([1, 1 << 40]) => "1099511627776", "17179869184");
    let summed = token([1, 1 << 21]).row_sums(view!(ViewMut<f32, 1>, [1]));
    refuses!(input([1, 1 << 21]), summed => "2097152", "1048576");
    let gaps = view!(View<bf16, 3>, [2, 4, 64]).narrow(1, 0..3)?;
    let to = QuantizedMut::fp8(view!(ViewMut<E4m3, 3>, [2, 3, 64]), one);
    refuses!(gaps, to => "`input`", "axis 0", "192");
    let foreign = Simulator::new(0)?.device().zeros::<bf16>(256)?;
    refuses!(foreign.view(SHAPE)?, token(SHAPE) => "`input`", "another device");

    let from = Quantized::mxfp8(fp8, view!(View<E8m0, 1>, [7]));
    let decoding = device.dequantize(from, view!(ViewMut<f32, 2>, SHAPE)).launch(&stream);
    refused(decoding, &["`scales`", "[7]", "[8]"])?;
    let moving =
        |linear, len| device.interleave_scales(linear, view!(ViewMut<u8, 1>, [len]), Tiles128x4);
    let linear = view!(View<u8, 2>, [3, 5]);
    refused(moving(linear, 15).launch(&stream), &["`interleaved`", "[1024]"])?;
    refused(moving(linear.narrow(1, 0..4)?, 512).launch(&stream), &["`linear`", "contiguous"])?;
    let halves = device.interleave_scales(x, view!(ViewMut<bf16, 1>, [512]), Tiles128x4);
    refused(halves.launch(&stream), &["`linear`", "2 bytes"])?;
    refused(Format::Mxfp4.padded_shape([3, usize::MAX]), &["17179869184"])?;
    refused(Format::Nvfp4.scales_len(ColumnMajor, [3, 96]), &["`layout`", "4 bytes"])?;
    refused(Format::Mxfp8.scales_len(Linear, [usize::MAX, 64]), &["addressed"])?;

    ensure!(memory.read(&stream)? == UNTOUCHED, "a refused call wrote something");
    Ok(())
}
