//! Checks of the tensors that the Mamba-2 calls share.

use bytemuck::Zeroable;
use warpweld_kernels::element::PACK;
use warpweld_kernels::recurrent::tensor::HeadTensor;
use warpweld_simt::global::DevPtr;

use crate::device::Uses;
use crate::ops::check::{Checker, product};
use crate::tensor::Layout;
use crate::{Error, Result};

/// Kernels count tokens, rows, slots and blocks below this.
const LIMIT: usize = (1 << 31) - 1024;
/// States and the stage's dense operands move in accesses of this many bytes.
pub(super) const ALIGNMENT: u64 = 16;

/// A count that a kernel can hold.
pub(super) fn count(argument: &'static str, what: &str, count: usize) -> Result<u32> {
    if count > LIMIT {
        let problem = format!("needs {count} {what}, but the most is {LIMIT}; split the batch");
        return Err(Error::argument(argument, problem));
    }
    Ok(count as u32)
}

/// The sizes of a layer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub tokens: u32,
    pub heads: u32,
    pub channels: u32,
    pub groups: u32,
    pub state_size: u32,
}

impl Sizes {
    /// From the shapes of `x` and `c`.
    pub fn new(x: [usize; 3], [_, groups, state_size]: [usize; 3]) -> Result<Self> {
        let [tokens, heads, channels] = x;
        for (argument, what, size) in
            [("x", "head dimension", channels), ("c", "state size", state_size)]
        {
            if size == 0 || !size.is_multiple_of(PACK) {
                let problem =
                    format!("has a {what} of {size}, which is not a positive multiple of {PACK}");
                return Err(Error::argument(argument, problem));
            }
        }
        if groups == 0 || heads == 0 || !heads.is_multiple_of(groups) {
            let problem =
                format!("has {groups} groups, among which the {heads} heads of `x` do not divide");
            return Err(Error::argument("c", problem));
        }
        count("x", "elements in a state", product(&[heads, channels, state_size]))?;
        Ok(Self {
            tokens: count("x", "tokens", tokens)?,
            heads: heads as u32,
            channels: channels as u32,
            groups: groups as u32,
            state_size: state_size as u32,
        })
    }

    /// The shape of `x`, `y` and `z`.
    pub fn by_head(&self) -> [usize; 3] {
        [self.tokens, self.heads, self.channels].map(|size| size as usize)
    }

    /// The shape of `b` and `c`.
    pub fn by_group(&self) -> [usize; 3] {
        [self.tokens, self.groups, self.state_size].map(|size| size as usize)
    }
}

/// Checks tensors for one call.
#[derive(Clone, Copy)]
pub(super) struct Tensors<'a>(pub &'a Uses);

impl Tensors<'_> {
    /// A tensor with any strides at all.
    pub fn strided<const N: usize>(
        self,
        name: &'static str,
        view: &Layout<N>,
        shape: [usize; N],
        element_bytes: usize,
    ) -> Result<()> {
        if view.end(element_bytes).is_none() {
            let problem =
                format!("has strides {:?}, which reach beyond the address space", view.strides);
            return Err(Error::layout(name, problem));
        }
        let dense = Layout::contiguous(view.address, view.shape, view.owner);
        Checker::new(self.0, shape).tensor(name, &dense, shape, element_bytes)
    }

    /// A contiguous tensor, or null if it is not given.
    pub fn dense<E, const N: usize>(
        self,
        name: &'static str,
        view: Option<Layout<N>>,
        shape: [usize; N],
    ) -> Result<DevPtr<E>> {
        let Some(view) = view else { return Ok(DevPtr::NULL) };
        self.strided(name, &view, shape, size_of::<E>())?;
        Ok(DevPtr::new(view.flat(name)?.address))
    }

    /// An input of 16-bit elements, or a null one if it is not given.
    pub fn heads(
        self,
        name: &'static str,
        view: Option<Layout<3>>,
        shape: [usize; 3],
    ) -> Result<HeadTensor> {
        let Some(view) = view else { return Ok(HeadTensor::zeroed()) };
        Checker::new(self.0, shape).tensor(name, &view, shape, 2)?;
        let [token_bytes, head_bytes, _] = byte_strides(&view, 2);
        Ok(HeadTensor { base: DevPtr::new(view.address), token_bytes, head_bytes })
    }

    /// An output of 16-bit elements.
    pub fn output(
        self,
        name: &'static str,
        view: Layout<3>,
        shape: [usize; 3],
    ) -> Result<HeadTensor> {
        let heads = self.heads(name, Some(view), shape)?;
        apart(name, &view).map(|()| heads)
    }
}

/// Strides in bytes, of a tensor that has been checked. An axis with no second element has none.
pub(super) fn byte_strides<const N: usize>(view: &Layout<N>, element_bytes: usize) -> [u64; N] {
    let counts = |axis: usize| view.shape[axis] > 1 && !view.is_empty();
    std::array::from_fn(
        |axis| if counts(axis) { (view.strides[axis] * element_bytes) as u64 } else { 0 },
    )
}

/// Refuses an output whose elements overlap.
pub(super) fn apart<const N: usize>(name: &'static str, view: &Layout<N>) -> Result<()> {
    let mut axes: [_; N] = std::array::from_fn(|axis| (view.strides[axis], view.shape[axis]));
    axes.sort_unstable();
    let mut covered = 1usize;
    for (stride, length) in axes.into_iter().filter(|&(_, length)| length > 1 && !view.is_empty()) {
        if stride < covered {
            let (shape, strides) = (view.shape, view.strides);
            return Err(Error::layout(
                name,
                format!("has shape {shape:?} and strides {strides:?}, which overlap"),
            ));
        }
        covered = covered.saturating_add(stride.saturating_mul(length - 1));
    }
    Ok(())
}

/// Refuses an address, or a distance in bytes, that is not a multiple of [`ALIGNMENT`].
pub(super) fn aligned(name: &'static str, what: &str, bytes: u64) -> Result<()> {
    if !bytes.is_multiple_of(ALIGNMENT) {
        return Err(Error::layout(
            name,
            format!("has {what} of {bytes:#x}, which is not a multiple of {ALIGNMENT} bytes"),
        ));
    }
    Ok(())
}

/// Whether every row of a tensor starts at a multiple of `bytes`.
pub(super) fn rows_aligned(tensor: &HeadTensor, bytes: u64) -> bool {
    (tensor.base.address() | tensor.token_bytes | tensor.head_bytes).is_multiple_of(bytes)
}
