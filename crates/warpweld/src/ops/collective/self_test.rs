//! Trying multicast before a group trusts it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::Zeroable;
use half::{bf16, f16};
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::row::RowParams;
use warpweld_simt::global::DevPtr;

use super::call::Call;
use super::chain::{CallInfo, Operation, digest};
use super::{Algorithm, Collectives};
use crate::device::Uses;
use crate::dtype::ElementType;
use crate::{Buffer, Error, Result, Stream};

/// Ranks start together, so a longer wait is for a store that was lost.
const DEADLINE: Duration = Duration::from_secs(5);
const COLUMNS: usize = 2048;
const ALGORITHMS: [Algorithm; 3] =
    [Algorithm::LamportOneShot, Algorithm::LamportTwoShot, Algorithm::TwoShot];

/// What the test needs of the device.
pub(crate) struct Trial {
    input: Buffer<u8>,
    output: Buffer<u8>,
    stream: Stream,
}

impl Collectives {
    pub fn trial(&self) -> Result<Trial> {
        let (device, bytes) =
            (&self.device, (COLUMNS * self.element.bytes()).min(self.layout.one_shot) / 32 * 32);
        Ok(Trial {
            input: device.zeros(bytes)?,
            output: device.zeros(bytes)?,
            stream: device.stream()?,
        })
    }

    /// Compares a few calls by multicast with the same calls peer to peer. All ranks do this together.
    pub fn test_multicast(&mut self, trial: &mut Trial) -> Result<()> {
        let link = self.link;
        self.link.timeout_ns = DEADLINE.as_nanos() as u64;
        self.status.timeout_ns.store(self.link.timeout_ns, Ordering::Relaxed);
        let outcome = self.compare_transports(trial);
        self.link = link;
        self.status.timeout_ns.store(link.timeout_ns, Ordering::Relaxed);
        outcome
    }

    fn compare_transports(&mut self, Trial { input, output, stream }: &mut Trial) -> Result<()> {
        let (element, bytes, stream) = (self.element, input.len(), &*stream);
        let (rank, world, columns) =
            (self.link.rank as usize, self.link.world as usize, bytes / element.bytes());
        let encode = |value: &dyn Fn(usize) -> f32| -> Vec<u8> {
            (0..columns).flat_map(|column| bytes_of(element, value(column))).collect()
        };
        let matrix = |address| Matrix { base: DevPtr::new(address), row_bytes: 0 };
        let plain = matrix(output.view_mut([bytes])?.address());
        let rows = RowParams {
            shape: crate::ops::check::shape(1, columns, true),
            plain,
            ..Zeroable::zeroed()
        };
        let call = Call::plain(element, columns, matrix(input.view([bytes])?.address()), rows);

        let info = CallInfo::new(Operation::AllReduce, 0, [1, columns], Zeroable::zeroed());

        let (mut first_wrong, mut calls) = (None, 0);
        for (multicast, transport) in
            [(DevPtr::NULL, "peer to peer"), (self.link.multicast, "by multicast")]
        {
            self.link.multicast = multicast;
            for algorithm in ALGORITHMS {
                // Small integers are exact in any order and type. They differ from call to call, or a
                // lost store would leave the right value from the call before.
                calls += 1;
                let addend = |rank: usize, column: usize| {
                    (digest([calls, rank as u64, column as u64]) % 5) as f32
                };
                let expected = encode(&|column| (0..world).map(|rank| addend(rank, column)).sum());
                input.write_unchecked(stream, &encode(&|column| addend(rank, column)))?;
                output.write_unchecked(stream, &vec![u8::MAX; bytes])?;
                let uses = Uses::new(&self.device);
                self.enqueue((&uses, stream.into()), true, &info, |chain| {
                    chain.all_reduce(&call, algorithm)
                })?;
                // A rank that is wrong goes on, or the others would wait out their deadlines.
                if output.read_unchecked(stream)? != expected {
                    first_wrong.get_or_insert((algorithm, transport));
                }
            }
        }
        self.check()?;
        first_wrong.map_or(Ok(()), |(algorithm, transport)| {
            let cause = format!("{algorithm:?} {transport} gave a wrong sum");
            Err(Error::SetUp { rank, cause })
        })
    }
}

fn bytes_of(element: ElementType, value: f32) -> Vec<u8> {
    match element {
        ElementType::Bf16 => bf16::from_f32(value).to_ne_bytes().into(),
        ElementType::F16 => f16::from_f32(value).to_ne_bytes().into(),
        ElementType::F32 => value.to_ne_bytes().into(),
    }
}
