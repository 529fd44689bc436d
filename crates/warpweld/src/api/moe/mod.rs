//! The builders of the MoE finalize.

mod experts;
mod finalize;

pub use experts::Experts;
pub use finalize::MoeFinalize;
