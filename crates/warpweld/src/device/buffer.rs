//! Device memory that the library owns.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use bytemuck::Pod;

use super::usage::{Owner, Tracker};
use super::{Device, StreamRef};
use crate::backend::{DEFAULT_STREAM, Memory, RawStream};
use crate::tensor::Layout;
use crate::{DType, Error, Result, TensorMut, TensorRef, View, ViewMut};

/// An array in device memory. An engine with its own allocator needs none: see [`View::from_raw`].
///
/// It knows the [`Stream`](crate::Stream)s that may still be using it. A write waits for all of them
/// and a read for the last write, on the device. Reads never wait for each other.
///
/// Dropping it waits for the work queued on its device.
pub struct Buffer<T> {
    pub(crate) memory: ManuallyDrop<Box<dyn Memory>>,
    tracker: Tracker,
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
        let (memory, tracker) = (ManuallyDrop::new(memory), Tracker::on(device.0.id));
        Self { memory, tracker, device: device.clone(), len, element: PhantomData }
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
        View::new(self.layout(self.reading())).reshape(shape)
    }

    /// All of it as a row-major tensor, to be written.
    pub fn view_mut<const N: usize>(&mut self, shape: [usize; N]) -> Result<ViewMut<'_, T, N>> {
        ViewMut::new(self.layout(self.tracker.writing())).reshape(shape)
    }

    /// All of its bytes as a row-major tensor of any type, to be read.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<TensorRef<'_>> {
        self.untyped(dtype, self.reading()).reshape(shape)
    }

    /// All of its bytes as a row-major tensor of any type, to be written.
    pub fn tensor_mut(&mut self, dtype: DType, shape: &[usize]) -> Result<TensorMut<'_>> {
        self.untyped(dtype, self.tracker.writing()).reshape(shape).map(TensorMut)
    }

    fn untyped(&self, dtype: DType, owner: Owner) -> TensorRef<'_> {
        let len = self.len * size_of::<T>() / dtype.bytes();
        TensorRef::new(Layout::contiguous(self.memory.address(), [len], Some(owner)), dtype)
    }

    /// Waits for the stream and for the buffer's other uses, replaces every element, and
    /// [checks](Device::check) the device.
    pub fn write<'s>(&mut self, stream: impl Into<StreamRef<'s>>, data: &[T]) -> Result<()> {
        self.write_unchecked(stream, data).and_then(|()| self.device.check())
    }

    pub(crate) fn write_unchecked<'s>(
        &mut self,
        stream: impl Into<StreamRef<'s>>,
        data: &[T],
    ) -> Result<()> {
        if data.len() != self.len {
            return Err(Error::shape("data", &[data.len()], &[self.len]));
        }
        let (address, bytes) = (self.memory.address(), bytemuck::cast_slice(data));
        // SAFETY: the lengths are equal, and the stream is borrowed.
        let write = |stream| unsafe { self.device.backend().write(stream, address, bytes) };
        self.copy(stream.into(), self.tracker.writing(), write)
    }

    /// Waits for the stream and for the buffer's last write, copies every element to the host, and
    /// [checks](Device::check) the device.
    pub fn read<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<Vec<T>> {
        let data = self.read_unchecked(stream)?;
        self.device.check().map(|()| data)
    }

    pub(crate) fn read_unchecked<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); self.len];
        let (address, bytes) = (self.memory.address(), bytemuck::cast_slice_mut(&mut data));
        // SAFETY: the lengths are equal, and the stream is borrowed.
        let read = |stream| unsafe { self.device.backend().read(stream, address, bytes) };
        self.copy(stream.into(), self.reading(), read).map(|()| data)
    }

    /// Runs a copy that returns when it is done, behind the uses that it conflicts with.
    fn copy(
        &self,
        stream: StreamRef<'_>,
        owner: Owner,
        copy: impl FnOnce(RawStream) -> Result<()>,
    ) -> Result<()> {
        let raw = stream.on(&self.device)?;
        if let Some(stream) = stream.owned {
            drop(stream.timeline.uncaptured()?);
        }
        stream.enqueue(&self.device, [owner].into_iter(), || Ok(()))?;
        stream.finish(|| copy(raw))
    }

    pub(crate) fn reading(&self) -> Owner {
        self.tracker.reading()
    }

    fn layout(&self, owner: Owner) -> Layout<1> {
        Layout::contiguous(self.memory.address(), [self.len], Some(owner))
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
        self.device.drop_outside_captures(memory);
    }
}

impl<T> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Buffer({} elements at {:#x})", self.len, self.memory.address())
    }
}
