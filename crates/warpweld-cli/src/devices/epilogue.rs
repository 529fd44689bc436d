//! The epilogue of a fused operation, from an input file's entries to the arguments of a call.

use std::borrow::Cow;

use anyhow::{Result, anyhow, ensure};
use safetensors::Dtype;
use warpweld::untyped::{Branch, EpilogueArgs, Norm, Residual, SandwichNorm};
use warpweld::{DType, Device, Stream};

use super::tensor::DeviceTensor;
use crate::files::{Input, Output, Tensor, file_dtype, pass_over};

const DEFAULT_EPS: f32 = 1e-6;

/// The flags of every subcommand that has an epilogue.
#[derive(clap::Args)]
#[group(skip)]
pub struct EpilogueFlags {
    /// Makes `gamma` the weights of LayerNorm, and not of RMSNorm.
    #[arg(long)]
    layer_norm: bool,
    /// Added to `gamma` and `sandwich_gamma`. Gemma's is 1. Defaults to the input's `weight_bias`.
    #[arg(long, allow_negative_numbers = true)]
    weight_bias: Option<f32>,
    /// Keeps `residual` and `residual_out` in F32, whatever the type of `x`.
    #[arg(long)]
    f32_residual: bool,
}

impl EpilogueFlags {
    pub fn are_given(&self) -> bool {
        self.layer_norm || self.weight_bias.is_some() || self.f32_residual
    }
}

/// The steps that a file and the flags ask for, with their operands on the host.
pub struct Epilogue<'a> {
    tensors: Tensors<HostTensor<'a>>,
    options: Options,
    /// The shape of the call's input.
    shape: Vec<usize>,
    z_dtype: DType,
    /// Whether `z` is wanted even without a residual.
    keeps_z: bool,
}

/// An epilogue's operands on a device.
pub struct EpilogueBuffers {
    tensors: Tensors<DeviceTensor>,
    options: Options,
    /// Receives `z` if there is no residual to update in place.
    residual_out: Option<DeviceTensor>,
}

struct Tensors<T> {
    input_bias: Option<T>,
    sandwich_gamma: Option<T>,
    branch: Option<T>,
    residual: Option<T>,
    gamma: Option<T>,
    beta: Option<T>,
}

#[derive(Clone, Copy)]
struct Options {
    sandwich_eps: f32,
    own_factor: f32,
    branch_factor: f32,
    sum_scale: Option<f32>,
    layer_norm: bool,
    eps: f32,
    weight_bias: f32,
}

/// Bytes that have been converted to the type that the kernel takes.
struct HostTensor<'a> {
    dtype: DType,
    bytes: Cow<'a, [u8]>,
}

impl<'a> HostTensor<'a> {
    /// Reads a vector as `dtype` if that holds it exactly. Otherwise a wide vector is read as `f32`.
    fn vector(tensor: Tensor<'a>, dtype: DType, len: usize) -> Result<Self> {
        tensor.require_shape(&[len])?;
        Self::exactly(tensor, dtype).or_else(|inexact| match tensor.dtype {
            Dtype::F32 | Dtype::F64 => Self::exactly(tensor, DType::F32),
            _ => Err(inexact),
        })
    }

    fn exactly(tensor: Tensor<'a>, dtype: DType) -> Result<Self> {
        Ok(Self { dtype, bytes: tensor.bytes_as(file_dtype(dtype))? })
    }
}

impl<'a> Epilogue<'a> {
    /// The names that are looked up only with the tensor that they belong to. A subcommand refuses them
    /// if they stay unread.
    pub const DEPENDENT: &'static [&'static str] =
        &["sandwich_eps", "own_factor", "branch_factor", "weight_bias", "layer_norm"];

    /// Reads the steps for activations of `dtype`, whose matrices have `file_shape` in the file, and
    /// `shape` in the call. `eps` is the value of a flag, which overrides the file's.
    pub fn read(
        input: &'a Input,
        (flags, eps): (&EpilogueFlags, Option<f32>),
        dtype: DType,
        [file_shape, shape]: [&[usize]; 2],
    ) -> Result<Self> {
        ensure!(
            !input.has_tensor("bias"),
            "`bias` could be either bias; give it as `input_bias`, which is added first, or as `beta`, \
             which is added after the norm, or pass over it with `--ignore bias`"
        );
        let hidden = shape.last().copied().unwrap_or(1);
        let vector = |name| input.tensor(name).map(|it| HostTensor::vector(it, dtype, hidden));
        let rows = shape.iter().rev().skip(1).copied().fold(1, usize::saturating_mul);
        let matrix = |name| match input.tensor(name) {
            Some(tensor) if tensor.require_shape(&[rows, hidden]).is_err() => {
                tensor.require_shape(file_shape).map(|()| Some(tensor))
            }
            tensor => Ok(tensor),
        };
        let f32_residual = flags.f32_residual | input.flag("f32_residual")?;
        let z_dtype = if f32_residual { DType::F32 } else { dtype };
        let residual =
            matrix("residual")?.map(|tensor| match HostTensor::exactly(tensor, z_dtype) {
                Err(inexact) if !f32_residual => {
                    Err(anyhow!("{inexact}, or give `--f32-residual`"))
                }
                outcome => outcome,
            });
        let tensors = Tensors {
            input_bias: vector("input_bias").transpose()?,
            sandwich_gamma: vector("sandwich_gamma").transpose()?,
            branch: matrix("branch")?.map(|it| HostTensor::exactly(it, dtype)).transpose()?,
            residual: residual.transpose()?,
            gamma: vector("gamma").transpose()?,
            beta: vector("beta").transpose()?,
        };
        let options = Options::read(input, (flags, eps), &tensors)?;
        Ok(Self { tensors, options, shape: shape.into(), z_dtype, keeps_z: f32_residual })
    }

    /// The same epilogue, but storing `z` whenever it is normalised.
    pub fn keeping_z(self) -> Self {
        Self { keeps_z: self.keeps_z || self.tensors.gamma.is_some(), ..self }
    }

    /// Whether there is either norm.
    pub fn has_norm(&self) -> bool {
        self.tensors.gamma.is_some() || self.tensors.sandwich_gamma.is_some()
    }

    fn has_residual(&self) -> bool {
        self.tensors.residual.is_some()
    }

    /// The type of `z`, if that is stored.
    pub fn z_dtype(&self) -> Option<DType> {
        (self.keeps_z || self.has_residual()).then_some(self.z_dtype)
    }

    pub fn upload(&self, device: &Device) -> Result<EpilogueBuffers> {
        let (matrix, vector) = (&self.shape[..], &self.shape[self.shape.len().saturating_sub(1)..]);
        let upload = |tensor: &Option<HostTensor<'_>>, shape| {
            let upload =
                |it: &HostTensor| DeviceTensor::from_bytes(device, it.dtype, shape, &it.bytes);
            tensor.as_ref().map(upload).transpose()
        };
        let tensors = Tensors {
            input_bias: upload(&self.tensors.input_bias, vector)?,
            sandwich_gamma: upload(&self.tensors.sandwich_gamma, vector)?,
            branch: upload(&self.tensors.branch, matrix)?,
            residual: upload(&self.tensors.residual, matrix)?,
            gamma: upload(&self.tensors.gamma, vector)?,
            beta: upload(&self.tensors.beta, vector)?,
        };
        let apart = self.z_dtype().filter(|_| !self.has_residual());
        let residual_out =
            apart.map(|dtype| DeviceTensor::zeros(device, dtype, matrix)).transpose()?;
        Ok(EpilogueBuffers { tensors, options: self.options, residual_out })
    }
}

