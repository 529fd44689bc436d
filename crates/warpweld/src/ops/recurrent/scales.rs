//! Checks the scales of states of 8 bits, and turns them into a kernel's pools.

use warpweld_kernels::recurrent::states::{Pool, StateType};
use warpweld_simt::global::DevPtr;

use super::args::{StateArgs, StateScaleArgs};
use super::tensors::{byte_strides, require_disjoint};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::tensor::{TensorMut, TensorRef};

fn shared<'s, 'a>(tensor: &'s Option<TensorMut<'a>>) -> Option<&'s TensorRef<'a>> {
    tensor.as_ref().map(|tensor| &tensor.0)
}

impl StateScaleArgs<'_> {
    /// Returns the pools of scales for the initial states, the last states and the checkpoints. `states`
    /// have been checked, hold `element`, and have this many `rows` in each head.
    #[inline]
    pub(super) fn check(
        &self,
        operands: &Operands<'_>,
        states: &StateArgs<'_>,
        element: StateType,
        rows: usize,
    ) -> Result<[Pool; 3]> {
        let check = |names, states: Option<&TensorRef<'_>>, scales, access| match (
            states.filter(|_| element.has_8_bits()),
            scales,
        ) {
            (None, None) => Ok(None),
            (states, scales) => {
                pool_of_scales(operands, names, states, scales, rows, access).map(Some)
            }
        };
        let written =
            |names, states, scales| check(names, shared(states), shared(scales), Access::Write);
        let pool = written(["state_pool", "state_scales"], &states.state_pool, &self.state_scales)?;
        let (initial, initial_scales) =
            (states.initial_states.as_ref(), self.initial_scales.as_ref());
        let roles = [
            check(["initial_states", "initial_scales"], initial, initial_scales, Access::Read)?,
            written(["last_states", "last_scales"], &states.last_states, &self.last_scales)?,
            written(
                ["checkpoint_states", "checkpoint_scales"],
                &states.checkpoint_states,
                &self.checkpoint_scales,
            )?,
        ];
        Ok(roles.map(|role| role.or(pool).unwrap_or(Pool::ABSENT)))
    }
}

/// Checks one tensor of scales against its states, which are `None` unless they have 8 bits.
fn pool_of_scales(
    operands: &Operands<'_>,
    [states_name, name]: [&'static str; 2],
    states: Option<&TensorRef<'_>>,
    scales: Option<&TensorRef<'_>>,
    rows: usize,
    access: Access,
) -> Result<Pool> {
    let Some(states) = states else {
        let problem = format!("needs `{states_name}` of i8 or e4m3; leave it out for other states");
        return Err(Error::argument(name, problem));
    };
    let Some(scales) = scales else {
        let problem = format!("holds {}, so it needs `{name}` too", states.dtype());
        return Err(Error::argument(states_name, problem));
    };
    let [slots, heads, _, _] = states.layout(states_name, states.dtype())?.shape;
    operands.tensor(name, scales, DType::F32, &[slots, heads, rows])?;
    let mut layout = scales.layout::<3>(name, DType::F32)?;
    if access == Access::Write {
        require_disjoint(name, &layout)?;
    }
    let slot_bytes = byte_strides(&layout, DType::F32)[0];
    layout.shape[0] = slots.min(1);
    let base = DevPtr::new(layout.flat(name)?.address);
    Ok(Pool { base, slot_bytes, slots: slots as u32, limit: slots as u32 })
}
