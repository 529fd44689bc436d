//! A file's tensors and options, on their way to the device and back.

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use safetensors::Dtype;
use serde_json::{Map, Value};
use warpweld::{Buffer, Device, Stream, View, ViewMut, bf16, f16};

use crate::tensors::{Input, Tensor};

/// The JSON object in the metadata.
pub struct Params(Map<String, Value>);

impl Params {
    pub fn read(input: &Input) -> Result<Self> {
        let params = serde_json::from_str(input.note("params").unwrap_or("{}"));
        params.map(Self).context("the metadata's `params` is not a JSON object")
    }

    /// `None` if it is absent or null.
    pub fn get<V>(
        &self,
        name: &str,
        what: &str,
        read: fn(&Value) -> Option<V>,
    ) -> Result<Option<V>> {
        let checked = |value| {
            read(value).with_context(|| format!("`{name}` in `params` is {value}, not {what}"))
        };
        self.0.get(name).filter(|value| !value.is_null()).map(checked).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    pub fn number(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.get(name, "a number", Value::as_f64)?.map_or(default, |number| number as f32))
    }
}

pub struct Job<'a> {
    pub device: Device,
    pub stream: Stream,
    pub input: &'a Input,
    pub params: Params,
    /// The type of the activations.
    pub half: Dtype,
}

/// A contiguous tensor on the device.
pub struct Held<E: Pod, const N: usize> {
    buffer: Buffer<E>,
    dtype: Dtype,
    pub shape: [usize; N],
}

pub struct Output {
    pub name: &'static str,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl<E: Pod, const N: usize> Held<E, N> {
    pub fn view(&self) -> Result<View<'_, E, N>> {
        Ok(self.buffer.view(self.shape)?)
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, E, N>> {
        Ok(self.buffer.view_mut(self.shape)?)
    }
}

impl Job<'_> {
    pub fn upload<E: Pod, const N: usize>(
        &self,
        dtype: Dtype,
        shape: [usize; N],
        values: &[E],
    ) -> Result<Held<E, N>> {
        Ok(Held { buffer: self.device.upload(values)?, dtype, shape })
    }

    pub fn zeros<E: Pod, const N: usize>(
        &self,
        dtype: Dtype,
        shape: [usize; N],
    ) -> Result<Held<E, N>> {
        let len = shape.into_iter().fold(1, usize::saturating_mul);
        Ok(Held { buffer: self.device.zeros(len)?, dtype, shape })
    }

    pub fn shape<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let shape = self.input.required(name)?.shape;
        shape
            .try_into()
            .ok()
            .with_context(|| format!("`{name}` has shape {shape:?}, but needs {N} axes"))
    }

    pub fn required<E: Pod, const N: usize>(&self, name: &str, dtype: Dtype) -> Result<Held<E, N>> {
        let shape = self.shape(name)?;
        self.upload(dtype, shape, &self.input.required(name)?.values(dtype, &shape)?)
    }

    pub fn optional<E: Pod, const N: usize>(
        &self,
        name: &str,
        dtype: Dtype,
    ) -> Result<Option<Held<E, N>>> {
        self.input.tensor(name).map(|_| self.required(name, dtype)).transpose()
    }

    /// A tensor of any float type, as `f32`.
    pub fn widened<const N: usize>(&self, name: &str) -> Result<Held<f32, N>> {
        self.upload(Dtype::F32, self.shape(name)?, &self.floats(name)?)
    }

    /// Its elements, on the host.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let tensor @ Tensor { shape, .. } = self.input.required(name)?;
        Ok(match tensor.dtype {
            Dtype::F32 => tensor.values(Dtype::F32, shape)?,
            Dtype::F16 => tensor.values(Dtype::F16, shape)?.into_iter().map(f16::to_f32).collect(),
            Dtype::BF16 => {
                tensor.values(Dtype::BF16, shape)?.into_iter().map(bf16::to_f32).collect()
            }
            other => bail!("`{name}` has type {other}, but F32, F16 or BF16 is needed"),
        })
    }

    pub fn optional_widened<const N: usize>(&self, name: &str) -> Result<Option<Held<f32, N>>> {
        self.input.tensor(name).map(|_| self.widened(name)).transpose()
    }

    /// A vector of `i32`, on the host.
    pub fn integers(&self, name: &str) -> Result<Vec<i32>> {
        self.input.required(name)?.values(Dtype::I32, &self.shape::<1>(name)?)
    }

    /// `cu_seqlens`, or one sequence. The library would clamp wrong ones, so they are refused here.
    pub fn offsets(&self, tokens: usize) -> Result<Vec<i32>> {
        let Some(_) = self.input.tensor("cu_seqlens") else {
            return Ok(vec![0, tokens.try_into()?]);
        };
        let offsets = self.integers("cu_seqlens")?;
        ensure!(
            offsets.is_sorted()
                && offsets.first() == Some(&0)
                && offsets.last().map(|&end| end as usize) == Some(tokens),
            "`cu_seqlens` must rise from 0 to the number of tokens, {tokens}"
        );
        Ok(offsets)
    }

    pub fn output<E: Pod, const N: usize>(
        &self,
        name: &'static str,
        held: &Held<E, N>,
    ) -> Result<Output> {
        let bytes = bytemuck::cast_slice(&held.buffer.read(&self.stream)?).into();
        Ok(Output { name, dtype: held.dtype, shape: held.shape.into(), bytes })
    }
}
