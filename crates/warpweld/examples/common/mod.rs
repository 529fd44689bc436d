//! Chooses the devices on which the examples run.

use warpweld::{Device, Error, Result, Simulator};

/// Opens a device for each rank. The ranks take the GPUs round-robin, or the simulator if there is no GPU.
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
