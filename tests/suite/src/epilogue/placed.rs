//! A case's tensors in a memory image, with the reference's results as their expected contents.

use anyhow::Result;
use warpweld::untyped::{
    Branch, EpilogueArgs, Norm, QuantizedTensorMut, Residual, SandwichNorm, Scales,
};
use warpweld::{DType, Element, ScaleLayout, TensorMut, TensorRef, bf16, f16};
use warpweld_reference::{Storage, fused, sample};

use super::case::{Case, EPS, SANDWICH_EPS};
use crate::harness::image::{Contents, Image, Misalignment, TensorLocation, Uploaded};
use crate::quantize::{self, Expected, PerTensorScale};

/// Calls a generic function with the Rust type of a [`DType`].
macro_rules! with_type {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            DType::Bf16 => $function::<bf16> $arguments,
            DType::F16 => $function::<f16> $arguments,
            _ => $function::<f32> $arguments,
        }
    };
}

struct Tensor {
    location: TensorLocation,
    dtype: DType,
    shape: Vec<usize>,
}

/// Where one rank's tensors lie.
pub struct Placed {
    pub case: Case,
    input: Tensor,
    bias: Option<Tensor>,
    sandwich: Option<Tensor>,
    branch: Option<Tensor>,
    residual: Option<Tensor>,
    residual_out: Option<Tensor>,
    gamma: Option<Tensor>,
    beta: Option<Tensor>,
    output: Option<Tensor>,
    /// The codes and the scales.
    quantized: Option<[Tensor; 2]>,
}

/// The tensors of a call.
pub struct Operands<'a> {
    pub input: TensorRef<'a>,
    pub epilogue: EpilogueArgs<'a>,
    pub quantized: Option<QuantizedTensorMut<'a>>,
}

fn seeded<T: Storage>(seed: u64, len: usize) -> Vec<f32> {
    sample::activations::<T>(seed, len).into_iter().map(T::widen).collect()
}

/// Adds a tensor of `T`s, given its values before and after the call.
fn place_floats<T: Element + Storage>(
    image: &mut Image,
    (name, shape, skew): (String, [usize; 2], Misalignment),
    values: [Option<&[f32]>; 2],
) -> TensorLocation {
    // A NaN with every bit set would be mistaken for the filler of untouched memory.
    let round = |&value: &f32| if value.is_nan() { T::nan() } else { T::round_from(value) };
    let [before, after] =
        values.map(|all| all.map(|all| all.iter().map(round).collect::<Vec<_>>()));
    let is_nan = |bytes: &[u8]| bytemuck::pod_read_unaligned::<T>(bytes).is_nan();
    let contents = Contents { before: before.as_deref(), after: after.as_deref(), is_nan };
    image.place(name, shape, skew, contents)
}

/// Adds the tensors of `rank`, out of `world` ranks. With no `world`, the input is not summed.
pub fn place(case: Case, image: &mut Image, ranks: (usize, Option<usize>)) -> Result<Placed> {
    with_type!(case.dtype, place_as(case, image, ranks))
}

