//! Device memory that the library owns.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::Pod;

use super::handle::Device;
use super::stream::StreamRef;
use crate::backend::{DEFAULT_STREAM, Memory, RawStream};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ordering::{Owner, Tracker};
use crate::tensor::{Layout, TensorMut, TensorRef, View, ViewMut, product};

/// An array in device memory. An engine with its own allocator needs none: see [`View::from_raw`].
///
/// A buffer knows the [`Stream`](crate::Stream)s that may still be using it. On the device, a write
/// waits for all of them, and a read waits for the last write. Reads never wait for each other.
///
/// Dropping a buffer waits for the work that is queued on its device.
///
/// ```
/// # use warpweld::*;
/// # let device = Simulator::new(0)?.device();
/// # let stream = device.stream()?;
/// // The buffer has room for 8 tokens of 2 elements, and this step has 2 tokens.
/// let mut x = device.zeros::<f32>(8 * 2)?;
/// x.write_at(&stream, 0, &[1.0, 2.0, 3.0, 4.0])?;
/// assert_eq!(x.view_prefix([2, 2])?.shape(), [2, 2]);
/// assert_eq!(x.read_range(&stream, 2..5)?, [3.0, 4.0, 0.0]);
/// # Ok::<(), Error>(())
/// ```
pub struct Buffer<T> {
    pub(crate) memory: ManuallyDrop<Box<dyn Memory>>,
    tracker: Tracker,
    pub(crate) device: Device,
    len: usize,
    element: PhantomData<T>,
}

/// How much of a buffer a view must cover.
#[derive(Clone, Copy)]
enum Extent {
    Whole,
    Prefix,
}

impl Device {
    /// Allocates `len` elements whose bits are all zero.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let (buffer, bytes) = Buffer::allocate(self, len)?;
        // SAFETY: the allocation has `bytes` bytes, and the default stream always exists.
        unsafe { self.backend().fill(DEFAULT_STREAM, buffer.memory.address(), 0, bytes / 4) }?;
        Ok(buffer)
    }

    /// Allocates a copy of `data`.
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let (buffer, _) = Buffer::allocate(self, data.len())?;
        let (address, bytes) = (buffer.memory.address(), bytemuck::cast_slice(data));
        // SAFETY: the allocation is as long as `data`, and the default stream always exists.
        unsafe { self.backend().write(DEFAULT_STREAM, address, bytes) }?;
        Ok(buffer)
    }
}

impl<T: Pod> Buffer<T> {
    /// Allocates uninitialized memory. Also returns its size in bytes, a positive multiple of 4.
    fn allocate(device: &Device, len: usize) -> Result<(Self, usize)> {
        let bytes =
            len.checked_mul(size_of::<T>()).and_then(|n| n.max(1).checked_next_multiple_of(4));
        let bytes = bytes.ok_or_else(|| Error::too_long(len))?;
        Ok((Self::from_memory(device, device.backend().allocate(bytes)?, len), bytes))
    }

    /// Wraps `memory`, which must hold `len` elements, and must wait for the device when it is dropped.
    pub(crate) fn from_memory(device: &Device, memory: Box<dyn Memory>, len: usize) -> Self {
        let (memory, tracker) = (ManuallyDrop::new(memory), Tracker::on(device.0.id));
        Self { memory, tracker, device: device.clone(), len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the buffer has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The host's pointer to the buffer's bytes, if its device is simulated. The simulator does not check
    /// accesses through it, so make none while a kernel may be using those bytes.
    pub fn host_pointer(&self) -> Option<NonNull<u8>> {
        self.memory.host_pointer()
    }

    /// Borrows the whole buffer as a row-major tensor, to be read.
    pub fn view<const N: usize>(&self, shape: [usize; N]) -> Result<View<'_, T, N>> {
        self.layout("view", Extent::Whole, shape, self.reading()).map(View::new)
    }

    /// Borrows the whole buffer as a row-major tensor, to be written.
    pub fn view_mut<const N: usize>(&mut self, shape: [usize; N]) -> Result<ViewMut<'_, T, N>> {
        self.layout("view_mut", Extent::Whole, shape, self.tracker.writing()).map(ViewMut::new)
    }

