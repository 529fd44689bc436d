//! Checks that the outputs hold what the collective promises.

use super::memory::ShadowMemory;
use super::trace::Trace;
use super::value::Value;
use crate::error::{Error, ErrorKind, Result};
use crate::program::{BufferType, Collective, Reduction};

pub(super) fn validate(trace: &Trace, memory: &ShadowMemory) -> Result<()> {
    let program = trace.program;
    let (ranks, [input, output, ..]) = (program.ranks.len() as u32, program.chunks);
    // The ops determine the reduction, the root and the peers, so these are read from each rank's
    // first segment.
    let first = |rank| match memory.value(trace.segment(rank, BufferType::Output, 0)) {
        Value::Inputs { ranks, reduction, .. } => (ranks.trailing_zeros(), reduction),
        _ => (rank, None),
    };
    let (root, reduction) = first(0);
    let reduction = (ranks > 1).then_some(reduction.unwrap_or(Reduction::Sum));
    let reduced = |chunk| Value::Inputs { chunk, ranks: u64::MAX >> (64 - ranks), reduction };
    for rank in 0..ranks {
        let peer = Some(first(rank).0).filter(|&peer| peer != rank);
        for chunk in 0..output {
            let expected = match program.collective {
                Collective::AllReduce => reduced(chunk),
                Collective::AllGather => Value::input(chunk / input, chunk % input),
                Collective::ReduceScatter => reduced(rank * output + chunk),
                Collective::AllToAll => {
                    let part = input / ranks;
                    Value::input(chunk / part, rank * part + chunk % part)
                }
                Collective::SendReceive => {
                    Value::input(peer.unwrap_or((rank + ranks - 1) % ranks), chunk)
                }
                Collective::Broadcast => Value::input(root, chunk),
                Collective::Custom => return Ok(()),
            };
            let start = trace.segment(rank, BufferType::Output, chunk);
            let mut segments = start..start + trace.segments_per_chunk;
            if let Some(segment) = segments.find(|&segment| memory.value(segment) != expected) {
                let (found, collective) = (memory.value(segment), program.collective);
                let place = format!("chunk {chunk} of rank {rank}'s output");
                let need = format_args!("where {collective} needs {expected}");
                let message = match memory.writer(segment).map(|event| trace.event(event).location)
                {
                    Some(location) => format!("{location} leaves {found} in {place}, {need}"),
                    None => format!("no op writes all of {place}, {need}"),
                };
                return Err(Error::new(ErrorKind::WrongResult, message));
            }
        }
    }
    Ok(())
}
