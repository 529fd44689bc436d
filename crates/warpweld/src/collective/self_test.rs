//! Trying multicast before a group trusts it.

use std::time::Duration;

use bytemuck::Zeroable;
use half::{bf16, f16};
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::row::Rows;
use warpweld_simt::global::DevPtr;

use super::call::Call;
use super::{Algorithm, Collectives};
use crate::element::ElementType;
use crate::{Error, Result};

/// Ranks start together, so a longer wait is for a store that was lost.
const DEADLINE: Duration = Duration::from_secs(5);
const COLUMNS: usize = 2048;
const ALGORITHMS: [Algorithm; 3] =
    [Algorithm::LamportOneShot, Algorithm::LamportTwoShot, Algorithm::TwoShot];

impl Collectives {
    /// Compares a few calls by multicast with the same calls peer to peer. All ranks do this together.
    pub fn test_multicast(&mut self) -> Result<()> {
        let link = self.link;
        self.link.timeout_ns = DEADLINE.as_nanos() as u64;
        let outcome = self.compare_transports();
        (self.link, self.stream) = (link, None);
        outcome
    }

    fn compare_transports(&mut self) -> Result<()> {
        let (device, element, rank) = (self.device.clone(), self.element, self.link.rank as usize);
        let columns = COLUMNS.min(self.layout.one_shot / element.bytes());
        let world = self.link.world as usize;
        // The sums are small integers, which are exact in any order and type.
        let addend = |rank: usize, column: usize| ((column + rank * (1 + column / 7)) % 5) as f32;
        let encode = |value: &dyn Fn(usize) -> f32| -> Vec<u8> {
            (0..columns).flat_map(|column| bytes_of(element, value(column))).collect()
        };
        let expected = encode(&|column| (0..world).map(|rank| addend(rank, column)).sum());
        let (input, stream) =
            (device.upload(&encode(&|column| addend(rank, column)))?, device.stream()?);
        let mut output = device.zeros::<u8>(input.len())?;
        let matrix = |address| Matrix { base: DevPtr::new(address), row_bytes: 0 };
        let plain = matrix(output.view_mut([input.len()])?.address());
        let rows =
            Rows { shape: crate::check::shape(1, columns, true), plain, ..Zeroable::zeroed() };
        let call =
            Call::plain(element, columns, matrix(input.view([input.len()])?.address()), rows);

        let mut first_wrong = None;
        for (multicast, transport) in
            [(DevPtr::NULL, "peer to peer"), (self.link.multicast, "by multicast")]
        {
            self.link.multicast = multicast;
            for algorithm in ALGORITHMS {
                output.write(&stream, &vec![u8::MAX; expected.len()])?;
                self.enqueue((&stream).into(), true, |chain| chain.all_reduce(&call, algorithm))?;
                // A rank that is wrong goes on, or the others would wait out their deadlines.
                if output.read(&stream)? != expected {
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
