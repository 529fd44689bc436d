//! MSCCL++ execution plans, which describe a collective as data.
//!
//! A [`Plan`] is loaded from a file or written with a [`Builder`], and is proved not to hang or
//! race. All ranks of a group make an [`Executor`] from a set of plans, and call it with
//! [`Group::execute`](crate::Group::execute).
//!
//! ```
//! use warpweld::plan::{Builder, ExecutorOptions, Plan};
//! use warpweld::{Group, GroupOptions, Simulator, ThreadBootstrap};
//!
//! let (simulator, plans) = (Simulator::new(0)?, [Plan::new(Builder::all_reduce_packets(2, 1))?]);
//! let sums = ThreadBootstrap::run(2, |bootstrap| {
//!     let device = simulator.device();
//!     let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(1, 1))?;
//!     let mut executor = group.executor(&bootstrap, &plans, &ExecutorOptions::new(1 << 20))?;
//!     let (stream, mut x) = (device.stream()?, device.upload(&[1, 2, 3])?);
//!     group.execute_in_place(&mut executor, x.view_mut([3])?).launch(&stream)?;
//!     group.synchronize(&stream)?;
//!     x.read(&stream)
//! })?;
//! assert_eq!(sums[1].clone()?, [2, 4, 6]);
//! # Ok::<(), warpweld::Error>(())
//! ```

mod execution;

pub use crate::ops::executor::{Executor, ExecutorOptions, Packet, Plan};
pub use execution::{Execution, Reducible};
pub use warpweld_plan::{
    Additions, Block, Builder, Chunks, Collective, ErrorKind as Flaw, Reduction, SizeLimit,
};
