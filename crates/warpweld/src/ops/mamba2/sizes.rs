//! Reads the sizes of a Mamba-2 layer from its tensors, and checks them.

use warpweld_kernels::element::PACK;

use crate::dtype::ElementType;
use crate::error::{Error, Result};
use crate::ops::recurrent::tensors::kernel_count;
use crate::tensor::{TensorRef, product};

/// The sizes of a layer and of its batch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub tokens: u32,
    pub heads: u32,
    /// The head dimension, P.
    pub channels: u32,
    pub groups: u32,
    /// The state size, N.
    pub state_size: u32,
}

impl Sizes {
    /// Also checks that `x` and `c` have three axes, and the same float type.
    #[inline]
    pub fn of(x: &TensorRef<'_>, c: &TensorRef<'_>) -> Result<Self> {
        let dtype = ElementType::of("x", x.dtype())?.dtype();
        Self::new(x.layout("x", dtype)?.shape, c.layout("c", dtype)?.shape)
    }

    /// Takes the shapes of `x` and `c`.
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
        kernel_count("x", "elements in a state", product(&[heads, channels, state_size]))?;
        Ok(Self {
            tokens: kernel_count("x", "tokens", tokens)?,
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
