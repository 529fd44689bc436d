//! Chooses a kernel and a grid. Nothing here affects the bits of the result.
//!
//! Work that needs a whole row (an epilogue, or a per-token scale) goes to a *row kernel*. All other work
//! goes to a *tile kernel*, which cuts the matrix into rectangles, one for each CTA.

pub(crate) mod grid;
mod kernels;
mod lean;
pub(crate) mod packed;
pub(crate) mod rows;
pub(crate) mod tiles;

pub(crate) use grid::{grid, move_scales};
pub(crate) use kernels::{quantize, quantizers, row_kernel, row_kernels};
pub(crate) use tiles::dequantize;
