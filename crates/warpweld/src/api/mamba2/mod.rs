//! The builders of Mamba-2's operations.

pub use crate::ops::mamba2::{
    ChunkInputs, ChunkScan, Conv1d, GatedNorm, NByP, PByN, Scan, Sequences,
};
