//! Times the norms and the activations, all from bf16, beside FlashInfer and torch.compile.

mod case;
mod expected;
mod flashinfer;
mod launch;
mod measure;
mod operands;
mod torch;

pub use case::cases;
pub use measure::{Peers, measure};