impl Options {
    /// Reads only the parameters that these tensors need.
    fn read(
        input: &Input,
        (flags, eps): (&EpilogueFlags, Option<f32>),
        tensors: &Tensors<HostTensor<'_>>,
    ) -> Result<Self> {
        let (has_gamma, has_sandwich) = (tensors.gamma.is_some(), tensors.sandwich_gamma.is_some());
        let has_norm = has_gamma || has_sandwich;
        ensure!(has_gamma || tensors.beta.is_none(), "`beta` is the norm's, so it needs `gamma`");
        ensure!(has_gamma || !flags.layer_norm, "`--layer-norm` needs `gamma`");
        ensure!(has_norm || flags.weight_bias.is_none(), "`--weight-bias` needs `gamma`");
        let number = |name, is_needed: bool, flag: Option<f32>| {
            let in_file = if is_needed && flag.is_none() { input.number(name)? } else { None };
            anyhow::Ok(flag.or(in_file))
        };
        if eps.is_some() && !has_norm {
            pass_over("`--eps`, because without `gamma` there is no norm");
        }
        let eps = number("eps", has_norm, eps)?.unwrap_or(DEFAULT_EPS);
        let factor = |name| number(name, tensors.branch.is_some(), None);
        // The look-up comes even after a flag, so that the file's entry counts as overridden.
        let weight_bias = number("weight_bias", has_norm, None)?;
        Ok(Self {
            sandwich_eps: number("sandwich_eps", has_sandwich, None)?.unwrap_or(eps),
            own_factor: factor("own_factor")?.unwrap_or(1.0),
            branch_factor: factor("branch_factor")?.unwrap_or(1.0),
            sum_scale: input.number("sum_scale")?,
            layer_norm: flags.layer_norm | (has_gamma && input.flag("layer_norm")?),
            eps,
            weight_bias: flags.weight_bias.or(weight_bias).unwrap_or(0.0),
        })
    }
}

impl EpilogueBuffers {
    /// Lends the operands to a call. The caller adds the output for `y`.
    pub fn args(&mut self) -> Result<EpilogueArgs<'_>> {
        let Options { sandwich_eps, own_factor, branch_factor, eps, layer_norm, .. } = self.options;
        let Tensors { input_bias, sandwich_gamma, branch, residual, gamma, beta } =
            &mut self.tensors;
        let [bias, sandwich_gamma, branch, gamma, beta] =
            [input_bias, sandwich_gamma, branch, gamma, beta]
                .map(|tensor| tensor.as_ref().map(DeviceTensor::tensor).transpose());
        let [residual, residual_out] = [residual, &mut self.residual_out]
            .map(|tensor| tensor.as_mut().map(DeviceTensor::tensor_mut).transpose());
        let mut args = EpilogueArgs::default();
        args.bias = bias?;
        args.sandwich_norm = sandwich_gamma?.map(|gamma| SandwichNorm { gamma, eps: sandwich_eps });
        args.branch = branch?.map(|values| Branch { values, own_factor, branch_factor });
        args.scale = self.options.sum_scale;
        (args.residual, args.residual_out) = (residual?.map(Residual::InPlace), residual_out?);
        args.norm = gamma?.map(|gamma| match layer_norm {
            true => Norm::Layer { gamma, eps },
            false => Norm::Rms { gamma, eps },
        });
        (args.weight_bias, args.beta) = (self.options.weight_bias, beta?);
        Ok(args)
    }

    /// Waits for the stream, and returns `z` as the output `residual_out`, if it is stored.
    pub fn download_z(&self, stream: &Stream) -> Result<Option<Output>> {
        let z = self.tensors.residual.as_ref().or(self.residual_out.as_ref());
        z.map(|z| z.download("residual_out", stream)).transpose()
    }
}
