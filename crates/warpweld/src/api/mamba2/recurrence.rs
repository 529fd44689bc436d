//! The methods that the builders of the scan and of the whole mixer share.

/// Defines the methods that set the recurrence's options and states in `self.args`.
macro_rules! recurrence_methods {
    () => {
        /// Adds one number for each head to `dt`, before its softplus.
        #[inline]
        pub fn dt_bias<W: Element>(mut self, bias: View<'a, W, 1>) -> Self {
            self.args.dt_bias = Some(bias.into());
            self
        }

        /// Clamps `dt` after its softplus. The limits default to 0 and infinity, in the decode step too. Only
        /// the decode step takes negative ones.
        #[inline]
        pub fn dt_limits(mut self, min: f32, max: f32) -> Self {
            self.args.dt_limits = [min, max];
            self
        }

        $crate::api::recurrent::state_methods! {
            shape: "`[slots, heads, P, N]`",
            scales: "`[slots, heads, P]`. N must then be a multiple of 16.",
            ring: ["state_ring_bytes", "flush_states"],
            read: PByN<View<'a, S, 4>>,
            written: PByN<ViewMut<'a, S, 4>>,
            unwrap: |_, PByN(states)| states,
        }
    };
}

pub(crate) use recurrence_methods;
