//! An engine on cudarc calls warpweld from its own CUDA graph. Read `engine.rs` first.
//!
//! Two ranks run as threads, on two GPUs if there are two. Their results must equal the reference's.

mod bootstrap;
mod engine;

use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use cudarc::driver::{CudaContext, CudaStream};
use warpweld::{Bootstrap, Device, bf16};
use warpweld_reference::{compare, fp8, fused, sample};

use bootstrap::Mesh;
use engine::Engine;

const RANKS: usize = 2;
const TOKENS: usize = 4;
const HIDDEN: usize = 4096;
const LAYERS: usize = 3;
const STEPS: usize = 5;
const EPS: f32 = 1e-6;

/// Runs a few steps on each rank, and fails unless they give the reference's bits.
pub fn run() -> Result<()> {
    // Without a driver, this call returns a clear error before cudarc can panic.
    let gpus = Device::cuda_count()?;
    let streams = (0..RANKS).map(|rank| stream_on(rank % gpus)).collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        let ranks = streams.into_iter().zip(Mesh::connect(RANKS));
        let threads =
            Vec::from_iter(ranks.map(|(stream, mesh)| scope.spawn(|| rank(stream, mesh))));
        // One rank's failure makes the others fail too, so all are shown.
        let mut failures = String::new();
        for (rank, thread) in threads.into_iter().enumerate() {
            if let Err(error) = thread.join().unwrap_or_else(|it| std::panic::resume_unwind(it)) {
                failures += &format!("\nrank {rank}: {error:#}");
            }
        }
        ensure!(failures.is_empty(), "the engine failed:{failures}");
        Ok(())
    })
}

fn stream_on(ordinal: usize) -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(ordinal)?;
    // A stream that is being captured cannot wait for cudarc's events.
    // SAFETY: each slice is used on one stream only, so no event is needed to order its uses.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    // Streams that are first used at the same moment may get one hardware queue.
    stream.clone_dtoh(&stream.alloc_zeros::<u8>(1)?)?;
    Ok(stream)
}

fn rank(stream: Arc<CudaStream>, mesh: Mesh) -> Result<()> {
    let (embedding, gamma) =
        (sample::activations(100, TOKENS * HIDDEN), sample::activations(101, HIDDEN));
    let mut engine = Engine::new(stream, &mesh, &embedding, &gamma)?;
    // Ranks that share a context must not set up while another captures or waits in a kernel.
    mesh.barrier()?;
    engine.capture()?;
    mesh.barrier()?;

    for step in 0..STEPS {
        let partial = |rank| sample::activations((step * RANKS + rank) as u64, TOKENS * HIDDEN);
        let partials: Vec<Vec<bf16>> = (0..RANKS).map(partial).collect();
        let (codes, scales) = engine.step(&partials[mesh.rank()])?;

        let sum = fused::sum(&partials);
        let z = (0..LAYERS).fold(embedding.clone(), |z, _| fused::add_residual(&sum, &z));
        let expected = fp8::quantize_per_token(&fused::rms_norm(&z, &gamma, None, EPS), HIDDEN);
        compare::same_bytes("codes", &codes, &expected.0).map_err(Error::msg)?;
        compare::same_floats("scales", &scales, &expected.1).map_err(Error::msg)?;
    }
    Ok(())
}
