//! NVFP4 with a global scale for each entry of a batch, or for each row.
//!
//! [`Case::check`] requires the device to equal the reference in every byte. So whatever a test here
//! asserts of the reference's result also holds for the device.

use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use warpweld::{E2m1x2, E4m3, EncodeScale, Format, QuantizedMut, ScaleLayout, bf16, f16};
use warpweld_reference::Storage;

use super::case::{Case, PerTensorScale, Scope};
use super::expected::Expected;
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};

const SCOPES: [Scope; 2] = [Scope::Entry, Scope::Row];

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/global_scales/every_kernel", every_kernel),
        Test::on_each_target("quant/global_scales/as_if_alone", as_if_alone),
        Test::on_each_target("quant/global_scales/bad_scales", bad_scales),
        Test::on_each_target("quant/global_scales/unfit_values", unfit_values),
        Test::on_each_target("quant/global_scales/extents", extents),
        Test::on_each_target("quant/global_scales/heads", heads),
    ]
}

fn nvfp4(shape: [usize; 3], scope: Scope) -> Case {
    Case { scope, ..Case::new(Format::Nvfp4, shape) }
}

/// Each kind of scale, with row counts, on rows that reach each schedule.
fn every_kernel(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    let given = [PerTensorScale::Encode(40.0), PerTensorScale::Decode(0.03)];
    for scope in SCOPES {
        for scale in given.into_iter().chain([PerTensorScale::Computed]) {
            for (rows, columns) in [(37, 48), (5, 232), (2, 4096)] {
                let (counts, layout) = (Some(vec![rows as i32, 0, 1]), ScaleLayout::Tiles128x4);
                let case = Case { scale, counts, layout, ..nvfp4([3, rows, columns], scope) };
                case.check::<bf16>(&devices, &case.sample())?;
                case.check::<f32>(&devices, &case.sample())?;
                let fused = Case { residual: true, norm: true, plain: true, ..case.clone() };
                fused.check::<f16>(&devices, &case.sample())?;
                let skews = [Misalignment { shift: 1, padding: 3 }; 2];
                Case { skews, ..case.clone() }.check::<bf16>(&devices, &case.sample())?;
                if (scope, scale) != (Scope::Row, PerTensorScale::Computed) {
                    let fp8_input = Some(PerTensorScale::Decode(0.7));
                    Case { fp8_input, ..case.clone() }.check::<f32>(&devices, &case.sample())?;
                }
            }
        }
    }
    Ok(())
}

/// An entry or a row gets the bytes that it would get as a tensor of its own.
fn as_if_alone(machine: Machine) -> Result<()> {
    let devices = machine.variants()?;
    for (scope, rows) in [(Scope::Entry, 3), (Scope::Row, 1)] {
        let (batch, alone) = (nvfp4([2, 3, 96], scope), nvfp4([1, rows, 96], Scope::Tensor));
        let x = batch.sample::<bf16>();
        let together = batch.check(&devices, &x)?;
        for (index, x) in x.chunks(alone.len()).enumerate() {
            let (part, at) = (alone.check(&devices, x)?, index * alone.len());
            ensure!(part.global_scale == together.global_scales[index], "{scope:?} {index}");
            ensure!(together.codes[at..].starts_with(&part.codes), "{scope:?} {index}");
            ensure!(together.scales[at / 16..].starts_with(&part.scales), "{scope:?} {index}");
        }
    }
    Ok(())
}

/// A scale that is not positive and finite makes its own values NaN, and no others.
fn bad_scales(machine: Machine) -> Result<()> {
    let scale_factors = &[1.0, f32::NAN, 2.0, 0.0, -1.0, f32::INFINITY];
    for scope in SCOPES {
        for scale in [PerTensorScale::Encode(40.0), PerTensorScale::Decode(0.03)] {
            for plain in [false, true] {
                let case = Case { scale, scale_factors, plain, ..nvfp4([6, 2, 32], scope) };
                let found = case.check(&machine.variants()?, &vec![bf16::ONE; case.len()])?;
                for (index, back) in found.decoded.chunks(case.len() / case.scales()).enumerate() {
                    let is_bad = !matches!(index % 6, 0 | 2);
                    ensure!(back.iter().all(|it| it.is_nan() == is_bad), "{index} of {case:?}");
                }
            }
        }
    }
    Ok(())
}

