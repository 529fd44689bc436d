//! Times Mamba-2, all in bf16, beside mamba_ssm.

mod case;
mod conv;
mod data;
mod mamba_ssm;
mod measure;
mod recurrence;
mod stage;

pub use case::cases;
pub use measure::measure;
