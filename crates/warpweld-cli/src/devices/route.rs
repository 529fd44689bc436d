//! The flags that say how ranks exchange their addends: by which algorithm, over which transport, and in
//! which kind of memory.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use warpweld::{
    Accumulation, Algorithm, Bootstrap, Buffer, DType, Device, Group, GroupOptions, Stream,
    Transport,
};

use super::options::{DeviceOptions, Devices};
use super::tensor::DeviceTensor;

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
    /// Sets the transport of a group's options.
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
    /// Whether any flag differs from its default.
    pub fn is_given(&self) -> bool {
        self.algorithm != AlgorithmName::Auto
            || self.transport != TransportName::Auto
            || self.symmetric
    }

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

    /// Resolves the devices, which must have multicast if the flags ask for it.
    pub fn devices(&self, options: &DeviceOptions) -> Result<Devices> {
        let multicast = self.transport == TransportName::Multicast;
        ensure!(
            !multicast || self.algorithm != AlgorithmName::TwoShotPull,
            "`--algorithm two-shot-pull` is only peer to peer, and cannot have `--transport multicast`"
        );
        options.resolve_with(multicast)
    }

    /// The options of a group that follows these flags, for messages of up to this shape.
    pub fn options(&self, dtype: DType, [tokens, hidden]: [usize; 2]) -> Result<GroupOptions> {
        let mut options = GroupOptions::for_dtype(dtype, tokens, hidden)?;
        if matches!(self.algorithm(), Algorithm::LamportOneShot | Algorithm::LamportTwoShot) {
            // An algorithm that was asked for by name takes the message in one piece.
            options = options.one_shot_limit(usize::MAX);
        }
        Ok(self.transport.apply(options))
    }

    pub fn allocator<'a>(
        &self,
        device: &'a Device,
        group: &'a mut Group,
        bootstrap: &'a dyn Bootstrap,
    ) -> OperandAllocator<'a> {
        OperandAllocator { device, symmetric: self.symmetric.then_some((group, bootstrap)) }
    }
}

/// Allocates the operands that `--symmetric` applies to. All ranks make the same calls together.
pub struct OperandAllocator<'a> {
    device: &'a Device,
    /// What a symmetric allocation needs, if the flag was given.
    symmetric: Option<(&'a mut Group, &'a dyn Bootstrap)>,
}

impl OperandAllocator<'_> {
    pub fn zeros(&mut self, dtype: DType, shape: &[usize]) -> Result<DeviceTensor> {
        let bytes = shape.iter().copied().fold(dtype.bytes(), usize::saturating_mul);
        Ok(DeviceTensor::new(self.allocate(bytes)?, dtype, shape))
    }

    pub fn upload(
        &mut self,
        stream: &Stream,
        dtype: DType,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<DeviceTensor> {
        let mut buffer = self.allocate(bytes.len())?;
        buffer.write(stream, bytes)?;
        Ok(DeviceTensor::new(buffer, dtype, shape))
    }

    fn allocate(&mut self, bytes: usize) -> warpweld::Result<Buffer<u8>> {
        match &mut self.symmetric {
            Some((group, bootstrap)) => group.symmetric_zeros(*bootstrap, bytes),
            None => self.device.zeros(bytes),
        }
    }
}
