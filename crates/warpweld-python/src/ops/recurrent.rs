//! What the operators of every recurrence do with the arguments that they share.

/// Fills the shared fields of `args` from those of `given`, and launches. `tokens` are the leading axes of the
/// activations, and `scales` names the field of `given` that has the states' scales.
macro_rules! launch_recurrence {
    ($call:ident, $args:ident, $given:ident.$scales:ident, $tokens:ident, takes_scratch: $takes_scratch:expr) => {{
        if let &[sequences, _] = $tokens {
            $args.sequences.bounds = warpweld::untyped::SequenceBounds::Equal(sequences);
        }
        $given.sequences.fill(&mut $args.sequences, &mut $args.states)?;
        $args.scales = $given.$scales.args();
        $args.state_ring = $given.state_ring.map($crate::tensor::Output::get);
        $args.split = $given.split.unwrap_or(true);
        $args.dependent_launch = $given.dependent_launch.unwrap_or(true);
        if $takes_scratch
            && let bytes @ 1.. = $args.scratch_bytes().map_err($crate::error::raise)?
        {
            $args.scratch = Some($call.scratch(bytes)?);
        }
        $call.launch(|device, stream| $args.launch(device, stream))
    }};
}

pub(super) use launch_recurrence;
