//! Checks the tensors that hold states, and turns them into a kernel's pools.

use warpweld_kernels::recurrent::states::{Pool, StateType, States};
use warpweld_simt::global::DevPtr;

use super::args::{SequenceArgs, StateArgs, StateScaleArgs};
use super::tensors::{
    ALIGNMENT, byte_strides, kernel_count, require_aligned, require_disjoint, strided,
};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::tensor::TensorRef;

/// The tensor that serves one role, with the name of its argument.
pub(crate) type Role<'s, 'a> = Option<(&'static str, &'s TensorRef<'a>)>;

impl<'a> StateArgs<'a> {
    /// The tensors for the initial states, the last states and the checkpoints, in that order.
    #[inline]
    pub(crate) fn roles(&self) -> [Role<'_, 'a>; 3] {
        let pool = self.state_pool.as_ref().map(|pool| ("state_pool", &pool.0));
        [
            self.initial_states.as_ref().map(|states| ("initial_states", states)),
            self.last_states.as_ref().map(|states| ("last_states", &states.0)),
            self.checkpoint_states.as_ref().map(|states| ("checkpoint_states", &states.0)),
        ]
        .map(|role| role.or(pool))
    }

    /// Checks states that may have any strides. Returns the pool and the strides in bytes for the initial
    /// states, the last states and the checkpoints. The first entry of `shape` is ignored.
    pub(crate) fn check_strided<const N: usize>(
        &self,
        operands: &Operands<'_>,
        sequences: &SequenceArgs<'_>,
        dtype: DType,
        mut shape: [usize; N],
    ) -> Result<[(Pool, [u64; N]); 3]> {
        let roles = self.roles();
        if sequences.checkpoints.is_some() && roles[2].is_none() {
            let problem = "have nowhere to go; give `state_pool` or `checkpoint_states`";
            return Err(Error::argument("checkpoints", problem));
        }
        // Without a table of slots, sequence `i` uses slot `i`, so the tensor needs a slot for each.
        let reads_by_index = sequences.slots.is_none();
        let writes_by_index = reads_by_index && sequences.write_slots.is_none();
        let uses = [
            (Access::Read, reads_by_index),
            (Access::Write, writes_by_index),
            (Access::Write, false),
        ];
        let mut pools = [(Pool::ABSENT, [0; N]); 3];
        for (role, (access, by_index)) in uses.into_iter().enumerate() {
            let Some((name, tensor)) = roles[role] else { continue };
            let layout = tensor.layout::<N>(name, dtype)?;
            shape[0] = layout.shape[0].max(if by_index { sequences.count() } else { 0 });
            strided(operands, name, &layout, dtype, shape)?;
            if access == Access::Write {
                require_disjoint(name, &layout)?;
            }
            let (limit, strides) =
                (kernel_count(name, "slots", shape[0])?, byte_strides(&layout, dtype));
            // The slots of a convolution of width 1 may be named, but they hold nothing.
            let slots = if layout.is_empty() { 0 } else { limit };
            let base = DevPtr::new(layout.address);
            pools[role] = (Pool { base, slot_bytes: strides[0], slots, limit }, strides);
        }
        Ok(pools)
    }

    /// Checks pools of `[slots, heads, rows, columns]`, all of one type. If `is_transposed`, the last two
    /// axes change places. Each state is contiguous and aligned, but the slots may lie any distance apart.
    pub(crate) fn check_dense(
        &self,
        operands: &Operands<'_>,
        sequences: &SequenceArgs<'_>,
        scales: &StateScaleArgs<'_>,
        [heads, rows, columns]: [usize; 3],
        is_transposed: bool,
    ) -> Result<States> {
        let (dtype, element) = self.common_type()?;
        let shape =
            if is_transposed { [0, heads, columns, rows] } else { [0, heads, rows, columns] };
        let pools = self.check_strided(operands, sequences, dtype, shape)?;
        for (role, (pool, _)) in self.roles().into_iter().zip(&pools) {
            let Some((name, tensor)) = role else { continue };
            let mut first_slot = tensor.layout::<4>(name, dtype)?;
            first_slot.shape[0] = first_slot.shape[0].min(1);
            first_slot.flat(name)?;
            require_aligned(name, "an address", first_slot.address)?;
            require_aligned(name, "a slot stride", pool.slot_bytes)?;
            if element.has_8_bits() && !columns.is_multiple_of(ALIGNMENT as usize) {
                let problem = format!(
                    "holds {dtype}, which needs a state size that is a multiple of {ALIGNMENT}, not \
                     {columns}; use a wider type"
                );
                return Err(Error::argument(name, problem));
            }
        }
        let [initial, last, checkpoint] = pools.map(|(pool, _)| pool);
        let scales = scales.check(operands, self, element, rows)?;
        Ok(States { initial, last, checkpoint, element, padding: 0, scales })
    }

    /// The type that all the tensors have, or `f32` if there are none.
    fn common_type(&self) -> Result<(DType, StateType)> {
        let mut given = self.roles().into_iter().flatten().map(|(name, it)| (name, it.dtype()));
        let Some((first, dtype)) = given.next() else { return Ok((DType::F32, StateType::F32)) };
        if let Some((name, other)) = given.find(|&(_, other)| other != dtype) {
            return Err(Error::argument(
                name,
                format!("holds {other}, but `{first}` holds {dtype}"),
            ));
        }
        match dtype {
            DType::F32 => Ok((dtype, StateType::F32)),
            DType::Bf16 => Ok((dtype, StateType::BF16)),
            DType::F16 => Ok((dtype, StateType::F16)),
            DType::I8 => Ok((dtype, StateType::INT8)),
            DType::E4m3 => Ok((dtype, StateType::E4M3)),
            _ => Err(dtype
                .unexpected(first, &[DType::F16, DType::Bf16, DType::F32, DType::I8, DType::E4m3])),
        }
    }
}
