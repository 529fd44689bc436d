//! Times the quantizers, all from bf16, beside TensorRT-LLM and torch.compile.

mod case;
mod measure;
mod operands;
mod tensorrt_llm;
mod torch;

pub use case::cases;
pub use measure::measure;
pub use tensorrt_llm::TensorRtLlm;
