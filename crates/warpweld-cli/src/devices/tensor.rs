//! A tensor on a device, whose type is known only at run time.

use anyhow::Result;
use warpweld::{Buffer, DType, Device, Scalar, Stream, TensorMut, TensorRef};

use crate::files::{Output, Tensor, file_dtype};

/// A contiguous tensor in device memory.
pub struct DeviceTensor {
    buffer: Buffer<u8>,
    dtype: DType,
    shape: Vec<usize>,
}

impl DeviceTensor {
    /// Gives a type and a shape to a buffer, which must have exactly their size.
    pub fn new(buffer: Buffer<u8>, dtype: DType, shape: &[usize]) -> Self {
        Self { buffer, dtype, shape: shape.into() }
    }

    /// Allocates a tensor whose bits are all zero.
    pub fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = shape.iter().copied().fold(dtype.bytes(), usize::saturating_mul);
        Ok(Self::new(device.zeros(bytes)?, dtype, shape))
    }

    /// Uploads the bytes of elements that already have type `dtype`.
    pub fn from_bytes(
        device: &Device,
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<Self> {
        Ok(Self::new(device.upload(bytes)?, dtype, shape))
    }

    /// Uploads a vector.
    pub fn from_slice<T: Scalar>(device: &Device, values: &[T]) -> Result<Self> {
        Self::from_bytes(device, T::DTYPE, &[values.len()], bytemuck::cast_slice(values))
    }

    /// Uploads a file's tensor as `dtype`, which must hold each of its elements exactly. `shape` must
    /// have as many elements as the tensor; [`Tensor::require_shape`] makes a stricter check.
    pub fn upload(
        device: &Device,
        tensor: Tensor<'_>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Self::from_bytes(device, dtype, shape, &tensor.bytes_as(file_dtype(dtype))?)
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Lends the tensor to a call that reads it.
    pub fn tensor(&self) -> Result<TensorRef<'_>> {
        Ok(self.buffer.tensor(self.dtype, &self.shape)?)
    }

    /// Lends the tensor to a call that writes it.
    pub fn tensor_mut(&mut self) -> Result<TensorMut<'_>> {
        Ok(self.buffer.tensor_mut(self.dtype, &self.shape)?)
    }

    /// Waits for the stream, and copies the tensor's bytes to the host.
    pub fn read(&self, stream: &Stream) -> Result<Vec<u8>> {
        Ok(self.buffer.read(stream)?)
    }

    /// Waits for the stream, and copies the tensor to the host as the output `name`.
    pub fn download(&self, name: &'static str, stream: &Stream) -> Result<Output> {
        Ok(Output { name, dtype: self.dtype, shape: self.shape.clone(), bytes: self.read(stream)? })
    }
}
