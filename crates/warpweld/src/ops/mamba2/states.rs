//! The tensors that hold states.

use warpweld_kernels::recurrent::states::Pool;
use warpweld_simt::global::DevPtr;

use super::Sequences;
use super::tensors::{Tensors, apart, byte_strides, count};
use crate::dtype::ElementType;
use crate::tensor::Layout;
use crate::{Error, Result};

/// Says that a view's states are `[.., heads, P, N]`, as mamba_ssm and vLLM keep them.
#[derive(Clone, Copy, Debug)]
pub struct PByN<V>(pub V);

/// Says that a view's states are `[.., heads, N, P]`, as TensorRT-LLM keeps them.
#[derive(Clone, Copy, Debug)]
pub struct NByP<V>(pub V);

/// A tensor of states that a call was given. Its first axis counts slots.
#[derive(Clone, Copy, Debug)]
pub(super) struct Given<const N: usize> {
    pub name: &'static str,
    pub layout: Layout<N>,
    pub element: ElementType,
}

/// What a call reads states from, and writes them to.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StateTensors<const N: usize> {
    pub pool: Option<Given<N>>,
    pub initial: Option<Given<N>>,
    pub last: Option<Given<N>>,
    pub checkpoint: Option<Given<N>>,
}

impl<const N: usize> StateTensors<N> {
    /// The tensors of starting states, last states and checkpoints. The pool stands in for any of them.
    pub fn roles(&self) -> [Option<Given<N>>; 3] {
        [self.initial, self.last, self.checkpoint].map(|given| given.or(self.pool))
    }

    /// The pools of the three [roles](Self::roles). `shape` is a tensor's, but for its first axis.
    pub fn check(
        &self,
        tensors: Tensors,
        sequences: &Sequences,
        mut shape: [usize; N],
    ) -> Result<[Pool; 3]> {
        let (roles, [reads_by_index, writes_by_index]) = (self.roles(), sequences.indexes());
        if sequences.has_checkpoints() && roles[2].is_none() {
            let problem = "have nowhere to go; give `state_pool` or `checkpoint_states`";
            return Err(Error::argument("checkpoints", problem));
        }
        let mut pools = [Pool::ABSENT; 3];
        for (role, by_index) in [reads_by_index, writes_by_index, false].into_iter().enumerate() {
            let Some(Given { name, layout, element }) = roles[role] else { continue };
            shape[0] = layout.shape[0].max(if by_index { sequences.count() } else { 0 });
            tensors.strided(name, &layout, shape, element.bytes())?;
            if role > 0 {
                apart(name, &layout)?;
            }
            // A filter of width 1 has slots that hold nothing.
            let limit = count(name, "slots", shape[0])?;
            pools[role] = Pool {
                base: DevPtr::new(layout.address),
                slot_bytes: byte_strides(&layout, element.bytes())[0],
                slots: if layout.is_empty() { 0 } else { limit },
                limit,
            };
        }
        Ok(pools)
    }
}
