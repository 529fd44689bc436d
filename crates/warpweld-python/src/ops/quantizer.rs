//! The arguments of the quantizer that every fused operator has, and the names of its choices.

use pyo3::prelude::*;
use warpweld::untyped::{QuantizedTensorMut, ScaleDirection, Scales, TensorScaleRef};
use warpweld::{DType, Format, ScaleLayout, ScaleRule};

use crate::error::refuse;
use crate::operator::{arguments, choose, together};
use crate::tensor::{Input, Operand, Output};

const FORMATS: &[(&str, Format)] = &[
    ("int8", Format::Int8),
    ("int8_per_token", Format::Int8PerToken),
    ("fp8", Format::Fp8),
    ("fp8_per_token", Format::Fp8PerToken),
    ("fp8_per_group", Format::Fp8PerGroup),
    ("fp8_per_block", Format::Fp8PerBlock),
    ("nvfp4", Format::Nvfp4),
    ("mxfp4", Format::Mxfp4),
    ("mxfp8", Format::Mxfp8),
];
const LAYOUTS: &[(&str, ScaleLayout)] = &[
    ("linear", ScaleLayout::Linear),
    ("tiles128x4", ScaleLayout::Tiles128x4),
    ("tiles8x4", ScaleLayout::Tiles8x4),
    ("packed", ScaleLayout::Packed),
    ("column_major", ScaleLayout::ColumnMajor),
    ("column_major_unpadded", ScaleLayout::ColumnMajorUnpadded),
];
const RULES: &[(&str, ScaleRule)] = &[
    ("up", ScaleRule::Up),
    ("floor", ScaleRule::Floor),
    ("even", ScaleRule::Even),
    ("ceil", ScaleRule::Ceil),
];

pub(super) fn format(text: &str) -> PyResult<Format> {
    choose("format", text, FORMATS)
}

pub(super) fn layout(text: Option<&str>) -> PyResult<ScaleLayout> {
    text.map_or(Ok(ScaleLayout::Linear), |text| choose("layout", text, LAYOUTS))
}

/// A scale for a whole tensor, which is given in one direction or the other.
#[inline(always)]
pub(super) fn tensor_scale<'a>(
    encode: Option<Input<'a>>,
    decode: Option<Input<'a>>,
) -> PyResult<Option<TensorScaleRef<'a>>> {
    let (scale, direction) = match (encode, decode) {
        (None, None) => return Ok(None),
        (Some(scale), None) => (scale, ScaleDirection::Encode),
        (None, Some(scale)) => (scale, ScaleDirection::Decode),
        (Some(encode), Some(decode)) => {
            return Err(refuse(decode.0.name, format!("cannot go with `{}`", encode.0.name)));
        }
    };
    Ok(Some(TensorScaleRef::new(scale.0.flat()?.get(), direction)))
}

/// A format's scales, and the global scale above them. `whole` is the static scale of a format that has one.
#[inline(always)]
pub(super) fn scales<'a, T>(
    (format, layout): (Format, ScaleLayout),
    scales: Option<&Operand<'a>>,
    whole: Option<TensorScaleRef<'a>>,
    get: fn(Operand<'a>) -> T,
) -> PyResult<(Scales<'a, T>, Option<TensorScaleRef<'a>>)> {
    match (scales, format.is_static()) {
        (Some(_), true) => Err(refuse("scales", "is given, but the format has one static scale")),
        (None, false) => Err(refuse("scales", "is missing")),
        (None, true) => {
            let missing =
                || refuse("decode_scale", "or `encode_scale` is needed by a static format");
            Ok((Scales::Static(whole.ok_or_else(missing)?), None))
        }
        (Some(scales), false) => {
            let bytes = if format.is_grouped() { DType::E8m0 } else { format.scales_dtype(layout) };
            Ok((Scales::Dynamic(get(scales.flat()?.bytes_as(bytes)?)), whole))
        }
    }
}

arguments! {
    pub(crate) struct Quantizer<'a> {
        format: Option<&'a str>,
        codes: Option<Output<'a>>,
        scales: Option<Output<'a>>,
        layout: Option<&'a str>,
        encode_scale: Option<Input<'a>>,
        decode_scale: Option<Input<'a>>,
        compute_global_scale: Option<Output<'a>>,
        rule: Option<&'a str>,
        scale_eps: Option<f32>,
        power_of_two_scales: Option<bool>,
        min_scale: Option<bool>,
        clamp: Option<Input<'a>>,
        row_sums: Option<Output<'a>>,
    }
}

impl<'a> Quantizer<'a> {
    /// Puts the quantizer, if one is given, in `place`. Like an epilogue, it is slow to move.
    pub fn fill(&self, place: &mut Option<QuantizedTensorMut<'a>>) -> PyResult<()> {
        let Some((name, codes)) = together(("format", self.format), ("codes", self.codes))? else {
            if self.has_options() {
                return Err(refuse(
                    "format",
                    "is missing, but an option of the quantizer is given",
                ));
            }
            return Ok(());
        };
        let (format, layout) = (format(name)?, layout(self.layout)?);
        let whole = tensor_scale(self.encode_scale, self.decode_scale)?;
        let (scales, global) =
            scales((format, layout), self.scales.map(|it| it.0), whole, Operand::get_mut)?;
        let codes = codes.0.bytes_as(format.codes_dtype())?.get_mut();
        let flat = |vector: Output<'a>| vector.0.flat().map(Operand::get_mut);

        let to = place.insert(QuantizedTensorMut::new(format, codes, scales));
        to.layout = layout;
        match (global, self.compute_global_scale) {
            (Some(_), Some(_)) => {
                return Err(refuse("compute_global_scale", "cannot go with a given global scale"));
            }
            (None, Some(computed)) => to.global_scale = Some(Scales::Dynamic(flat(computed)?)),
            (Some(given), None) => to.global_scale = Some(Scales::Static(given)),
            (None, None) => {}
        }
        to.rule = self.rule.map(|rule| choose("rule", rule, RULES)).transpose()?;
        to.eps = self.scale_eps;
        to.power_of_two_scales = self.power_of_two_scales == Some(true);
        to.min_scale = self.min_scale == Some(true);
        if let Some(clamp) = self.clamp {
            to.clamp = Some(clamp.get());
        }
        if let Some(row_sums) = self.row_sums {
            to.row_sums = Some(flat(row_sums)?);
        }
        Ok(())
    }

    fn has_options(&self) -> bool {
        self.scales.or(self.compute_global_scale).or(self.row_sums).is_some()
            || self.encode_scale.or(self.decode_scale).or(self.clamp).is_some()
            || self.layout.or(self.rule).is_some()
            || self.power_of_two_scales.or(self.min_scale).is_some()
            || self.scale_eps.is_some()
    }
}
