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
pub type Batch = [usize; 2];

/// Gives a shape `axes` axes, by dropping its first axes of length 1 or by putting some in front.
fn with_axes(shape: &[usize], axes: usize) -> Vec<usize> {
    let mut shape = [&vec![1; axes.saturating_sub(shape.len())], shape].concat();
    while let Some(axis) = shape.iter().position(|&length| length == 1 && shape.len() > axes) {
        shape.remove(axis);
    }
    shape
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

    /// Axes of length 1 may be surplus, as in a convolution's weight of `[C, 1, W]`, or missing, as
    /// in the state of a single sequence.
    pub fn shape<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let given = self.input.required(name)?.shape;
        let shape = with_axes(given, N).try_into().ok();
        shape.with_context(|| format!("`{name}` has shape {given:?}, but needs {N} axes"))
    }

    /// The tokens of a tensor that has `axes` axes, or one more if it has a batch.
    pub fn batch(&self, name: &str, axes: usize) -> Result<Batch> {
        let given = self.input.required(name)?.shape;
        ensure!(given.len() >= axes, "`{name}` has shape {given:?}, but needs {axes} axes");
        let shape = with_axes(given, axes + 1);
        Ok([shape[0], shape[1]])
    }

    /// A tensor of the activations' type. The file has its tokens on one axis or on two.
    pub fn activations<E: Pod, const N: usize>(
        &self,
        name: &str,
        batch @ [entries, length]: Batch,
    ) -> Result<Held<E, N>> {
        let (tensor, tokens) = (self.input.required(name)?, entries.saturating_mul(length));
        let given = tensor.shape;
        let starts = [&batch[..], &[1, tokens], &[tokens], &[1, entries, length]];
        let shape = starts.into_iter().find_map(|start| {
            [vec![tokens], with_axes(given.strip_prefix(start)?, N - 1)].concat().try_into().ok()
        });
        let shape = shape.with_context(|| {
            format!(
                "`{name}` has shape {given:?}, but needs {N} axes, the first for {tokens} tokens"
            )
        })?;
        self.upload(self.half, shape, &tensor.values(self.half, given)?)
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
    pub fn offsets(&self, [entries, length]: Batch) -> Result<Vec<i32>> {
        let tokens = entries.saturating_mul(length);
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

    /// An output with the shape that the file gives the tensor `like`, which has as many elements.
    pub fn output_like<E: Pod, const N: usize>(
        &self,
        name: &'static str,
        held: &Held<E, N>,
        like: &str,
    ) -> Result<Output> {
        Ok(Output { shape: self.input.required(like)?.shape.into(), ..self.output(name, held)? })
    }
}
