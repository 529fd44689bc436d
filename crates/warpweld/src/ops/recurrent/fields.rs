//! The fields and the constructors that the arguments of every recurrence have.

/// Defines a struct of arguments with its own fields and then the shared ones, and its two constructors.
///
/// The constructors take the `required` fields, of which the first counts the tokens. `step` names the one for
/// decoding.
macro_rules! recurrent_args {
    (
        $(#[$doc:meta])*
        pub struct $name:ident<$a:lifetime>;
        step: $step:ident;
        required { $($(#[$required_doc:meta])* $required:ident: $required_type:ty,)* }
        optional { $($(#[$optional_doc:meta])* $vis:vis $optional:ident: $optional_type:ty = $default:expr,)* }
    ) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct $name<$a> {
            $($(#[$required_doc])* pub $required: $required_type,)*
            $($(#[$optional_doc])* $vis $optional: $optional_type,)*
            /// Which kernel runs the recurrence.
            pub mode: ScanMode,
            /// The sequences and their slots.
            pub sequences: SequenceArgs<$a>,
            /// The recurrence's states, all of one type: `f32`, `f16`, `bf16`, `i8` or `e4m3`. Each state is
            /// contiguous and aligned to 16 bytes.
            pub states: StateArgs<$a>,
            /// The scales of states of 8 bits, with one for each channel of each head. Such states need an N, or
            /// in the delta rule a K, that is a multiple of 16.
            pub scales: StateScaleArgs<$a>,
            /// The [ring](crate::Scan::state_ring) that defers the writes to the pool of `states`:
            /// `[slots, bytes]` of `u8`.
            pub state_ring: Option<TensorMut<$a>>,
            /// The workspace: a vector of at least [`scratch_bytes`](Self::scratch_bytes) of `u8`, aligned to 16
            /// bytes.
            pub scratch: Option<TensorMut<$a>>,
            /// Whether a long sequence of few heads is [split](crate::Scan::split) over more CTAs. The default is
            /// `true`.
            pub split: bool,
            /// Whether to launch with programmatic dependent launch (PDL). The default is `true`.
            pub dependent_launch: bool,
        }

        impl<$a> $name<$a> {
            /// Describes the prefill of one sequence, which starts from zeros.
            #[inline]
            pub fn new($($required: $required_type),*) -> Self {
                Self {
                    $($required,)*
                    $($optional: $default,)*
                    mode: ScanMode::Prefill,
                    sequences: SequenceArgs::new(SequenceBounds::Equal(1)),
                    states: StateArgs::default(),
                    scales: StateScaleArgs::default(),
                    state_ring: None,
                    scratch: None,
                    split: true,
                    dependent_launch: true,
                }
            }

            /// Describes a decode step in which each token is a sequence of its own.
            #[inline]
            pub fn $step($($required: $required_type),*) -> Self {
                let tokens = ($(&$required,)*).0.shape().first().copied().unwrap_or(0);
                let mut args = Self::new($($required),*);
                (args.mode, args.sequences.bounds) = (ScanMode::Decode, SequenceBounds::Equal(tokens));
                args
            }
        }
    };
}

pub(crate) use recurrent_args;
