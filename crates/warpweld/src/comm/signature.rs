//! The signature of a call: a hash of its arguments. Kernels compare the ranks' signatures, and so
//! detect ranks that have made different calls.

/// The first word of a signature, which keeps calls of different kinds apart.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Barrier,
    AllReduce,
    ReduceScatter,
    AllGather,
    Plan,
    AllReduceMoe,
}

/// Hashes a list of words. Different lists almost never give the same number.
pub(crate) fn digest(words: impl IntoIterator<Item = u64>) -> u32 {
    let mix =
        |mixed: u64, word: u64| (mixed.rotate_left(29) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (words.into_iter().fold(1, mix) >> 32) as u32
}
