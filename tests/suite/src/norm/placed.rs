//! A case in device memory, with the reference's results as its expected contents.

use std::collections::HashMap;

use anyhow::{Context, Result};
use warpweld::untyped::{
    Norm, NormArgs, QuantizedTensorMut, Residual, SandwichNorm, ScaleDirection, Scales,
    TensorScaleRef,
};
use warpweld::{DType, Device, Element, Format, Stream, TensorMut, TensorRef};
use warpweld_reference::{Storage, fused, sample};

use super::case::{Case, Output, Steps};
use crate::harness::image::{Contents, Image, Misalignment, TensorLocation, Uploaded};
use crate::quantize::{self, Expected, PerTensorScale};

const EPS: f32 = 1e-6;
/// The encode scale of static FP8, and NVFP4's global scale.
const SCALE: f32 = 23.5;

pub struct Placed<'a> {
    case: &'a Case,
    dtype: DType,
    pub memory: Uploaded,
    locations: HashMap<&'static str, TensorLocation>,
}

impl Case {
    /// Makes the call, and compares every byte with the reference's.
    pub fn check<T: Element + Storage>(&self, device: &Device) -> Result<()> {
        let run = || {
            let (stream, placed) = (device.stream()?, self.place::<T>(device)?);
            placed.launch(device, &stream)?;
            placed.memory.check(&stream)
        };
        run().with_context(|| format!("{}: {self:?}", T::DTYPE))
    }

    pub fn place<T: Element + Storage>(&self, device: &Device) -> Result<Placed<'_>> {
        let [entries, rows, columns] = self.shape;
        let (len, dense) = (entries * rows * columns, [rows * columns, columns]);
        let seeded = |number, len| sample::activations::<T>(self.seed * 8 + number, len);
        let (mut x, residual) = (seeded(0, len), seeded(1, len));
        let [gamma, beta] = [2, 3].map(|number| seeded(number, columns));
        if self.steps == Steps::Layer {
            // This row takes more sums than its neighbours in the warp or the CTA.
            let second_row = x.iter_mut().skip(columns).take(columns);
            second_row.for_each(|x| *x = T::round_from(x.widen() / 16.0 + 300.0));
        }
        let (z, y) = self.reference(&x, [&residual, &gamma, &beta]);

        let (mut image, mut locations) = (Image::new(self.packing), HashMap::new());
        macro_rules! place {
            ($name:literal, $before:expr, $after:expr, $is_nan:expr) => {{
                let contents = Contents { before: $before, after: $after, is_nan: $is_nan };
                let len = contents.before.or(contents.after).map_or(0, <[_]>::len);
                let location =
                    image.place($name.into(), [1, len], Misalignment::default(), contents);
                locations.insert($name, location);
            }};
        }
        let is_nan = |bytes: &[u8]| bytemuck::pod_read_unaligned::<T>(bytes).is_nan();
        let (x, never) = (self.spread(&x, self.strides, None), |_: &[u8]| false);
        let in_place =
            (self.output == Output::InPlace).then(|| self.spread(&y, self.strides, Some(&x)));
        place!("x", Some(&x[..]), in_place.as_deref(), is_nan);
        if let Output::Strided(strides) = self.output {
            let old = self.spread(&residual, strides, None);
            place!("y", Some(&old[..]), Some(&self.spread(&y, strides, Some(&old))[..]), is_nan);
        }
        if self.residual {
            let z = self.spread(&z, dense, Some(&residual));
            place!("residual", Some(&residual[..]), Some(&z[..]), is_nan);
        }
        place!("gamma", Some(&gamma[..]), None, never);
        place!("beta", Some(&beta[..]), None, never);
        place!("scale", Some(&[SCALE][..]), None, never);
        if let Some(counts) = &self.counts {
            place!("counts", Some(&counts[..]), None, never);
        }
        if let Some(format) = self.format {
            let has_scale = matches!(format, Format::Fp8 | Format::Nvfp4);
            let quantizer = quantize::Case {
                layout: self.layout(),
                scale: if has_scale {
                    PerTensorScale::Encode(SCALE)
                } else {
                    PerTensorScale::Absent
                },
                counts: Some((0..entries).map(|entry| self.written_rows(entry) as i32).collect()),
                ..quantize::Case::new(format, self.shape)
            };
            let Expected { code, codes, scales, .. } = Expected::new(&quantizer, &y);
            place!("codes", None, Some(&code.pack(&codes)[..]), never);
            if !format.is_static() {
                place!("scales", None, Some(&scales[..]), never);
            }
        }
        Ok(Placed { case: self, dtype: T::DTYPE, memory: image.upload(device)?, locations })
    }

    /// Computes `z` and `y` for every row.
    fn reference<T: Storage>(&self, x: &[T], operands: [&[T]; 3]) -> (Vec<T>, Vec<T>) {
        let [residual, gamma, beta] =
            operands.map(|all| Vec::from_iter(all.iter().map(|x| x.widen())));
        let steps = fused::Epilogue {
            sandwich_norm: (self.steps == Steps::Sandwich).then(|| (beta.clone(), EPS)),
            residual: self.residual.then_some(residual),
            norm: (self.steps != Steps::None).then_some((gamma, EPS)),
            layer_norm: self.steps == Steps::Layer,
            weight_bias: if self.steps == Steps::Gemma { 1.0 } else { 0.0 },
            beta: (self.steps == Steps::Layer).then_some(beta),
            ..Default::default()
        };
        let entry_len = self.shape[1] * self.shape[2];
        let spoil = |(index, &x)| if self.is_bad(index / entry_len) { T::nan() } else { x };
        let (z, y) = steps.apply(&Vec::from_iter(x.iter().enumerate().map(spoil)));
        (z.into_iter().map(T::round_from).collect(), y)
    }

    /// Lays out rows with these strides. It puts the rows that the call writes over an `old` tensor, or else
    /// all rows among ones.
    fn spread<T: Storage>(&self, values: &[T], strides: [usize; 2], old: Option<&[T]>) -> Vec<T> {
        let [entries, rows, columns] = self.shape;
        let start = |entry, row| entry * strides[0] + row * strides[1];
        let ones = || vec![T::round_from(1.0); start(entries - 1, rows - 1) + columns];
        let mut memory = old.map_or_else(ones, <[T]>::to_vec);
        for (index, values) in values.chunks(columns).enumerate() {
            let (entry, row) = (index / rows, index % rows);
            if old.is_none() || row < self.written_rows(entry) {
                memory[start(entry, row)..][..columns].copy_from_slice(values);
            }
        }
        memory
    }
}

