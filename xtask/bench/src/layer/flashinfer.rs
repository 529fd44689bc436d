//! FlashInfer's norms and activations, through the C function in flashinfer_layer.cu.

use std::ffi::c_void;
use std::path::Path;

use anyhow::{Result, ensure};
use warpweld::{Activation, Device, Format, Stream};

use super::case::{Case, Operation};
use super::operands::{Addresses, EPS};
use crate::peer_library;
use crate::quant::TensorRtLlm;

pub const NAME: &str = "FlashInfer 0.7.8.post1";

/// It matches `Kernel` in flashinfer_layer.cu.
#[derive(Clone, Copy)]
#[repr(C)]
enum Kernel {
    Rms,
    AddRms,
    AddRmsToGroups,
    Gemma,
    AddGemma,
    Layer,
    Heads,
    SwiGlu,
    GeGlu,
}

/// The arguments of the C function. It matches `Call` in flashinfer_layer.cu.
#[repr(C)]
struct Call {
    input: u64,
    residual: u64,
    gamma: u64,
    beta: u64,
    output: u64,
    codes: u64,
    scales: u64,
    stream: *mut c_void,
    eps: f32,
    rows: u32,
    heads: u32,
    columns: u32,
    stride: u32,
    multiprocessors: u32,
    dependent: u32,
}

pub struct FlashInfer<'a> {
    launch: unsafe extern "C" fn(Kernel, &Call) -> i32,
    /// It has the quantizer that follows a kernel, for FP8 with a scale for each token.
    tensorrt_llm: Option<&'a TensorRtLlm>,
    multiprocessors: u32,
}

impl<'a> FlashInfer<'a> {
    pub fn load(
        folder: &Path,
        tensorrt_llm: Option<&'a TensorRtLlm>,
        device: &Device,
    ) -> Result<Option<Self>> {
        // SAFETY: the library is built from flashinfer_layer.cu, whose function has this signature.
        let entry =
            unsafe { peer_library::function(folder, "flashinfer_layer", "flashinfer_layer") }?;
        let multiprocessors = device.info().multiprocessors;
        Ok(entry.map(|launch| Self { launch, tensorrt_llm, multiprocessors }))
    }

    pub fn supports(&self, case: Case) -> bool {
        !self.kernels(case).is_empty()
    }

    /// The kernels that run one after another. FlashInfer's FP4 quantizers are empty before Blackwell.
    fn kernels(&self, case: Case) -> &'static [Kernel] {
        match (case.operation, case.format) {
            (Operation::AddRms, Some(Format::Fp8PerGroup)) if case.shape[2].is_multiple_of(256) => {
                &[Kernel::AddRmsToGroups]
            }
            (_, Some(Format::Fp8PerGroup | Format::Nvfp4)) => &[],
            (_, Some(_)) if self.tensorrt_llm.is_none() => &[],
            (Operation::Rms, _) => &[Kernel::Rms],
            (Operation::AddRms, _) => &[Kernel::AddRms],
            (Operation::Gemma, _) => &[Kernel::Gemma],
            (Operation::Sandwich, _) => &[Kernel::Gemma, Kernel::AddGemma],
            (Operation::LayerNorm, _) => &[Kernel::Layer],
            (Operation::HeadNorm { .. }, _) => &[Kernel::Heads],
            (Operation::Activation(Activation::SwiGlu), _) => &[Kernel::SwiGlu],
            (Operation::Activation(Activation::GeGluTanh), _) => &[Kernel::GeGlu],
            (Operation::Activation(_), _) => &[],
        }
    }

    /// `dependent` asks for PDL.
    ///
    /// # Safety
    /// The addresses are those of buffers that are large enough for the case, and outlive the kernels.
    pub unsafe fn launch(
        &self,
        case: Case,
        at: Addresses,
        dependent: bool,
        stream: &Stream,
    ) -> Result<()> {
        let [rows, heads, columns] = case.shape.map(|size| size as u32);
        for &kernel in self.kernels(case) {
            let is_first_of_sandwich = case.has_residual() && matches!(kernel, Kernel::Gemma);
            let call = Call {
                input: at.x,
                residual: at.residual,
                gamma: if is_first_of_sandwich { at.beta } else { at.gamma },
                beta: at.beta,
                output: at.y,
                codes: at.codes,
                scales: at.scales,
                stream: stream.as_raw(),
                eps: EPS,
                rows,
                heads,
                columns,
                stride: case.stride() as u32,
                multiprocessors: self.multiprocessors,
                dependent: dependent.into(),
            };
            // SAFETY: the caller vouches for the addresses in `call`.
            let status = unsafe { (self.launch)(kernel, &call) };
            ensure!(status == 0, "FlashInfer's launch failed with CUDA error {status}");
        }
        match (case.format, self.tensorrt_llm) {
            // SAFETY: the caller vouches for the addresses.
            (Some(format @ Format::Fp8PerToken), Some(quantizer)) => unsafe {
                quantizer.launch(format, case.matrix(), [at.y, at.codes, at.scales], stream)
            },
            _ => Ok(()),
        }
    }
}
