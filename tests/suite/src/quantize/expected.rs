//! The reference's results for a case.

use warpweld::{Format, ScaleLayout, ScaleRule};
use warpweld_reference::casts::Code;
use warpweld_reference::layout::Layout;
use warpweld_reference::quant::{self, Recipe, Rule};
use warpweld_reference::{Storage, fused, sample};

use super::case::{Case, PerTensorScale, Scope};

/// Every tensor of a case. In rows past a row count, outputs hold what they held before.
pub struct Expected<T> {
    pub x: Vec<T>,
    pub fp8_input: Vec<u8>,
    /// The residual before and after the call.
    pub residual: [Vec<T>; 2],
    pub gamma: Vec<T>,
    pub beta: Vec<T>,
    pub y: Vec<T>,
    /// The first of `global_scales`.
    pub global_scale: f32,
    /// The encode scale of the tensor, of each entry or of each row.
    pub global_scales: Vec<f32>,
    pub code: Code,
    /// One code for each element, even in FP4, and for a row's padding.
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

/// The static or global scales of a case, whose values are about to be quantized.
fn given_or_computed_scales(case: &Case, values: &[f32]) -> Vec<PerTensorScale> {
    let [entries, rows, columns] = case.shape;
    let scale_rows = (entries * rows).checked_div(case.scales()).unwrap_or(0);
    let scale = |index: usize| match case.nth_scale(index) {
        PerTensorScale::Computed => {
            let shared = index * scale_rows..(index + 1) * scale_rows;
            let valid = shared.filter(|row| row % rows < case.valid_rows(row / rows));
            let counted = valid.flat_map(|row| &values[row * columns..][..columns]);
            PerTensorScale::Encode(quant::global_scale(counted.copied()))
        }
        given => given,
    };
    (0..case.scales()).map(scale).collect()
}

/// Cuts each row of a matrix to a new length, or pads it with zeros.
fn resize_rows<E: Copy + Default>(matrix: &[E], [columns, length]: [usize; 2]) -> Vec<E> {
    let resized = |row: &'_ [E]| {
        Vec::from_iter((0..length).map(|column| row.get(column).copied().unwrap_or_default()))
    };
    match columns == length {
        true => matrix.to_vec(),
        false => matrix.chunks(columns).flat_map(resized).collect(),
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
        let tensor_scales = given_or_computed_scales(case, &values);
        let global_scales: Vec<_> = tensor_scales.iter().map(|it| it.multiplier()).collect();
        let (any_scale, [.., padded]) = (recipe::<T>(case, 1.0), case.padded_shape());
        // An FP4 row of odd length ends in a zero that is quantized with its block. All further codes are 0.
        let code = any_scale.code();
        let per_byte = code.unpack(&[0]).len();
        let [coded, stored] = [columns, padded].map(|length| length.next_multiple_of(per_byte));
        let scales_shape @ [scale_rows, scale_columns] = any_scale.scales_shape([rows, padded]);
        let (mut codes, mut decoded) =
            (code.unpack(&vec![u8::MAX; entries * rows * stored / per_byte]), filler());
        let (mut linear_scales, mut sums) = (Vec::new(), vec![0.0; entries * rows]);
        for entry in 0..entries {
            let (first, count) = (entry * rows, case.valid_rows(entry));
            let run = if case.scope == Scope::Row { 1 } else { count.max(1) };
            for row in (first..first + count).step_by(run) {
                let scale = tensor_scales[row * case.scales() / (entries * rows)];
                let (recipe, shape) = (recipe::<T>(case, scale.multiplier()), [run, coded]);
                let span = |length| row * length..(row + run) * length;
                let values = resize_rows(&values[span(columns)], [columns, coded]);
                let (run_codes, scales) = recipe.quantize(&values, shape);
                let back = recipe.dequantize((&run_codes, &scales), shape, scale.decode_scale());
                let back = resize_rows(&back, [coded, columns]).into_iter();
                decoded.splice(span(columns), back.map(T::round_from).map(canonical_nan));
                codes[span(stored)].copy_from_slice(&resize_rows(&run_codes, [coded, stored]));
                let [_, used] = recipe.scales_shape(shape);
                linear_scales.extend(resize_rows(&scales, [used, scale_columns]));
            }
            linear_scales.resize((entry + 1) * scale_rows * scale_columns, 0);
            let valid_rows = values[valid(entry)].chunks(columns.max(1));
            for (row, values) in valid_rows.enumerate().filter(|_| case.sums) {
                sums[first + row] = fused::ordered_sum(values, |sum, value| sum + value);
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
            global_scale: global_scales.first().copied().unwrap_or(1.0),
            global_scales,
            code,
            codes,
            linear_scales,
            scales: stored.into_iter().flat_map(bytes).collect(),
            sums,
            decoded,
        }
    }
}
