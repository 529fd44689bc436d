//! The signature of a call, which ranks compare in their handshakes to find that they are out of step.

/// What a signature starts with, so that calls of different kinds never share one.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Barrier,
    AllReduce,
    ReduceScatter,
    AllGather,
    Plan,
}

/// Mixes words so that lists that differ all but never give the same number.
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u32 {
    let mix =
        |mixed: u64, word: u64| (mixed.rotate_left(29) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (words.into_iter().fold(1, mix) >> 32) as u32
}
