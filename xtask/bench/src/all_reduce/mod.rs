//! Times the all-reduce at decode sizes, with a stream for each rank, beside FlashInfer.

mod case;
mod flashinfer;
mod measure;
mod operands;

pub use case::cases;
pub use flashinfer::FlashInfer;
pub use measure::measure;
