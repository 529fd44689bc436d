//! Turns a call's views into a kernel's operands, or says why it cannot.

use bytemuck::Zeroable;
use warpweld_kernels::element::PACK;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::norm::AddRmsNorm;
use warpweld_kernels::quant::{Fp8, Scaling};
use warpweld_kernels::row::{Rows, Shape};
use warpweld_simt::global::{DevPtr, Line};

use super::{AllReduce, Scale};
use crate::view::Layout;
use crate::{Device, E4m3, Element, Error, Result};

/// A row's partial sums must fit in shared memory.
const MAX_NORM_HIDDEN: usize = 1 << 20;
const MAX_HIDDEN: usize = 1 << 31;

/// The input and everything after it, or `None` if the call is valid and has no elements.
pub(super) fn operands<T: Element>(call: &AllReduce<'_, T>) -> Result<Option<(Matrix, Rows)>> {
    check_options(call)?;
    let [tokens, hidden] = call.input.shape();
    let mut checker =
        Checker { device: &call.group.device, shape: [tokens, hidden], aligned: true };
    let input = checker.matrix::<T>("input", Some(call.input.layout), Access::Read)?;
    let access = if call.updates_residual { Access::Write } else { Access::Read };
    let residual =
        checker.matrix::<T>("residual", call.residual.map(|view| view.layout), access)?;
    let residual_out = call.residual_out.as_ref().map(|view| view.layout);
    let residual_out = checker.matrix::<T>("residual_out", residual_out, Access::Write)?;
    let epilogue = AddRmsNorm {
        residual,
        residual_out: if call.updates_residual { residual } else { residual_out },
        gamma: checker.weights::<T>("gamma", call.norm.map(|(view, _)| view.layout))?,
        beta: checker.weights::<T>("beta", call.beta.map(|view| view.layout))?,
        eps: call.norm.map_or(0.0, |(_, eps)| eps),
        hidden: hidden as f32,
    };
    let output = call.output.as_ref().map(|view| view.layout);
    let plain = checker.matrix::<T>("output", output, Access::Write)?;
    let quantized = match &call.fp8 {
        Some((codes, scale)) => checker.fp8(codes.layout, scale)?,
        None => Fp8::zeroed(),
    };
    if call.input.layout.is_empty() {
        return Ok(None);
    }
    let shape = Shape {
        // A count beyond 32 bits is far beyond any workspace, which is checked next.
        rows: tokens.try_into().unwrap_or(u32::MAX),
        hidden: hidden as u32,
        packs: hidden.div_ceil(PACK) as u32,
        whole_packs: if checker.aligned { (hidden / PACK) as u32 } else { 0 },
        ..Shape::zeroed()
    };
    Ok(Some((input, Rows { shape, epilogue, plain, quantized })))
}

fn check_options<T: Element>(call: &AllReduce<'_, T>) -> Result<()> {
    let hidden = call.input.shape()[1];
    let limit = if call.norm.is_some() { MAX_NORM_HIDDEN } else { MAX_HIDDEN };
    let stores_z = call.updates_residual || call.residual_out.is_some();
    let stores_y = call.output.is_some() || call.fp8.is_some();
    let (argument, problem) = match call.norm {
        _ if hidden > limit => {
            ("input", format!("has rows of {hidden} elements; the most is {limit}"))
        }
        Some((_, eps)) if !(eps.is_finite() && eps >= 0.0) => {
            ("eps", format!("is {eps}, but must be finite and not negative"))
        }
        None if call.beta.is_some() => ("beta", "is given without `rms_norm`".into()),
        _ if call.updates_residual && call.residual_out.is_some() => (
            "residual_out",
            "is given, but `add_residual` works in place; use `add_residual_from`".into(),
        ),
        norm if !stores_y && (norm.is_some() || !stores_z) => {
            ("output", "is missing; call `output`, `quantize_fp8` or both".into())
        }
        _ => return Ok(()),
    };
    Err(Error::argument(argument, problem))
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

struct Checker<'a> {
    device: &'a Device,
    shape: [usize; 2],
    /// Whether every pack so far can be moved in wide accesses.
    aligned: bool,
}

impl Checker<'_> {
    fn matrix<E>(
        &mut self,
        name: &'static str,
        view: Option<Layout<2>>,
        access: Access,
    ) -> Result<Matrix> {
        let Some(view) = view else { return Ok(Matrix::zeroed()) };
        self.tensor::<E, 2>(name, &view, self.shape)?;
        let ([tokens, hidden], [stride, _]) = (self.shape, view.strides);
        if tokens < 2 || hidden == 0 {
            return Ok(self.rows::<E>(view.address, 0));
        }
        if access == Access::Write && stride < hidden {
            let problem = format!("has a row stride of {stride}, so its rows of {hidden} overlap");
            return Err(Error::layout(name, problem));
        }
        Ok(self.rows::<E>(view.address, stride))
    }

    fn weights<E>(&mut self, name: &'static str, view: Option<Layout<1>>) -> Result<Matrix> {
        let Some(view) = view else { return Ok(Matrix::zeroed()) };
        self.tensor::<E, 1>(name, &view, [self.shape[1]])?;
        Ok(self.rows::<E>(view.address, 0))
    }

    fn fp8(&mut self, codes: Layout<2>, scale: &Scale<'_>) -> Result<Fp8> {
        let codes = self.matrix::<E4m3>("codes", Some(codes), Access::Write)?;
        let (scaling, view, len) = match scale {
            Scale::Encode(view) => (Scaling::ENCODE, view.layout, 1),
            Scale::Decode(view) => (Scaling::DECODE, view.layout, 1),
            Scale::PerToken(view) => (Scaling::PER_TOKEN, view.layout, self.shape[0]),
        };
        self.tensor::<f32, 1>("scale", &view, [len])?;
        Ok(Fp8 { codes, scale: DevPtr::new(view.address), scaling, padding: 0 })
    }

    fn rows<E>(&mut self, address: u64, stride: usize) -> Matrix {
        let row_bytes = (stride * size_of::<E>()) as u64;
        let widest = (PACK * size_of::<E>()).min(size_of::<Line>()) as u64;
        self.aligned &= (address | row_bytes).is_multiple_of(widest);
        Matrix { base: DevPtr::new(address), row_bytes }
    }

    /// What holds for every argument: its device, its shape, and a dense last axis at a real address.
    fn tensor<E, const N: usize>(
        &self,
        name: &'static str,
        view: &Layout<N>,
        shape: [usize; N],
    ) -> Result<()> {
        self.device.check_owner(name, view.owner)?;
        if view.shape != shape {
            return Err(Error::shape(name, &view.shape, &shape));
        }
        let (address, strides, bytes) = (view.address, view.strides, size_of::<E>());
        let problem = if view.is_empty() {
            return Ok(());
        } else if shape[N - 1] > 1 && strides[N - 1] != 1 {
            format!("has strides {strides:?}, but the last must be 1; make it contiguous")
        } else if address == 0 {
            "is a null pointer".into()
        } else if !address.is_multiple_of(bytes as u64) {
            format!("starts at {address:#x}, which is not a multiple of its element size, {bytes}")
        } else if view.end(bytes).is_none() {
            format!("has strides {strides:?}, which reach beyond the address space")
        } else {
            return Ok(());
        };
        Err(Error::layout(name, problem))
    }
}
