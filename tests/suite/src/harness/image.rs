//! An image of device memory: the value of every byte before some calls, and its expected value after.

use anyhow::{Result, bail};
use bytemuck::Pod;
use warpweld::internals::read_unchecked;
use warpweld::{Buffer, Device, Stream, StreamRef};

/// The byte in guards, in gaps between rows, and in outputs before a call. It is a NaN in every float type.
const FILLER: u8 = 0xFF;
const GUARD_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    /// All tensors share one allocation, with guard bytes around each, which show stray stores.
    Guarded,
    /// Each tensor ends at the end of its own allocation, so the simulator and memcheck see stray loads.
    Exact,
}

/// How far a tensor is from being aligned and contiguous.
#[derive(Clone, Copy, Debug, Default)]
pub struct Misalignment {
    /// The elements between a 16-byte boundary and the tensor's start.
    pub shift: usize,
    /// The unused elements after each row.
    pub padding: usize,
}

/// A tensor's location in an image, with its row stride in elements.
#[derive(Clone, Copy)]
pub struct TensorLocation {
    arena: usize,
    offset: usize,
    pub stride: usize,
}

/// A tensor's values. With no `before` it starts as filler, and with no `after` it must not change.
pub struct Contents<'a, E> {
    pub before: Option<&'a [E]>,
    pub after: Option<&'a [E]>,
    /// Recognizes a NaN. Any NaN matches any other, whatever their payloads.
    pub is_nan: fn(&[u8]) -> bool,
}

/// Names the tensor that starts at an offset, for error messages.
struct Label {
    name: String,
    offset: usize,
    element_bytes: usize,
    is_nan: fn(&[u8]) -> bool,
}

/// The bytes of one allocation.
#[derive(Default)]
struct Arena {
    symmetric: bool,
    before: Vec<u8>,
    after: Vec<u8>,
    labels: Vec<Label>,
}

pub struct Image {
    packing: Packing,
    arenas: Vec<Arena>,
}

impl Image {
    pub fn new(packing: Packing) -> Self {
        Self { packing, arenas: Vec::new() }
    }

    /// Adds a tensor in unregistered memory.
    pub fn place<E: Pod>(
        &mut self,
        name: String,
        shape: [usize; 2],
        skew: Misalignment,
        contents: Contents<'_, E>,
    ) -> TensorLocation {
        self.place_at(name, shape, (skew, false), contents)
    }

    /// Adds a tensor. Symmetric tensors share one allocation, with guards, so all ranks must add the
    /// same ones in the same order.
    pub fn place_at<E: Pod>(
        &mut self,
        name: String,
        [rows, columns]: [usize; 2],
        (skew, symmetric): (Misalignment, bool),
        Contents { before, after, is_nan }: Contents<'_, E>,
    ) -> TensorLocation {
        let guarded = symmetric || self.packing == Packing::Guarded;
        let shared = self.arenas.iter().position(|arena| guarded && arena.symmetric == symmetric);
        let index = shared.unwrap_or_else(|| {
            self.arenas.push(Arena { symmetric, ..Arena::default() });
            self.arenas.len() - 1
        });
        let (guard, element_bytes) = (if guarded { GUARD_BYTES } else { 0 }, size_of::<E>());
        let (arena, stride) = (&mut self.arenas[index], columns + skew.padding);
        let offset =
            arena.before.len().max(guard).next_multiple_of(16) + skew.shift * element_bytes;
        let end = offset + (rows * stride).saturating_sub(skew.padding) * element_bytes + guard;
        for (bytes, values) in [(&mut arena.before, before), (&mut arena.after, after.or(before))] {
            bytes.resize(end, FILLER);
            for (row, values) in values.unwrap_or_default().chunks(columns.max(1)).enumerate() {
                let start = offset + row * stride * element_bytes;
                bytes[start..][..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values));
            }
        }
        arena.labels.push(Label { name, offset, element_bytes, is_nan });
        TensorLocation { arena: index, offset, stride }
    }

    pub fn upload(self, device: &Device) -> Result<Uploaded> {
        self.upload_with(device, |len| device.zeros(len))
    }

    pub fn upload_with(
        self,
        device: &Device,
        mut symmetric_zeros: impl FnMut(usize) -> warpweld::Result<Buffer<u8>>,
    ) -> Result<Uploaded> {
        let upload = |Arena { symmetric, before, .. }: &Arena| {
            if !symmetric {
                return device.upload(before);
            }
            let mut buffer = symmetric_zeros(before.len())?;
            // A new stream could share a hardware queue with a rank's waiting kernel.
            // SAFETY: the null stream is the default stream, which always exists.
            buffer
                .write(unsafe { StreamRef::from_raw(std::ptr::null_mut()) }, before)
                .map(|()| buffer)
        };
        let buffers = self.arenas.iter().map(upload);
        Ok(Uploaded { buffers: buffers.collect::<Result<_, _>>()?, image: self })
    }
}

pub struct Uploaded {
    image: Image,
    buffers: Vec<Buffer<u8>>,
}

impl Uploaded {
    pub fn address(&self, place: TensorLocation) -> Result<u64> {
        let buffer = &self.buffers[place.arena];
        Ok(buffer.view([buffer.len()])?.address() + place.offset as u64)
    }

    /// Uploads another image, whose tensors have the same locations, to the same addresses.
    pub fn replace(&mut self, stream: &Stream, image: Image) -> Result<()> {
        self.image = image;
        self.rewind(stream)
    }

    /// Restores the values from before the calls.
    pub fn rewind(&mut self, stream: &Stream) -> Result<()> {
        for (buffer, arena) in self.buffers.iter_mut().zip(&self.image.arenas) {
            buffer.write(stream, &arena.before)?;
        }
        Ok(())
    }

    /// Waits for the stream, and compares every byte.
    pub fn check(&self, stream: &Stream) -> Result<()> {
        let mut arenas = self.buffers.iter().zip(&self.image.arenas);
        arenas.try_for_each(|(buffer, arena)| arena.compare(&read_unchecked(buffer, stream)?))?;
        Ok(stream.synchronize()?)
    }
}

impl Arena {
    fn compare(&self, found: &[u8]) -> Result<()> {
        if found == self.after {
            return Ok(());
        }
        for byte in (0..found.len()).filter(|&byte| found[byte] != self.after[byte]) {
            let started = self.labels.partition_point(|label| label.offset <= byte);
            let Label { name, offset, element_bytes, is_nan } = &self.labels[started.max(1) - 1];
            let start = byte / element_bytes * element_bytes;
            let [found, expected] = [found, &self.after].map(|all| &all[start..][..*element_bytes]);
            let is_filler = expected.iter().all(|&byte| byte == FILLER);
            if is_filler || !is_nan(found) || !is_nan(expected) {
                let element = (start as isize - *offset as isize) / *element_bytes as isize;
                bail!("{name}, element {element} in memory, is {found:02x?}, not {expected:02x?}");
            }
        }
        Ok(())
    }
}
