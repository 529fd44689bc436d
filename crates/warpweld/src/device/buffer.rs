//! Device memory that the library owns.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::backend::{DEFAULT_STREAM, Memory};
use super::{Device, StreamRef};
use crate::view::Layout;
use crate::{Error, Result, View, ViewMut};

/// An array in device memory. An engine with its own allocator needs none: see [`View::from_raw`].
///
/// Dropping it waits for the work queued on its device.
pub struct Buffer<T> {
    pub(crate) memory: Box<dyn Memory>,
    pub(crate) device: Device,
    len: usize,
    element: PhantomData<T>,
}

impl Device {
    /// Allocates `len` elements whose bits are all zero.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let (buffer, bytes) = Buffer::allocate(self, len)?;
        // SAFETY: the allocation has that many bytes.
        unsafe { self.backend().fill(DEFAULT_STREAM, buffer.memory.address(), 0, bytes / 4) }?;
        Ok(buffer)
    }

    /// Allocates a copy of `data`.
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let (buffer, _) = Buffer::allocate(self, data.len())?;
        let (address, bytes) = (buffer.memory.address(), bytemuck::cast_slice(data));
        // SAFETY: the allocation has that many bytes.
        unsafe { self.backend().write(DEFAULT_STREAM, address, bytes) }?;
        Ok(buffer)
    }
}

impl<T: Pod> Buffer<T> {
    /// Also returns the size in bytes, which is whole words and not zero.
    fn allocate(device: &Device, len: usize) -> Result<(Self, usize)> {
        let bytes =
            len.checked_mul(size_of::<T>()).and_then(|n| n.max(1).checked_next_multiple_of(4));
        let bytes = bytes.ok_or_else(|| Error::too_long(len))?;
        Ok((Self::from_memory(device, device.backend().allocate(bytes)?, len), bytes))
    }

    /// The memory must hold `len` elements, and wait for the device when it is dropped.
    pub(crate) fn from_memory(device: &Device, memory: Box<dyn Memory>, len: usize) -> Self {
        Self { memory, device: device.clone(), len, element: PhantomData }
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// All of it as a row-major tensor, to be read.
    pub fn view<const N: usize>(&self, shape: [usize; N]) -> Result<View<'_, T, N>> {
        View::new(self.layout()).reshape(shape)
    }

    /// All of it as a row-major tensor, to be written.
    pub fn view_mut<const N: usize>(&mut self, shape: [usize; N]) -> Result<ViewMut<'_, T, N>> {
        ViewMut::new(self.layout()).reshape(shape)
    }

    /// Waits for the stream, and replaces every element.
    pub fn write<'s>(&mut self, stream: impl Into<StreamRef<'s>>, data: &[T]) -> Result<()> {
        if data.len() != self.len {
            return Err(Error::shape("data", &[data.len()], &[self.len]));
        }
        let (stream, bytes) = (stream.into().on(&self.device)?, bytemuck::cast_slice(data));
        // SAFETY: the lengths are equal, and the stream is borrowed.
        unsafe { self.device.backend().write(stream, self.memory.address(), bytes) }
    }

    /// Waits for the stream, and copies every element to the host.
    pub fn read<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); self.len];
        let (stream, bytes) =
            (stream.into().on(&self.device)?, bytemuck::cast_slice_mut(&mut data));
        // SAFETY: as in `write`.
        unsafe { self.device.backend().read(stream, self.memory.address(), bytes) }?;
        self.device.check().map(|()| data)
    }

    fn layout(&self) -> Layout<1> {
        Layout::contiguous(self.memory.address(), [self.len], Some(self.device.0.id))
    }
}

impl<T> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Buffer({} elements at {:#x})", self.len, self.memory.address())
    }
}