    /// Borrows the buffer's first elements as a row-major tensor, to be read. This suits a buffer that
    /// is sized for the largest batch.
    pub fn view_prefix<const N: usize>(&self, shape: [usize; N]) -> Result<View<'_, T, N>> {
        self.layout("view_prefix", Extent::Prefix, shape, self.reading()).map(View::new)
    }

    /// Borrows the buffer's first elements as a row-major tensor, to be written.
    pub fn view_prefix_mut<const N: usize>(
        &mut self,
        shape: [usize; N],
    ) -> Result<ViewMut<'_, T, N>> {
        let owner = self.tracker.writing();
        self.layout("view_prefix_mut", Extent::Prefix, shape, owner).map(ViewMut::new)
    }

    /// Borrows all the buffer's bytes as a row-major tensor of any type, to be read.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<TensorRef<'_>> {
        self.untyped("tensor", Extent::Whole, dtype, shape, self.reading())
    }

    /// Borrows all the buffer's bytes as a row-major tensor of any type, to be written.
    pub fn tensor_mut(&mut self, dtype: DType, shape: &[usize]) -> Result<TensorMut<'_>> {
        let owner = self.tracker.writing();
        self.untyped("tensor_mut", Extent::Whole, dtype, shape, owner).map(TensorMut)
    }

    /// Borrows the buffer's first bytes as a row-major tensor of any type, to be read.
    pub fn tensor_prefix(&self, dtype: DType, shape: &[usize]) -> Result<TensorRef<'_>> {
        self.untyped("tensor_prefix", Extent::Prefix, dtype, shape, self.reading())
    }

    /// Borrows the buffer's first bytes as a row-major tensor of any type, to be written.
    pub fn tensor_prefix_mut(&mut self, dtype: DType, shape: &[usize]) -> Result<TensorMut<'_>> {
        let owner = self.tracker.writing();
        self.untyped("tensor_prefix_mut", Extent::Prefix, dtype, shape, owner).map(TensorMut)
    }

    #[inline]
    fn layout<const N: usize>(
        &self,
        call: &str,
        extent: Extent,
        shape: [usize; N],
        owner: Owner,
    ) -> Result<Layout<N>> {
        extent.check(call, &shape, [product(&shape), self.len], "elements")?;
        Ok(Layout::contiguous(self.memory.address(), shape, Some(owner)))
    }

    /// Every allocation is aligned for any [`DType`], so only the size needs a check.
    fn untyped(
        &self,
        call: &str,
        extent: Extent,
        dtype: DType,
        shape: &[usize],
        owner: Owner,
    ) -> Result<TensorRef<'_>> {
        let sizes = [product(shape).saturating_mul(dtype.bytes()), self.len * size_of::<T>()];
        extent.check(call, shape, sizes, format_args!("bytes as {dtype}"))?;
        TensorRef::contiguous(call, (self.memory.address(), owner), dtype, shape)
    }

    /// Replaces every element. It first waits for the stream and for the buffer's other uses, and
    /// afterwards [checks](Device::check) the device.
    pub fn write<'s>(&mut self, stream: impl Into<StreamRef<'s>>, data: &[T]) -> Result<()> {
        self.write_unchecked(stream, data).and_then(|()| self.device.check())
    }

    /// Like [`write`](Self::write), but replaces only as many elements as `data` has, from the index
    /// `start` on.
    pub fn write_at<'s>(
        &mut self,
        stream: impl Into<StreamRef<'s>>,
        start: usize,
        data: &[T],
    ) -> Result<()> {
        let (count, len) = (data.len(), self.len);
        if start > len || count > len - start {
            let problem = format!(
                "of `Buffer::write_at` has {count} elements, which do not fit from index {start} in \
                 a buffer of {len}; write fewer, or allocate a larger buffer"
            );
            return Err(Error::argument("data", problem));
        }
        self.copy_in(stream.into(), start, data).and_then(|()| self.device.check())
    }

    /// Like [`write`](Self::write), but does not check the device.
    pub(crate) fn write_unchecked<'s>(
        &mut self,
        stream: impl Into<StreamRef<'s>>,
        data: &[T],
    ) -> Result<()> {
        if data.len() != self.len {
            let (count, len) = (data.len(), self.len);
            let problem = format!(
                "of `Buffer::write` has {count} elements, but the buffer has {len}; to write only a \
                 part of it, call `write_at`"
            );
            return Err(Error::argument("data", problem));
        }
        self.copy_in(stream.into(), 0, data)
    }

    /// Copies every element to the host. It first waits for the stream and for the buffer's last
    /// write, and afterwards [checks](Device::check) the device.
    pub fn read<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<Vec<T>> {
        self.read_range(stream, 0..self.len)
    }

    /// Like [`read`](Self::read), but copies only the elements in `range`.
    pub fn read_range<'s>(
        &self,
        stream: impl Into<StreamRef<'s>>,
        range: Range<usize>,
    ) -> Result<Vec<T>> {
        if range.start > range.end || range.end > self.len {
            let problem =
                format!("of `Buffer::read_range` is {range:?}, but must lie in 0..{}", self.len);
            return Err(Error::argument("range", problem));
        }
        let data = self.copy_out(stream.into(), range)?;
        self.device.check().map(|()| data)
    }

    /// Like [`read`](Self::read), but does not check the device.
    pub(crate) fn read_unchecked<'s>(&self, stream: impl Into<StreamRef<'s>>) -> Result<Vec<T>> {
        self.copy_out(stream.into(), 0..self.len)
    }

    /// Copies `data` to the elements from `start` on, which the caller has checked to exist.
    fn copy_in(&mut self, stream: StreamRef<'_>, start: usize, data: &[T]) -> Result<()> {
        let (address, bytes) = (self.address_of(start), bytemuck::cast_slice(data));
        // SAFETY: the range lies within the buffer, and the stream is borrowed for the copy.
        let write = |stream| unsafe { self.device.backend().write(stream, address, bytes) };
        self.copy(stream, self.tracker.writing(), write)
    }

    /// Copies the elements in `range`, which the caller has checked to exist.
    fn copy_out(&self, stream: StreamRef<'_>, range: Range<usize>) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); range.len()];
        let (address, bytes) = (self.address_of(range.start), bytemuck::cast_slice_mut(&mut data));
        // SAFETY: the range lies within the buffer, and the stream is borrowed for the copy.
        let read = |stream| unsafe { self.device.backend().read(stream, address, bytes) };
        self.copy(stream, self.reading(), read).map(|()| data)
    }

    /// The address at which a copy from the element `index` on starts. An empty copy at the buffer's
    /// end gets the buffer's start, because the end's address may belong to no allocation.
    fn address_of(&self, index: usize) -> u64 {
        self.memory.address() + if index < self.len { (index * size_of::<T>()) as u64 } else { 0 }
    }

    /// Orders the stream behind the uses that conflict with `owner`'s, then runs a blocking copy.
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

    /// The buffer, as an operand that a launch reads.
    pub(crate) fn reading(&self) -> Owner {
        self.tracker.reading()
    }
}

impl Extent {
    /// Refuses a shape for which the method `call` `needs` more or less than the buffer `has`.
    #[inline]
    fn check(
        self,
        call: &str,
        shape: &[usize],
        [needs, has]: [usize; 2],
        unit: impl std::fmt::Display,
    ) -> Result<()> {
        let remedy = match self {
            _ if needs > has => "allocate a larger buffer".into(),
            Self::Whole if needs < has => {
                let (stem, suffix) = call.split_at(call.find('_').unwrap_or(call.len()));
                format!("to borrow only its start, call `{stem}_prefix{suffix}`")
            }
            _ => return Ok(()),
        };
        let problem = format!(
            "of `Buffer::{call}` is {shape:?}, which takes {needs} {unit}, but the buffer has {has}; \
             {remedy}"
        );
        Err(Error::argument("shape", problem))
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