impl Placed<'_> {
    pub fn launch(&self, device: &Device, stream: &Stream) -> Result<()> {
        let Self { case, dtype, .. } = *self;
        let shape @ [entries, rows, columns] = case.shape;
        let address = |name: &str| self.memory.address(self.locations[name]);
        let read = |name, dtype, shape: &[usize], strides: &[usize]| {
            // SAFETY: the image has such a tensor there, and dropping it waits for the device.
            anyhow::Ok(unsafe { TensorRef::from_raw(address(name)?, dtype, shape, strides) }?)
        };
        let write = |name, dtype, shape: &[usize], strides: &[usize]| {
            // SAFETY: the same holds, and no other operand overlaps it.
            anyhow::Ok(unsafe { TensorMut::from_raw(address(name)?, dtype, shape, strides) }?)
        };
        let vector = |name, dtype, len| read(name, dtype, &[len], &[1]);
        let written = |name, [entry, row]: [usize; 2]| write(name, dtype, &shape, &[entry, row, 1]);
        let mut args = match case.output {
            Output::InPlace => NormArgs::in_place(written("x", case.strides)?),
            _ => NormArgs::new(read("x", dtype, &shape, &[case.strides[0], case.strides[1], 1])?),
        };
        let epilogue = &mut args.epilogue;
        if let Output::Strided(strides) = case.output {
            epilogue.output = Some(written("y", strides)?);
        }
        if case.residual {
            epilogue.residual =
                Some(Residual::InPlace(written("residual", [rows * columns, columns])?));
        }
        let (gamma, beta) = (vector("gamma", dtype, columns)?, vector("beta", dtype, columns)?);
        epilogue.norm = Some(Norm::Rms { gamma, eps: EPS });
        match case.steps {
            Steps::None => epilogue.norm = None,
            Steps::Rms => {}
            Steps::Gemma => epilogue.weight_bias = 1.0,
            Steps::Layer => {
                (epilogue.norm, epilogue.beta) = (Some(Norm::Layer { gamma, eps: EPS }), Some(beta))
            }
            Steps::Sandwich => {
                epilogue.sandwich_norm = Some(SandwichNorm { gamma: beta, eps: EPS })
            }
        }
        if case.counts.is_some() {
            args.row_counts = Some(vector("counts", DType::I32, entries)?);
        }
        if let Some(format) = case.format {
            let (layout, codes @ [.., width]) = (case.layout(), format.codes_shape(shape)?);
            let codes = write("codes", format.codes_dtype(), &codes, &[rows * width, width, 1])?;
            let scale =
                TensorScaleRef::new(vector("scale", DType::F32, 1)?, ScaleDirection::Encode);
            let scales = if format.is_static() {
                Scales::Static(scale)
            } else {
                let len = format.scales_len(layout, shape)?;
                Scales::Dynamic(write("scales", format.scales_dtype(layout), &[len], &[1])?)
            };
            let to = args.quantized.insert(QuantizedTensorMut::new(format, codes, scales));
            to.layout = layout;
            to.global_scale = (format == Format::Nvfp4).then_some(Scales::Static(scale));
        }
        Ok(args.launch(device, stream)?)
    }
}
