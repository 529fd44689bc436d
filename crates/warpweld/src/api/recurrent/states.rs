//! The types of states, and the methods by which a builder takes them.

use crate::dtype::{E4m3, Element, Scalar};

/// A type in which states are stored: an [`Element`], or `i8` or [`E4m3`] with
/// [a scale for each row](crate::Scan::state_scales).
pub trait StateElement: Scalar {}

impl<T: Element> StateElement for T {}
impl StateElement for i8 {}
impl StateElement for E4m3 {}

/// Defines the methods that set the [shared fields](crate::ops::recurrent::fields) of `self.args`, but for `scratch`.
///
/// `shape` and `scales` end the documentation's sentences about shapes, and `ring` names the methods of `Device`
/// that size and flush one. `read` and `written` are the types that confirm the layout of a view of `S`, and
/// `unwrap` takes the arguments and such a value to the view.
macro_rules! state_methods {
    (
        shape: $shape:literal, scales: $scales:literal, ring: [$sizer:literal, $flush:literal],
        read: $read:ty, written: $written:ty, unwrap: $unwrap:expr,
    ) => {
        /// Divides the tokens into sequences, and names their slots.
        #[inline]
        pub fn sequences(mut self, sequences: Sequences<'a>) -> Self {
            self.args.sequences = sequences.into();
            self
        }

        /// Updates states in place in a pool, which also receives the checkpoints. Its shape is
        #[doc = concat!($shape, ".")]
        ///
        /// All states of a call have one type, which need not be `T`. Each state is contiguous and aligned to 16
        /// bytes, but the slots may lie any distance apart. States of 16 or 8 bits are rounded stochastically, so
        /// that they keep decaying. The same inputs still give the same bits. States of 8 bits also need
        /// [`state_scales`](Self::state_scales).
        ///
        /// [`initial_states`](Self::initial_states), [`last_states`](Self::last_states) and
        /// [`checkpoint_states`](Self::checkpoint_states) each take over one of the pool's three roles.
        #[doc(alias = "ssm_state")]
        #[inline]
        pub fn state_pool<S: StateElement>(mut self, pool: $written) -> Self {
            self.args.states.state_pool = Some(($unwrap)(&mut self.args, pool).into());
            self
        }

        /// Reads the initial states from this tensor. A pool that is passed only here is left unchanged.
        #[inline]
        pub fn initial_states<S: StateElement>(mut self, states: $read) -> Self {
            self.args.states.initial_states = Some(($unwrap)(&mut self.args, states).into());
            self
        }

        /// Writes the last states to this tensor. The last state of an empty sequence is its initial state.
        #[doc(alias = "final_states")]
        #[inline]
        pub fn last_states<S: StateElement>(mut self, states: $written) -> Self {
            self.args.states.last_states = Some(($unwrap)(&mut self.args, states).into());
            self
        }

        /// Writes the [checkpoints](Sequences::checkpoints) to this tensor.
        #[inline]
        pub fn checkpoint_states<S: StateElement>(mut self, states: $written) -> Self {
            self.args.states.checkpoint_states = Some(($unwrap)(&mut self.args, states).into());
            self
        }

        /// Gives a [`state_pool`](Self::state_pool) of `i8` or [`E4m3`](crate::E4m3) its scales,
        #[doc = $scales]
        ///
        /// An element of a state is its code times the scale of its row. Each store chooses the row's scale anew,
        /// and makes it NaN if the row is not finite. The scales of one slot are contiguous.
        #[doc(alias = "state_scale")]
        #[inline]
        pub fn state_scales(mut self, scales: ViewMut<'a, DecodeScale, 3>) -> Self {
            self.args.scales.state_scales = Some(scales.into());
            self
        }

        /// The [scales](Self::state_scales) of [`initial_states`](Self::initial_states).
        #[inline]
        pub fn initial_scales(mut self, scales: View<'a, DecodeScale, 3>) -> Self {
            self.args.scales.initial_scales = Some(scales.into());
            self
        }

        /// The [scales](Self::state_scales) of [`last_states`](Self::last_states).
        #[inline]
        pub fn last_scales(mut self, scales: ViewMut<'a, DecodeScale, 3>) -> Self {
            self.args.scales.last_scales = Some(scales.into());
            self
        }

        /// The [scales](Self::state_scales) of [`checkpoint_states`](Self::checkpoint_states).
        #[inline]
        pub fn checkpoint_scales(mut self, scales: ViewMut<'a, DecodeScale, 3>) -> Self {
            self.args.scales.checkpoint_scales = Some(scales.into());
            self
        }

        /// Defers the writes to the [`state_pool`](Self::state_pool). A decode step then keeps its inputs in this
        /// ring, and writes a state only once in 16 tokens, which nearly halves its memory traffic.
        ///
        #[doc = concat!("The ring is `[slots, bytes]`, with at least [`Device::", $sizer, "`] for each slot of the pool.")]
        /// Each slot's ring is aligned to 16 bytes, and need not be initialised. The activations have 16 bits, and the
        /// states have a float type.
        ///
        /// A state that has tokens in its ring holds NaN in a few elements, so give the ring to every call that
        #[doc = concat!("reads the pool, or [flush](Device::", $flush, ") it.")]
        /// A call on prompts first flushes the slots that it starts from. Whatever overwrites a whole state also
        /// empties its ring.
        #[doc(alias("replayssm", "deferred_state"))]
        #[inline]
        pub fn state_ring(mut self, ring: ViewMut<'a, u8, 2>) -> Self {
            self.args.state_ring = Some(ring.into());
            self
        }

        /// Whether a prefill spreads a long sequence of few heads over more SMs, as is the default.
        ///
        /// Without splitting, it needs less scratch or none, and can be faster for a batch that fills the GPU anyway. The
        /// two settings may round differently. If you choose between them by the batch, a sequence's bits will depend
        /// on the other sequences in its batch.
        #[inline]
        pub fn split(mut self, split: bool) -> Self {
            self.args.split = split;
            self
        }

        $crate::api::pdl::dependent_launch_method!();
    };
}

pub(crate) use state_methods;
