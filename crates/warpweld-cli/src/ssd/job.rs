//! A file's tensors, on their way to the device and back.

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use safetensors::Dtype;
use warpweld::{Buffer, Device, Stream, View, ViewMut};

use crate::files::{Input, Value};

pub struct Job<'a> {
    pub device: Device,
    pub stream: Stream,
    pub input: &'a Input,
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

/// PyTorch gives activations a batch axis and a length axis, where the kernels have one of tokens.
pub type Batch = Option<[usize; 2]>;

impl Output {
    /// Splits its axis of tokens again.
    pub fn in_batch(self, batch: Batch) -> Self {
        let Some(batch) = batch else { return self };
        Self { shape: [&batch, &self.shape[1..]].concat(), ..self }
    }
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

    /// Surplus axes of length 1 are dropped, as in a convolution's weight of `[C, 1, W]`.
    pub fn shape<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let given = self.input.required(name)?.shape;
        let mut shape = if given.is_empty() { vec![1] } else { given.to_vec() };
        while let Some(axis) = shape.iter().position(|&length| length == 1 && shape.len() > N) {
            shape.remove(axis);
        }
        let shape = shape.try_into().ok();
        shape.with_context(|| format!("`{name}` has shape {given:?}, but needs {N} axes"))
    }

    /// The first two axes of a tensor that has one more than `axes`.
    pub fn batch(&self, name: &str, axes: usize) -> Result<Batch> {
        let shape = self.input.required(name)?.shape;
        Ok(shape.first_chunk().copied().filter(|_| shape.len() == axes + 1))
    }

    /// A tensor of the activations' type, whose first axis is the tokens of the whole batch.
    pub fn activations<E: Pod, const N: usize>(
        &self,
        name: &str,
        batch: Batch,
    ) -> Result<Held<E, N>> {
        let Some(batch @ [entries, length]) = batch else { return self.required(name, self.half) };
        let tensor = self.input.required(name)?;
        let rest = tensor.shape.strip_prefix(&batch);
        let shape = rest
            .and_then(|rest| [&[entries.saturating_mul(length)], rest].concat().try_into().ok());
        let shape = shape.with_context(|| {
            let (shape, axes) = (tensor.shape, N + 1);
            format!("`{name}` has shape {shape:?}, but needs {axes} axes, of which the first are {batch:?}")
        })?;
        self.upload(self.half, shape, &tensor.values(self.half, tensor.shape)?)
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
        self.upload(Dtype::F32, self.shape(name)?, &self.input.required(name)?.floats()?)
    }

    pub fn optional_widened<const N: usize>(&self, name: &str) -> Result<Option<Held<f32, N>>> {
        self.input.tensor(name).map(|_| self.widened(name)).transpose()
    }

    /// A vector of `i32`, on the host.
    pub fn integers(&self, name: &str) -> Result<Vec<i32>> {
        self.input.required(name)?.values(Dtype::I32, &self.shape::<1>(name)?)
    }

    /// Where each sequence starts, and the last one ends. Any rows after that are padding.
    pub fn offsets(&self, tokens: usize, batch: Batch) -> Result<Vec<i32>> {
        let [entries, length] = batch.unwrap_or([1, tokens]);
        let (name, offsets) = if self.input.tensor("cu_seqlens").is_some() {
            ("cu_seqlens", self.integers("cu_seqlens")?.into_iter().map(i64::from).collect())
        } else if let Some(lengths) = self.lengths()? {
            let ends = lengths.iter().scan(0, |end, &length| {
                *end += length as i64;
                Some(*end)
            });
            ("lens", Vec::from_iter([0].into_iter().chain(ends)))
        } else {
            ensure!(
                entries.max(tokens) <= i32::MAX as usize,
                "the batch has 2^31 tokens or entries"
            );
            return Ok((0..=entries).map(|entry| (entry * length) as i32).collect());
        };
        ensure!(entries == 1, "`{name}` packs sequences in a batch of 1, but there are {entries}");
        ensure!(
            offsets.is_sorted()
                && offsets.first() == Some(&0)
                && offsets.last().is_some_and(|&end| end as usize <= tokens),
            "the offsets from `{name}` must rise from 0, to at most the number of tokens, {tokens}"
        );
        Ok(offsets.into_iter().map(i32::try_from).collect::<Result<_, _>>()?)
    }

    fn lengths(&self) -> Result<Option<Vec<usize>>> {
        self.input.parameter("lens", "a list of lengths", |value| value.items(Value::count))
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
