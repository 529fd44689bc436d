//! Where the examples run.

use warpweld::{Device, Error, Result, Simulator};

/// A device for each rank: the GPUs in turn, or the simulator if there is none.
pub fn devices(ranks: usize) -> Result<Vec<Device>> {
    match Device::cuda_count() {
        Ok(count) => {
            let gpus = (0..count.min(ranks)).map(Device::cuda).collect::<Result<Vec<_>>>()?;
            println!("On {} x {}", gpus.len(), gpus[0].info());
            Ok(gpus.iter().cycle().take(ranks).cloned().collect())
        }
        Err(reason @ Error::NoGpu { .. }) => {
            println!("On the CPU simulator ({reason})");
            let simulator = Simulator::new(0)?;
            Ok((0..ranks).map(|_| simulator.device()).collect())
        }
        Err(broken) => Err(broken),
    }
}
