//! Matrices on the host, where the tests do the engine's work, and their copies on the device.

use std::ops::Range;

use anyhow::Result;
use warpweld::{Buffer, Device, Element, Stream, View, ViewMut, bf16};
use warpweld_reference::Storage;

#[derive(Clone)]
pub struct Matrix {
    pub values: Vec<f32>,
    pub columns: usize,
}

impl Matrix {
    pub fn from_fn([rows, columns]: [usize; 2], value: impl Fn(usize, usize) -> f32) -> Self {
        let values = (0..rows * columns).map(|at| value(at / columns, at % columns)).collect();
        Self { values, columns }
    }

    /// Joins matrices side by side.
    pub fn beside(parts: &[Self]) -> Self {
        let row = |row| parts.iter().flat_map(move |part| part.row(row)).copied();
        let columns = parts.iter().map(|part| part.columns).sum();
        Self { values: (0..parts[0].rows()).flat_map(row).collect(), columns }
    }

    /// Joins matrices one below the other.
    pub fn stacked(parts: &[Self]) -> Self {
        let values = parts.iter().flat_map(|part| part.values.clone()).collect();
        Self { values, columns: parts[0].columns }
    }

    pub fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.columns..][..self.columns]
    }

    /// The same values, in rows of another length.
    pub fn with_columns(self, columns: usize) -> Self {
        Self { columns, ..self }
    }

    pub fn take_rows(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let values = rows.into_iter().flat_map(|row| self.row(row)).copied().collect();
        Self { values, columns: self.columns }
    }

    pub fn take_columns(&self, range: Range<usize>) -> Self {
        Self::from_fn([self.rows(), range.len()], |row, column| self.row(row)[range.start + column])
    }

    pub fn transposed(&self) -> Self {
        Self::from_fn([self.columns, self.rows()], |row, column| self.row(column)[row])
    }

    /// The product with weights of `[outputs, inputs]`.
    pub fn times(&self, weights: &Self) -> Self {
        assert_eq!(self.columns, weights.columns);
        let shape = [self.rows(), weights.rows()];
        Self::from_fn(shape, |row, output| dot(self.row(row), weights.row(output)))
    }

    /// Adds a product's bias to each row.
    pub fn plus(&self, bias: &Self) -> Self {
        assert_eq!(self.columns, bias.values.len());
        let shape = [self.rows(), self.columns];
        Self::from_fn(shape, |row, column| self.row(row)[column] + bias.values[column])
    }

    /// Rounds the values to `T`, and uploads them.
    pub fn to<T: Element + Storage>(&self, device: &Device) -> Result<Tensor<T>> {
        let values = Vec::from_iter(self.values.iter().map(|&value| T::round_from(value)));
        Ok(Tensor { buffer: device.upload(&values)?, shape: [self.rows(), self.columns] })
    }
}

pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// A contiguous matrix on the device.
pub struct Tensor<T: Element = bf16> {
    buffer: Buffer<T>,
    pub shape: [usize; 2],
}

impl<T: Element + Storage> Tensor<T> {
    /// Makes an output. It holds NaN, so that an element which no kernel writes is noticed.
    pub fn new(device: &Device, shape: [usize; 2]) -> Result<Self> {
        Matrix::from_fn(shape, |_, _| f32::NAN).to(device)
    }

    pub fn view(&self) -> View<'_, T, 2> {
        self.buffer.view(self.shape).expect("the shape is the buffer's own")
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, T, 2> {
        self.buffer.view_mut(self.shape).expect("the shape is the buffer's own")
    }

    pub fn vector(&self) -> View<'_, T, 1> {
        self.buffer.view([self.buffer.len()]).expect("the length is the buffer's own")
    }

    pub fn read(&self, stream: &Stream) -> Result<Matrix> {
        let values = self.buffer.read(stream)?.into_iter().map(T::widen).collect();
        Ok(Matrix { values, columns: self.shape[1] })
    }
}
