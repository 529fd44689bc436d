//! The reference's results for a case.

use warpweld::{Format, ScaleLayout, ScaleRule};
use warpweld_reference::casts::Code;
use warpweld_reference::layout::Layout;
use warpweld_reference::quant::{self, Recipe, Rule};
use warpweld_reference::{Storage, fused, sample};

use super::case::{Case, PerTensorScale};

/// Every tensor of a case. In rows past a row count, outputs hold what they held before.
pub struct Expected<T> {
    pub x: Vec<T>,
    pub fp8_input: Vec<u8>,
    /// The residual before and after the call.
    pub residual: [Vec<T>; 2],
    pub gamma: Vec<T>,
    pub beta: Vec<T>,
    pub y: Vec<T>,
    pub global_scale: f32,
    pub code: Code,
    /// One code for each element, even in FP4.
    pub codes: Vec<u8>,
    /// The bits of each scale, in the linear layout.
    pub linear_scales: Vec<u32>,
    /// The bytes of the scales, in the case's layout.
    pub scales: Vec<u8>,
    pub sums: Vec<f32>,
    pub decoded: Vec<T>,
}

impl PerTensorScale {
    fn multiplier(self) -> f32 {
        match self {
            Self::Encode(scale) => scale,
            Self::Decode(scale) => 1.0 / scale,
            _ => 1.0,
        }
    }

    fn decode_scale(self) -> f32 {
        if let Self::Decode(scale) = self { scale } else { 1.0 / self.multiplier() }
    }
}

pub fn reference_layout(layout: ScaleLayout) -> Layout {
    match layout {
        ScaleLayout::Tiles128x4 => Layout::Tiles128x4,
        ScaleLayout::Tiles8x4 => Layout::Tiles8x4,
        ScaleLayout::ColumnMajor => Layout::ColumnMajor,
        ScaleLayout::ColumnMajorUnpadded => Layout::ColumnMajorUnpadded,
        ScaleLayout::Packed => Layout::Packed,
        _ => Layout::Linear,
    }
}

fn recipe<T: Storage>(case: &Case, multiplier: f32) -> Recipe {
    let (&Case { min_scale, power_of_two, in_bytes, .. }, floor) = (case, quant::amax_floor::<T>());
    let group =
        |height| Recipe::Group { height, eps: case.eps.unwrap_or(1e-4), power_of_two, in_bytes };
    let rule = match case.rule {
        Some(ScaleRule::Floor) => Rule::Floor,
        Some(ScaleRule::Even) => Rule::Even,
        Some(ScaleRule::Ceil) => Rule::Ceil,
        _ => Rule::Up,
    };
    match case.format {
        Format::Int8 => Recipe::Static { code: Code::Int8, multiplier },
        Format::Fp8 => Recipe::Static { code: Code::E4m3, multiplier },
        Format::Int8PerToken => Recipe::PerToken { code: Code::Int8, floor, min_scale },
        Format::Fp8PerToken => Recipe::PerToken { code: Code::E4m3, floor, min_scale },
        Format::Fp8PerGroup => group(1),
        Format::Fp8PerBlock => group(128),
        Format::Nvfp4 => Recipe::Nvfp4 { global: multiplier },
        Format::Mxfp4 => Recipe::Mx { code: Code::E2m1, rule },
        _ => Recipe::Mx { code: Code::E4m3, rule },
    }
}

impl<T: Storage> Expected<T> {
    pub fn new(case: &Case, x: &[T]) -> Self {
        let [entries, rows, columns] = case.shape;
        let valid =
            |entry| entry * rows * columns..(entry * rows + case.valid_rows(entry)) * columns;
        let only_valid = |new: &[T], mut old: Vec<T>| {
            (0..entries).for_each(|entry| old[valid(entry)].copy_from_slice(&new[valid(entry)]));
            old
        };
        let filler = || vec![T::with_bits(u32::MAX); x.len()];
        let operand = |seed, len| sample::activations::<T>(case.seed + seed, len);
        let (gamma, beta) = (operand(2, columns), operand(3, columns));
        let residual = if case.residual { operand(1, x.len()) } else { Vec::new() };
        let z = if case.residual { fused::add_residual(x, &residual) } else { x.to_vec() };
        let y = match case.norm && columns > 0 {
            true => fused::rms_norm(&z, &gamma, case.beta.then_some(&beta), case.norm_eps),
            false => z.clone(),
        };

        // Unwritten memory has every bit set, so an expected NaN must not have that pattern.
        let canonical_nan = |value: T| if value.is_nan() { T::nan() } else { value };
        let [z, y] = [z, y].map(|all| all.into_iter().map(canonical_nan).collect::<Vec<_>>());
        let limit = |&y: &T| case.clamp.map_or(y, |bounds| quant::clamp(y, bounds)).widen();
        let (mut values, mut fp8_input): (Vec<f32>, _) =
            (y.iter().map(limit).collect(), Vec::new());
        if let Some(scale) = case.fp8_input {
            let absent = scale == PerTensorScale::Absent;
            let scale = if absent { 6.0 / case.scale.multiplier() } else { scale.decode_scale() };
            let cast = Recipe::Static { code: Code::E4m3, multiplier: 1.0 };
            fp8_input = cast.quantize(&values, [1, values.len()]).0;
            values = fp8_input.iter().map(|&code| Code::E4m3.decode(code) * scale).collect();
        }
        let counted = (0..entries).flat_map(|entry| &values[valid(entry)]).copied();
        let scale = match case.scale {
            PerTensorScale::Computed => PerTensorScale::Encode(quant::global_scale(counted)),
            given => given,
        };
        let recipe = recipe::<T>(case, scale.multiplier());
        let scales_shape @ [scale_rows, scale_columns] = recipe.scales_shape([rows, columns]);
        let (mut codes, mut decoded) = (recipe.code().unpack(&vec![u8::MAX; x.len()]), filler());
        codes.truncate(x.len());
        let (mut linear_scales, mut sums) = (Vec::new(), vec![0.0; entries * rows]);
        for entry in 0..entries {
            let (values, shape) = (&values[valid(entry)], [case.valid_rows(entry), columns]);
            let (entry_codes, scales) = recipe.quantize(values, shape);
            let values_back =
                recipe.dequantize((&entry_codes, &scales), shape, scale.decode_scale());
            decoded.splice(
                valid(entry),
                values_back.into_iter().map(T::round_from).map(canonical_nan),
            );
            codes[valid(entry)].copy_from_slice(&entry_codes);
            linear_scales.extend(scales);
            linear_scales.resize((entry + 1) * scale_rows * scale_columns, 0);
            for (row, values) in values.chunks(columns.max(1)).enumerate().filter(|_| case.sums) {
                sums[entry * rows + row] = fused::ordered_sum(values, |sum, value| sum + value);
            }
        }
        let stored = reference_layout(case.layout).arrange(&linear_scales, scales_shape);
        let bytes = |bits: u32| bits.to_le_bytes().into_iter().take(case.scale_bytes());
        Self {
            x: x.to_vec(),
            fp8_input,
            residual: match case.residual {
                true => [residual.clone(), only_valid(&z, residual)],
                false => Default::default(),
            },
            gamma,
            beta,
            y: only_valid(&y, filler()),
            global_scale: scale.multiplier(),
            code: recipe.code(),
            codes,
            linear_scales,
            scales: stored.into_iter().flat_map(bytes).collect(),
            sums,
            decoded,
        }
    }
}
