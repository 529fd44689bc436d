//! Puts a case in device memory, makes its call, and checks that it has the bits of the unfused steps.
//!
//! Those steps are the reference's factor and bias, the simplest call of the activation, which must be near
//! the reference's, and then the quantizer.

use anyhow::{Error, Result, ensure};
use warpweld::untyped::{
    ActivationArgs, QuantizeArgs, QuantizedTensorMut, ScaleDirection, Scales, TensorScaleRef,
    codes_shape, scales_len,
};
use warpweld::{Activation, Buffer, DType, Device, Element, Format, Stream, TensorRef};
use warpweld_reference::activation::{add_bias, scale};
use warpweld_reference::{Storage, compare, sample};

use super::case::{Case, Gaps, GlobalScales};
use super::values::{Values, is_near};

/// The byte in outputs before a call, and in the guard that follows each.
const FILLER: u8 = 0x7F;
const GUARD_BYTES: usize = 64;

/// An input with NaN in its gaps. It ends where its allocation does, so the simulator sees stray loads.
pub struct Strided<T> {
    pub buffer: Buffer<T>,
    shape: [usize; 3],
    strides: [usize; 3],
    offset: usize,
}

impl<T: Element + Storage> Strided<T> {
    fn new(device: &Device, values: &[T], shape: [usize; 3], gaps: Gaps) -> Result<Self> {
        let [_, rows, columns] = shape;
        let row_stride = columns + gaps.after_row;
        let strides = [rows * row_stride + gaps.after_entry, row_stride, 1];
        let mut memory = vec![T::nan(); gaps.before];
        for (row, values) in values.chunks(columns.max(1)).enumerate() {
            memory
                .resize(gaps.before + row / rows * strides[0] + row % rows * row_stride, T::nan());
            memory.extend(values);
        }
        Ok(Self { buffer: device.upload(&memory)?, shape, strides, offset: gaps.before })
    }

    fn tensor(&self) -> Result<TensorRef<'_>> {
        let whole = self.buffer.view([self.buffer.len()])?;
        Ok(whole.as_strided(self.shape, self.strides, self.offset)?.into())
    }
}

/// The buffers that a quantizer writes: codes, scales, global scales and row sums.
struct Quantized<'a> {
    case: &'a Case,
    format: Format,
    buffers: [Buffer<u8>; 4],
}

impl<'a> Quantized<'a> {
    fn new(device: &Device, case: &'a Case, format: Format) -> Result<Self> {
        let (shape, [entries, rows, _]) = (case.result_shape(), case.shape);
        let (GlobalScales::Given(globals) | GlobalScales::Computed(globals)) = case.global_scales;
        let filled = |bytes: usize| device.upload(&vec![FILLER; bytes + GUARD_BYTES]);
        let globals: Vec<f32> = (0..=globals).map(|index| 23.5 + index as f32).collect();
        let buffers = [
            filled(codes_shape(format, &shape)?.iter().product())?,
            filled(scales_len(format, case.layout, &shape)? * size_of::<f32>())?,
            device.upload(bytemuck::cast_slice(&globals))?,
            filled(entries * rows * size_of::<f32>())?,
        ];
        Ok(Self { case, format, buffers })
    }

    fn tensor_mut(&mut self) -> Result<QuantizedTensorMut<'_>> {
        let Self { case, format, buffers: [codes, scales, globals, sums] } = self;
        let (format, shape) = (*format, case.result_shape());
        let globals = match case.global_scales {
            GlobalScales::Given(len) => {
                let given = globals.tensor_prefix(DType::F32, &[len])?;
                Scales::Static(TensorScaleRef::new(given, ScaleDirection::Encode))
            }
            GlobalScales::Computed(len) => {
                Scales::Dynamic(globals.tensor_prefix_mut(DType::F32, &[len])?)
            }
        };
        let len = scales_len(format, case.layout, &shape)?;
        let scales =
            Scales::Dynamic(scales.tensor_prefix_mut(format.scales_dtype(case.layout), &[len])?);
        let (scales, global_scale) = match format {
            Format::Int8 | Format::Fp8 => (globals, None),
            _ => (scales, (format == Format::Nvfp4).then_some(globals)),
        };
        let codes = codes.tensor_prefix_mut(format.codes_dtype(), &codes_shape(format, &shape)?)?;
        let mut to = QuantizedTensorMut::new(format, codes, scales);
        (to.layout, to.global_scale) = (case.layout, global_scale);
        if case.sums {
            let rows = shape[..shape.len() - 1].iter().product();
            to.row_sums = Some(sums.tensor_prefix_mut(DType::F32, &[rows])?);
        }
        Ok(to)
    }
}

/// The memory of a case, with the unquantized values that its call must give.
pub struct UploadedCase<'a, T> {
    device: &'a Device,
    case: &'a Case,
    pub input: Strided<T>,
    pub up: Option<Strided<T>>,
    pub bias: Option<Buffer<T>>,
    pub counts: Option<Buffer<i32>>,
    plain: Buffer<u8>,
    quantized: Option<Quantized<'a>>,
    y: Vec<T>,
}

