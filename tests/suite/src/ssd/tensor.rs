//! Test tensors that end where their allocation ends, so that an access beyond them is caught.

use anyhow::{Result, ensure};
use bytemuck::Pod;
use warpweld::{Buffer, Device, Stream, View, ViewMut};
use warpweld_reference::Storage;

use crate::harness::image::Misalignment;

/// The value that fills the gaps. It is NaN in every float type.
fn filler<E: Storage>() -> E {
    E::with_bits(u32::MAX)
}

/// A tensor on the device. Its first axis may be padded, and its start may be shifted.
pub struct Tensor<E: Pod, const N: usize> {
    buffer: Buffer<E>,
    shape: [usize; N],
    skew: Misalignment,
}

impl<E: Pod, const N: usize> Tensor<E, N> {
    pub fn plain(device: &Device, shape: [usize; N], values: &[E]) -> Result<Self> {
        Ok(Self { buffer: device.upload(values)?, shape, skew: Misalignment::default() })
    }

    fn row(&self) -> usize {
        self.shape[1..].iter().product()
    }

    fn layout(&self) -> Result<(u64, [usize; N])> {
        let start = self.buffer.view([self.buffer.len()])?.address();
        let mut strides = std::array::from_fn(|axis| self.shape[axis + 1..].iter().product());
        strides[0] += self.skew.padding;
        Ok((start + (self.skew.shift * size_of::<E>()) as u64, strides))
    }

    pub fn view(&self) -> Result<View<'_, E, N>> {
        let (address, strides) = self.layout()?;
        // SAFETY: the buffer has those elements, and the view borrows it.
        Ok(unsafe { View::from_raw_strided(address, self.shape, strides) })
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_, E, N>> {
        let (address, strides) = self.layout()?;
        // SAFETY: the buffer has those elements, and the view borrows it exclusively.
        Ok(unsafe { ViewMut::from_raw_strided(address, self.shape, strides) })
    }

    pub fn overwrite(&mut self, stream: &Stream, values: &[E]) -> Result<()> {
        Ok(self.buffer.write(stream, values)?)
    }
}

impl<E: Pod + Storage, const N: usize> Tensor<E, N> {
    pub fn new(
        device: &Device,
        shape: [usize; N],
        skew: Misalignment,
        values: &[f32],
    ) -> Result<Self> {
        let mut stored = vec![filler(); skew.shift];
        for (index, row) in values.chunks(shape[1..].iter().product::<usize>().max(1)).enumerate() {
            stored.extend(std::iter::repeat_n(
                filler::<E>(),
                if index > 0 { skew.padding } else { 0 },
            ));
            stored.extend(row.iter().map(|&value| E::round_from(value)));
        }
        Ok(Self { buffer: device.upload(&stored)?, shape, skew })
    }

    /// A tensor whose elements are all NaN.
    pub fn blank(device: &Device, shape: [usize; N], skew: Misalignment) -> Result<Self> {
        Self::new(device, shape, skew, &vec![f32::NAN; shape.iter().product()])
    }

    /// Reads the elements, and fails if anything was written to the gaps between them.
    pub fn read(&self, stream: &Stream) -> Result<Vec<f32>> {
        let (stored, row, mut values) = (self.buffer.read(stream)?, self.row(), Vec::new());
        let untouched = |gap: &[E]| gap.iter().all(|value| value.bits() == filler::<E>().bits());
        let (before, rows) = stored.split_at(self.skew.shift);
        ensure!(untouched(before), "something was written before a tensor");
        for padded in rows.chunks((row + self.skew.padding).max(1)) {
            ensure!(untouched(&padded[row..]), "something was written between a tensor's rows");
            values.extend(padded[..row].iter().map(|value| value.widen()));
        }
        Ok(values)
    }
}
