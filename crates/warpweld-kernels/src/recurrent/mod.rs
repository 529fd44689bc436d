//! What the kernels of any recurrent layer need around their own arithmetic: packed sequences, state
//! pools and the checks of their slots, speculation, deferred states, stochastic
//! rounding, and for a chunked scan its scheduler, its decays and its ring of pipeline stages.

pub(crate) mod decays;
pub mod deferred;
pub(crate) mod dither;
pub(crate) mod eight_bits;
pub mod errors;
pub mod floats;
pub mod lane;
pub(crate) mod lane_codes;
pub(crate) mod lane_state;
pub(crate) mod math;
pub mod pipeline;
pub mod prefetch;
pub mod ring;
pub(crate) mod scheduler;
pub mod sequences;
mod slots;
mod speculation;
pub(crate) mod state_rows;
pub mod states;
pub(crate) mod storage;
pub mod tensor;
pub mod tiling;