impl<'a, T: Element + Storage> UploadedCase<'a, T> {
    pub fn new(device: &'a Device, case: &'a Case) -> Result<Self> {
        let &Case { activation, shape: shape @ [entries, rows, width], .. } = case;
        let (len, columns) = (entries * rows * width, *case.result_shape().last().unwrap_or(&0));
        let [gate, up, bias] = [(0, len), (1, len), (2, columns)]
            .map(|(seed, len)| sample::activations::<T>(case.seed + seed, len));
        let mut values = Values { activation, gate, up };
        let side_by_side = || {
            let rows = values.gate.chunks(width.max(1)).zip(values.up.chunks(width.max(1)));
            rows.flat_map(|(gate, up)| [gate, up].concat()).collect()
        };
        let (input, input_columns) = match activation {
            Activation::ClampedSwiGlu { .. } => (values.interleaved(), 2 * width),
            _ if activation.is_gated() && case.up.is_none() => (side_by_side(), 2 * width),
            _ => (values.gate.clone(), width),
        };
        let input = Strided::new(device, &input, [entries, rows, input_columns], case.gaps)?;
        let up = case.up.map(|gaps| Strided::new(device, &values.up, shape, gaps)).transpose()?;
        if case.bias {
            values.gate = add_bias(&values.gate, &bias);
        }
        if let Some(factor) = case.gate_factor {
            values.gate = scale(&values.gate, factor);
        }
        let y = values.computed(device)?;
        // The tests of accuracy have the tight bounds. This one shows that `y` is the right function.
        let units = if size_of::<T>() == 2 { 3 } else { 512 };
        compare::all("y", &y, &values.expected(), |a, b| is_near(*a, *b, units))
            .map_err(Error::msg)?;
        let plain_len = len + entries * rows.max(1) * case.plain.unwrap_or(0);
        Ok(Self {
            device,
            case,
            input,
            up,
            bias: case.bias.then(|| device.upload(&bias)).transpose()?,
            counts: case.counts.as_ref().map(|counts| device.upload(counts)).transpose()?,
            plain: device.upload(&vec![FILLER; plain_len * size_of::<T>() + GUARD_BYTES])?,
            quantized: case
                .format
                .map(|format| Quantized::new(device, case, format))
                .transpose()?,
            y,
        })
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let (case, shape) = (self.case, self.case.result_shape());
        let mut args = ActivationArgs::new(case.activation, self.input.tensor()?);
        args.up = self.up.as_ref().map(Strided::tensor).transpose()?;
        args.gate_factor = case.gate_factor;
        (args.bias, args.row_counts) = (vector(&self.bias)?, vector(&self.counts)?);
        if let Some(gap) = case.plain {
            let (mut padded, last) = (shape.clone(), shape.len() - 1);
            padded[last] += gap;
            args.output = Some(
                self.plain.tensor_prefix_mut(T::DTYPE, &padded)?.narrow(last, 0..shape[last])?,
            );
        }
        args.to = self.quantized.as_mut().map(Quantized::tensor_mut).transpose()?;
        Ok(args.launch(self.device, stream)?)
    }

    /// Waits for the stream, and compares every byte of the outputs and their guards.
    pub fn check(&self, stream: &Stream) -> Result<()> {
        let found = self.plain.read(stream)?;
        compare::same_bytes("output", &found, &self.expected_plain()).map_err(Error::msg)?;
        let Some(found) = &self.quantized else { return Ok(()) };
        let mut expected = Quantized::new(self.device, self.case, found.format)?;
        let y = self.device.upload(&self.y)?;
        let y = y.tensor(T::DTYPE, &self.case.result_shape())?;
        let mut args = QuantizeArgs::new(y, expected.tensor_mut()?);
        args.row_counts = vector(&self.counts)?;
        args.launch(self.device, stream)?;
        for (i, name) in ["codes", "scales", "global scales", "sums"].into_iter().enumerate() {
            let (found, expected) =
                (found.buffers[i].read(stream)?, expected.buffers[i].read(stream)?);
            ensure!(found == expected, "{:?}", compare::same_bytes(name, &found, &expected));
        }
        Ok(())
    }

    fn expected_plain(&self) -> Vec<u8> {
        let mut bytes = vec![FILLER; self.plain.len()];
        let (Some(gap), &[.., rows, columns]) = (self.case.plain, &self.case.result_shape()[..])
        else {
            return bytes;
        };
        for (row, y) in self.y.chunks(columns.max(1)).enumerate() {
            if self
                .case
                .counts
                .as_ref()
                .is_none_or(|counts| row % rows < counts[row / rows] as usize)
            {
                let start = row * (columns + gap) * size_of::<T>();
                bytes[start..][..size_of_val(y)].copy_from_slice(bytemuck::cast_slice(y));
            }
        }
        bytes
    }
}

fn vector<E: warpweld::Scalar>(buffer: &Option<Buffer<E>>) -> Result<Option<TensorRef<'_>>> {
    Ok(buffer.as_ref().map(|it| it.view([it.len()]).map(Into::into)).transpose()?)
}
