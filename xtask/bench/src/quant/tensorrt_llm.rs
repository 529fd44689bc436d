//! TensorRT-LLM's quantizers, through the C function in tensorrt_llm.cu.

use std::ffi::c_void;
use std::path::Path;

use anyhow::{Result, ensure};
use warpweld::{Format, Stream};

use super::case::{Case, Work};
use crate::peer_library;

pub const NAME: &str = "TensorRT-LLM, from FlashInfer 0.6.8.post1";

/// The arguments of the C function. It matches `Call` in tensorrt_llm.cu.
#[repr(C)]
struct Call {
    input: u64,
    codes: u64,
    scales: u64,
    stream: *mut c_void,
    rows: usize,
    columns: usize,
    fp8: u32,
    per_token: u32,
}

pub struct TensorRtLlm {
    quantize: unsafe extern "C" fn(&Call) -> i32,
}

/// Whether TensorRT-LLM has a kernel for the case. Its other quantizers are empty before Blackwell.
pub(super) fn supports(case: Case) -> bool {
    let known = matches!(case.format, Format::Int8 | Format::Int8PerToken | Format::Fp8PerToken);
    known && case.work == Work::Quantize
}

impl TensorRtLlm {
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        // SAFETY: the library is built from tensorrt_llm.cu, whose function has this signature.
        let entry =
            unsafe { peer_library::function(folder, "tensorrt_llm", "tensorrt_llm_quantize") }?;
        Ok(entry.map(|quantize| Self { quantize }))
    }

    /// # Safety
    /// The addresses are those of the values, codes and scales of this shape, which outlive the kernel.
    pub unsafe fn launch(
        &self,
        format: Format,
        [rows, columns]: [usize; 2],
        [input, codes, scales]: [u64; 3],
        stream: &Stream,
    ) -> Result<()> {
        let (fp8, per_token) =
            ((format == Format::Fp8PerToken).into(), (format != Format::Int8).into());
        let call =
            Call { input, codes, scales, stream: stream.as_raw(), rows, columns, fp8, per_token };
        // SAFETY: the caller keeps the three buffers alive, and they have those sizes.
        let status = unsafe { (self.quantize)(&call) };
        ensure!(status == 0, "TensorRT-LLM's launch failed with CUDA error {status}");
        Ok(())
    }
}
