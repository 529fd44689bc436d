//! The flags that say how ranks exchange their addends.

use anyhow::{Result, ensure};
use bytemuck::Pod;
use clap::ValueEnum;
use warpweld::{
    Accumulation, Algorithm, Bootstrap, Buffer, Device, Element, Group, GroupOptions, Stream,
    Transport,
};

use crate::devices::options::{DeviceOptions, Devices};

#[derive(clap::Args)]
pub struct Route {
    /// Every choice gives the same bits, except under `--transport multicast`.
    #[arg(long, value_enum, default_value_t = AlgorithmName::Auto)]
    algorithm: AlgorithmName,
    /// `multicast` also lets the switch do the sums, in no promised order.
    #[arg(long, value_enum, default_value_t = TransportName::Auto)]
    transport: TransportName,
    /// Puts the input and the outputs in symmetric buffers.
    #[arg(long)]
    symmetric: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum AlgorithmName {
    Auto,
    OneShot,
    TwoShot,
    TwoShotPull,
    LamportOneShot,
    LamportTwoShot,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TransportName {
    Auto,
    P2p,
    Multicast,
}

impl TransportName {
    pub fn apply(self, options: GroupOptions) -> GroupOptions {
        match self {
            Self::Auto => options,
            Self::P2p => options.transport(Transport::PeerToPeer),
            Self::Multicast => {
                options.transport(Transport::Multicast).load_reduce(Accumulation::F32)
            }
        }
    }
}

impl Route {
    pub fn algorithm(&self) -> Algorithm {
        match self.algorithm {
            AlgorithmName::Auto => Algorithm::Auto,
            AlgorithmName::OneShot => Algorithm::OneShot,
            AlgorithmName::TwoShot => Algorithm::TwoShot,
            AlgorithmName::TwoShotPull => Algorithm::TwoShotPull,
            AlgorithmName::LamportOneShot => Algorithm::LamportOneShot,
            AlgorithmName::LamportTwoShot => Algorithm::LamportTwoShot,
        }
    }

    pub fn devices(&self, choice: &DeviceOptions) -> Result<Devices> {
        let multicast = self.transport == TransportName::Multicast;
        ensure!(
            !multicast || self.algorithm != AlgorithmName::TwoShotPull,
            "`--algorithm two-shot-pull` is only peer to peer, and cannot have `--transport multicast`"
        );
        choice.resolve_with(multicast)
    }

    /// A group that takes this route with messages of up to this shape.
    pub fn options<T: Element>(&self, [tokens, hidden]: [usize; 2]) -> GroupOptions {
        let mut options = GroupOptions::new::<T>(tokens, hidden);
        if matches!(self.algorithm(), Algorithm::LamportOneShot | Algorithm::LamportTwoShot) {
            options = options.one_shot_limit(usize::MAX);
        }
        self.transport.apply(options)
    }

    /// An input or an output that holds `values`. All ranks call this together.
    pub fn operand<T: Pod>(
        &self,
        (device, group, bootstrap): (&Device, &mut Group, &dyn Bootstrap),
        stream: &Stream,
        values: &[T],
    ) -> Result<Buffer<T>> {
        if !self.symmetric {
            return Ok(device.upload(values)?);
        }
        let mut buffer = group.symmetric_zeros(bootstrap, values.len())?;
        buffer.write(stream, values)?;
        Ok(buffer)
    }
}
