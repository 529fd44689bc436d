//! Whether the outputs hold what the collective promises.

use super::memory::Memory;
use super::trace::Trace;
use super::value::Value;
use crate::error::{Error, ErrorKind, Result};
use crate::program::{Area, Collective, Reduction};

pub(super) fn validate(trace: &Trace, memory: &Memory) -> Result<()> {
    let program = trace.program;
    let (ranks, [input, output, ..]) = (program.ranks.len() as u32, program.chunks);
    // The ops choose the reduction, the root and the peers. Each rank's first cell says which.
    let first = |rank| match memory.value(trace.cell(rank, Area::Output, 0)) {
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
            let start = trace.cell(rank, Area::Output, chunk);
            let mut cells = start..start + trace.pieces;
            if let Some(cell) = cells.find(|&cell| memory.value(cell) != expected) {
                let (found, collective) = (memory.value(cell), program.collective);
                let place = format!("chunk {chunk} of rank {rank}'s output");
                let need = format_args!("where {collective} needs {expected}");
                let message = match memory.writer(cell).map(|event| trace.event(event).site) {
                    Some(site) => format!("{site} leaves {found} in {place}, {need}"),
                    None => format!("no op writes all of {place}, {need}"),
                };
                return Err(Error::new(ErrorKind::WrongResult, message));
            }
        }
    }
    Ok(())
}
