//! The operands of a MoE finalize, from an input file's entries to the arguments of a call.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use warpweld::untyped::{ExpertsArgs, SharedGate};
use warpweld::{DType, Device};

use super::tensor::DeviceTensor;
use crate::files::{Input, Tensor, file_dtype};

const FLOATS: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];

/// The experts of all ranks, on the host.
pub struct Experts<'a> {
    tensors: Tensors<Slices<'a>>,
    pub dtype: DType,
    pub ranks: usize,
    /// The shape of the result, `[tokens, hidden]`.
    pub shape: [usize; 2],
}

/// One rank's experts, on its device.
pub struct ExpertsBuffers(Tensors<DeviceTensor>);

struct Tensors<T> {
    outputs: T,
    indices: Option<T>,
    weights: Option<T>,
    shared: Option<T>,
    gate: Option<T>,
    gate_has_logits: bool,
    factor: f32,
}

/// A tensor that has a slice for each rank, or one that serves all ranks.
struct Slices<'a> {
    dtype: DType,
    /// The shape of a slice.
    shape: Vec<usize>,
    count: usize,
    bytes: Cow<'a, [u8]>,
}

impl<'a> Slices<'a> {
    fn new(tensor: Tensor<'a>, dtype: DType, count: usize, shape: &[usize]) -> Result<Self> {
        let stacked = [&[count], shape].concat();
        tensor.require_shape(if count == 1 { shape } else { &stacked })?;
        Ok(Self { dtype, shape: shape.into(), count, bytes: tensor.bytes_as(file_dtype(dtype))? })
    }

    /// Reads a table of the router, which is often the same on all ranks.
    fn table(tensor: Tensor<'a>, dtype: DType, ranks: usize, shape: &[usize]) -> Result<Self> {
        Self::new(tensor, dtype, if tensor.require_shape(shape).is_ok() { 1 } else { ranks }, shape)
    }

    fn upload(&self, device: &Device, rank: usize) -> Result<DeviceTensor> {
        let len = self.bytes.len() / self.count;
        DeviceTensor::from_bytes(
            device,
            self.dtype,
            &self.shape,
            &self.bytes[rank % self.count * len..][..len],
        )
    }
}

impl<'a> Experts<'a> {
    /// Reads the experts. If they are `over_ranks`, the first axis of `x` is the ranks.
    pub fn read(input: &'a Input, over_ranks: bool) -> Result<Self> {
        let (x, indices) = (input.required("x")?, input.tensor("indices"));
        let dtype = x.compute_dtype(&FLOATS)?;
        let (ranks, own) = match x.shape {
            [ranks, own @ ..] if over_ranks => (*ranks, own),
            own => (1, own),
        };
        ensure!(ranks > 0, "`x` has shape {:?}, which leaves no rank", x.shape);
        let [tokens, top_k, hidden] = match (own, indices.map(|indices| indices.shape)) {
            (&[tokens, top_k, hidden], None) | (&[_, hidden], Some(&[.., tokens, top_k])) => {
                [tokens, top_k, hidden]
            }
            ([_, _], Some(shape)) => {
                bail!("`indices` has shape {shape:?}, but [tokens, top_k] is needed")
            }
            _ => bail!(
                "`x` has shape {:?}, but must be [rows, hidden] with `indices`, and otherwise \
                 [tokens, top_k, hidden]; `--all-reduce` needs an axis of ranks before those",
                x.shape
            ),
        };
        let floats = |tensor: Tensor<'a>, shape: &[usize]| match tensor.compute_dtype(&FLOATS)? {
            DType::F32 if tensor.dtype != file_dtype(DType::F32) => {
                // numpy's F64 is rounded, as for every operand that kernels take in `f32`.
                let bytes = bytemuck::cast_slice::<_, u8>(&tensor.floats()?).to_vec();
                let rounded = Tensor { dtype: file_dtype(DType::F32), bytes: &bytes, ..tensor };
                let Slices { dtype, shape, count, .. } =
                    Slices::table(rounded, DType::F32, ranks, shape)?;
                Ok(Slices { dtype, shape, count, bytes: bytes.into() })
            }
            dtype => Slices::table(tensor, dtype, ranks, shape),
        };
        let (shared, factors, logits) = (
            input.tensor("shared"),
            input.tensor("shared_gate"),
            input.tensor("shared_gate_logits"),
        );
        ensure!(
            factors.is_none() || logits.is_none(),
            "give `shared_gate` or `shared_gate_logits`, not both"
        );
        let tensors = Tensors {
            outputs: Slices::new(x, dtype, ranks, own)?,
            indices: indices
                .map(|it| Slices::table(it, DType::I32, ranks, &[tokens, top_k]))
                .transpose()?,
            weights: input.tensor("weights").map(|it| floats(it, &[tokens, top_k])).transpose()?,
            shared: shared
                .map(|it| Slices::new(it, dtype, ranks, &[tokens, hidden]))
                .transpose()?,
            gate: factors.or(logits).map(|it| floats(it, &[tokens])).transpose()?,
            gate_has_logits: logits.is_some(),
            factor: input.number("routed_factor")?.unwrap_or(1.0),
        };
        Ok(Self { tensors, dtype, ranks, shape: [tokens, hidden] })
    }

    pub fn upload(&self, device: &Device, rank: usize) -> Result<ExpertsBuffers> {
        let Tensors { outputs, indices, weights, shared, gate, gate_has_logits, factor } =
            &self.tensors;
        let upload =
            |it: &Option<Slices<'_>>| it.as_ref().map(|it| it.upload(device, rank)).transpose();
        Ok(ExpertsBuffers(Tensors {
            outputs: outputs.upload(device, rank)?,
            indices: upload(indices)?,
            weights: upload(weights)?,
            shared: upload(shared)?,
            gate: upload(gate)?,
            gate_has_logits: *gate_has_logits,
            factor: *factor,
        }))
    }
}

impl ExpertsBuffers {
    /// Lends the operands to a call.
    pub fn args(&self) -> Result<ExpertsArgs<'_>> {
        let Tensors { outputs, indices, weights, shared, gate, gate_has_logits, factor } = &self.0;
        let [indices, weights, shared, gate] = [indices, weights, shared, gate]
            .map(|it| it.as_ref().map(DeviceTensor::tensor).transpose());
        let mut args = ExpertsArgs::new(outputs.tensor()?, indices?);
        (args.weights, args.shared, args.factor) = (weights?, shared?, *factor);
        args.shared_gate =
            gate?.map(if *gate_has_logits { SharedGate::Logits } else { SharedGate::Factors });
        Ok(args)
    }
}
