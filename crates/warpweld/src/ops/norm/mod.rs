//! The epilogue on one GPU. It shares its kernels, their heuristics and their launch with the quantizers.

pub(crate) mod args;
pub(crate) mod heads;
mod launch;
pub(crate) mod prepare;