/// A computed scale passes over values that are not finite. It is 1 if no value is left, if the quotient
/// overflows, and for unused rows.
fn unfit_values(machine: Machine) -> Result<()> {
    let entries =
        [[2.0, f32::INFINITY], [f32::NAN; 2], [0.0; 2], [1e-38; 2], [7.0; 2], [-4.0, 1.0]];
    let x: Vec<_> = entries.iter().flat_map(|pair| pair.repeat(32)).map(bf16::round_from).collect();
    for scope in SCOPES {
        let case = Case { counts: Some(vec![2, 2, 2, 2, 0, 2]), ..nvfp4([6, 2, 32], scope) };
        let found = case.check(&machine.variants()?, &x)?;
        let wanted = [1344.0, 1.0, 1.0, 1.0, 1.0, 672.0].map(|it| vec![it; case.scales() / 6]);
        ensure!(found.global_scales == wanted.concat(), "{:?}", found.global_scales);
        ensure!(found.decoded[..128].iter().all(|it| it.is_nan()), "{scope:?} lost a NaN");
    }
    Ok(())
}

/// Heads inside a qkv row are normalised in place, and measured in a pass that must store nothing.
fn heads(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    for (columns, scope) in [(20, Scope::Tensor), (128, Scope::Entry), (2048, Scope::Entry)] {
        let case = Case { norm: true, ..nvfp4([2, 2, columns], scope) };
        let expected = Expected::<bf16>::new(&case, &case.sample());
        let others = vec![bf16::ONE; 2 * columns];
        let in_qkv = |heads: &[bf16]| {
            Vec::from_iter(heads.chunks(2 * columns).flat_map(|q| [q, &others].concat()))
        };
        let (mut qkv, gamma) =
            (device.upload(&in_qkv(&expected.x))?, device.upload(&expected.gamma)?);
        let mut codes = device.zeros::<E2m1x2>(case.len() / 2)?;
        let mut scales = device.zeros::<E4m3>(expected.scales.len())?;
        let mut global = device.zeros::<EncodeScale>(case.scales())?;

        let to = QuantizedMut::nvfp4(
            codes.view_mut([2, 2, columns / 2])?,
            scales.view_mut([expected.scales.len()])?,
        );
        device
            .norm_in_place(qkv.view_mut([2, 4, columns])?.narrow(1, 0..2)?)
            .rms_norm(gamma.view([columns])?, case.norm_eps)
            .quantize(to.compute_global_scale(global.view_mut([case.scales()])?))
            .launch(&stream)?;

        let (codes, global) = (codes.read(&stream)?, global.read(&stream)?);
        ensure!(qkv.read(&stream)? == in_qkv(&expected.y), "the heads of {columns} differ");
        ensure!(cast_slice::<_, f32>(&global) == expected.global_scales, "{global:?}");
        ensure!(cast_slice::<_, u8>(&codes) == expected.code.pack(&expected.codes), "{case:?}");
    }
    Ok(())
}

/// Empty tensors, entries of one row, more entries than a warp has lanes, and rows too long for registers.
fn extents(machine: Machine) -> Result<()> {
    for scope in SCOPES {
        for shape in [[0, 5, 64], [3, 0, 64], [2, 3, 0], [70, 1, 16], [70, 2, 16], [2, 1, 40_000]] {
            nvfp4(shape, scope).check_sample(machine)?;
        }
    }
    nvfp4([1, 2, 40_000], Scope::Row).check_sample(machine)
}
