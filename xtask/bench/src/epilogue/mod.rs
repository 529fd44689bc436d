//! Times what else the all-reduce fuses at decode sizes, against warpweld's own plainer calls.

mod case;
mod measure;
mod operands;

pub use case::cases;
pub use measure::measure;
