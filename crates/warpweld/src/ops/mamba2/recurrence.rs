//! The arguments that the scan and the whole mixer share.

/// [`recurrent_args`](crate::ops::recurrent::fields::recurrent_args) with the options of Mamba-2's recurrence.
macro_rules! recurrence_args {
    ($(#[$doc:meta])* pub struct $name:ident<$a:lifetime>; required $required:tt optional { $($optional:tt)* }) => {
        $crate::ops::recurrent::fields::recurrent_args! {
            $(#[$doc])*
            ///
            /// The states are `[slots, heads, P, N]`. If the activations are `f32`, or `dt` has another type than
            /// they, a prefill runs token by token, which is far slower.
            pub struct $name<$a>;
            step: decode_step;
            required $required
            optional {
                $($optional)*
                /// The bias of `dt`, `[heads]`.
                pub dt_bias: Option<TensorRef<$a>> = None,
                /// The range that `dt` is clamped to after its softplus. The default is 0 to infinity.
                pub dt_limits: [f32; 2] = [0.0, f32::INFINITY],
                /// The weight of the skip connection `D x`: `[heads]` or `[heads, P]`.
                pub d: Option<TensorRef<$a>> = None,
            }
        }
    };
}

pub(crate) use recurrence_args;