fn place_as<T: Element + Storage>(
    case: Case,
    image: &mut Image,
    (rank, world): (usize, Option<usize>),
) -> Result<Placed> {
    let Case { dtype, shape: shape @ [rows, hidden], .. } = case;
    let values = |dtype: Option<DType>, number: u64, len| {
        dtype.map(|dtype| with_type!(dtype, seeded(case.seed * 128 + number, len)))
    };
    let branch_dtype = case.branch.map(|_| dtype);
    let steps = fused::Epilogue {
        bias: values(case.bias, 0, hidden),
        sandwich_norm: values(case.sandwich, 1, hidden).map(|gamma| (gamma, SANDWICH_EPS)),
        branch: (values(branch_dtype, 2, rows * hidden).zip(case.branch))
            .map(|(branch, [own, other])| (branch, own, other)),
        scale: case.scale,
        residual: values(case.residual, 3, rows * hidden),
        f32_z: [case.residual, case.residual_out].contains(&Some(DType::F32)),
        norm: values(case.gamma, 4, hidden).map(|gamma| (gamma, EPS)),
        layer_norm: case.layer_norm,
        weight_bias: case.weight_bias,
        beta: values(case.beta, 5, hidden),
    };
    let addend = |rank| sample::activations::<T>(case.seed * 128 + 6 + rank as u64, rows * hidden);
    let mut addends: Vec<_> = (0..world.unwrap_or(1)).map(addend).collect();
    if case.has_nan {
        addends[0][hidden - 1] = T::nan();
    }
    let (z, y) = steps.apply(&world.map_or(addends[0].clone(), |_| fused::sum(&addends)));

    let [x, wide_y] =
        [&addends[rank], &y].map(|all| all.iter().map(|x| x.widen()).collect::<Vec<_>>());
    let mut number = 0;
    let mut floats = |name, dtype: Option<DType>, shape: &[usize], contents| {
        let is_skewed = case.skew.1.is_none_or(|only| only == number);
        let skew = if is_skewed { case.skew.0 } else { Misalignment::default() };
        let matrix = [if shape.len() == 1 { 1 } else { rows }, hidden];
        let spot = (format!("`{name}` of {case:?}"), matrix, skew);
        number += 1;
        dtype.map(|dtype| {
            let location = with_type!(dtype, place_floats(image, spot, contents));
            Tensor { location, dtype, shape: shape.into() }
        })
    };
    let [sandwich, gamma] =
        [&steps.sandwich_norm, &steps.norm].map(|it| it.as_ref().map(|it| &*it.0));
    let (branch, new_residual) =
        (steps.branch.as_ref().map(|it| &*it.0), case.in_place.then_some(&*z));
    let mut placed = Placed {
        case,
        input: floats("input", Some(dtype), &shape, [Some(&*x), None]).expect("it has a type"),
        bias: floats("bias", case.bias, &[hidden], [steps.bias.as_deref(), None]),
        sandwich: floats("sandwich", case.sandwich, &[hidden], [sandwich, None]),
        branch: floats("branch", branch_dtype, &shape, [branch, None]),
        residual: floats(
            "residual",
            case.residual,
            &shape,
            [steps.residual.as_deref(), new_residual],
        ),
        residual_out: floats("residual_out", case.residual_out, &shape, [None, Some(&*z)]),
        gamma: floats("gamma", case.gamma, &[hidden], [gamma, None]),
        beta: floats("beta", case.beta, &[hidden], [steps.beta.as_deref(), None]),
        output: floats("output", case.plain.then_some(dtype), &shape, [None, Some(&*wide_y)]),
        quantized: None,
    };
    if let Some(format) = case.format {
        let quantizer = quantize::Case::new(format, [1, rows, hidden]);
        let quantizer = quantize::Case { scale: PerTensorScale::Absent, ..quantizer };
        let Expected { code, codes, scales, .. } = Expected::new(&quantizer, &y);
        let mut bytes = |name, dtype, shape: &[usize], rows, after: &[u8]| {
            let contents = Contents { before: None, after: Some(after), is_nan: |_| false };
            let (name, matrix) = (format!("`{name}` of {case:?}"), [rows, after.len() / rows]);
            let location = image.place(name, matrix, Misalignment::default(), contents);
            Tensor { location, dtype, shape: shape.into() }
        };
        let (codes_shape, layout) = (format.codes_shape(shape)?, ScaleLayout::Linear);
        placed.quantized = Some([
            bytes("codes", format.codes_dtype(), &codes_shape, rows, &code.pack(&codes)),
            bytes(
                "scales",
                format.scales_dtype(layout),
                &[format.scales_len(layout, shape)?],
                1,
                &scales,
            ),
        ]);
    }
    Ok(placed)
}

impl Placed {
    /// # Safety
    /// `memory` is the image that the case was placed in, and stays allocated until the call has run.
    pub unsafe fn operands<'a>(&self, memory: &'a Uploaded) -> Result<Operands<'a>> {
        let strides =
            |tensor: &Tensor| [tensor.location.stride, 1][2 - tensor.shape.len()..].to_vec();
        let read = |tensor: &Tensor| {
            let address = memory.address(tensor.location)?;
            // SAFETY: the image has a tensor of this type, shape and stride there.
            anyhow::Ok(unsafe {
                TensorRef::from_raw(address, tensor.dtype, &tensor.shape, &strides(tensor))
            }?)
        };
        let write = |tensor: &Tensor| {
            let address = memory.address(tensor.location)?;
            // SAFETY: the same holds, and no other operand overlaps it.
            anyhow::Ok(unsafe {
                TensorMut::from_raw(address, tensor.dtype, &tensor.shape, &strides(tensor))
            }?)
        };
        let given = |tensor: &Option<Tensor>| tensor.as_ref().map(read).transpose();
        let (case, mut epilogue) = (self.case, EpilogueArgs::default());
        epilogue.bias = given(&self.bias)?;
        epilogue.sandwich_norm =
            given(&self.sandwich)?.map(|gamma| SandwichNorm { gamma, eps: SANDWICH_EPS });
        epilogue.branch =
            (given(&self.branch)?.zip(case.branch)).map(|(values, [own_factor, branch_factor])| {
                Branch { values, own_factor, branch_factor }
            });
        epilogue.scale = case.scale;
        epilogue.residual = match &self.residual {
            Some(residual) if case.in_place => Some(Residual::InPlace(write(residual)?)),
            residual => given(residual)?.map(Residual::ReadOnly),
        };
        epilogue.residual_out = self.residual_out.as_ref().map(write).transpose()?;
        epilogue.norm = given(&self.gamma)?.map(|gamma| match case.layer_norm {
            true => Norm::Layer { gamma, eps: EPS },
            false => Norm::Rms { gamma, eps: EPS },
        });
        (epilogue.weight_bias, epilogue.beta) = (case.weight_bias, given(&self.beta)?);
        epilogue.output = self.output.as_ref().map(write).transpose()?;
        let quantized = match case.format.zip(self.quantized.as_ref()) {
            Some((format, [codes, scales])) => Some(QuantizedTensorMut::new(
                format,
                write(codes)?,
                Scales::Dynamic(write(scales)?),
            )),
            None => None,
        };
        Ok(Operands { input: read(&self.input)?, epilogue, quantized })
    }
}
