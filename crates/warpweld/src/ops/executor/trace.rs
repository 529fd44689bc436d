//! The times at which blocks end their ops. They are steps of the program, so an executor that does
//! not trace pays nothing.

use warpweld_kernels::plan::{Opcode, TRACED_ROUNDS};
use warpweld_plan::program::{Action, Step};

use super::alarm::Site;
use super::pages::{Code, constant};
use super::survey;
use super::{Executor, Plan};
use crate::comm::agree::on_all_ranks;
use crate::{Bootstrap, Buffer, Device, Error, Result, StreamRef};

/// A time in nanoseconds, and the flag of the call that took it.
type Stamp = [u64; 2];

/// What a stamp stands for.
#[derive(Clone, Copy)]
struct Mark {
    block: u32,
    /// `None` at the block's start.
    ended: Option<Site>,
    round: u32,
}

/// A plan's stamps on one rank. Each block's lie in the order in which they are taken.
pub(super) struct Timeline {
    stamps: Buffer<Stamp>,
    marks: Vec<Mark>,
    /// The stamps in a round of the pipeline that is being compiled.
    in_round: usize,
}

struct Event {
    plan: usize,
    site: Site,
    round: u32,
    nanoseconds: [u64; 2],
}

fn count(steps: &[Step]) -> usize {
    steps.iter().filter(|step| survey::has_effect(step)).count()
}

impl Timeline {
    pub fn new(device: &Device, plan: &Plan, rank: usize) -> Result<Self> {
        let in_pipeline = |step: &Step| match &step.action {
            Action::Pipeline(pipeline) => count(&pipeline.steps) * TRACED_ROUNDS as usize,
            _ => 0,
        };
        // A block also stamps its start, and the end of its exchange of addresses.
        let of_block = |steps: &Vec<Step>| {
            2 + count(steps) + survey::flat(steps).map(in_pipeline).sum::<usize>()
        };
        let stamps = device.zeros(plan.program().ranks[rank].blocks.iter().map(of_block).sum())?;
        Ok(Self { stamps, marks: Vec::new(), in_round: 0 })
    }

    pub fn stamp(&mut self, block: u32, ended: Option<Site>) -> Code {
        let [offset, stride] =
            [self.marks.len(), self.in_round].map(|stamps| (stamps * size_of::<Stamp>()) as u64);
        self.marks.push(Mark { block, ended, round: 0 });
        Code::bare(
            Opcode::TIMESTAMP,
            constant(self.stamps.memory.address() + offset),
            constant(stride),
        )
    }

    pub fn begin_pipeline(&mut self, steps: &[Step]) {
        self.in_round = count(steps);
    }

    pub fn end_pipeline(&mut self) {
        let first = self.marks[self.marks.len() - std::mem::take(&mut self.in_round)..].to_vec();
        for round in 1..TRACED_ROUNDS {
            self.marks.extend(first.iter().map(|&mark| Mark { round, ..mark }));
        }
    }

    /// Of the latest call.
    fn events(&self, plan: usize, stream: StreamRef<'_>) -> Result<Vec<Event>> {
        let (mut events, mut last) = (Vec::new(), [0; 2]);
        for (&Mark { ended, round, .. }, stamp) in self.marks.iter().zip(self.stamps.read(stream)?)
        {
            match ended {
                Some(_) if stamp[1] != last[1] || stamp[1] == 0 => continue,
                Some(site) => {
                    events.push(Event { plan, site, round, nanoseconds: [last[0], stamp[0]] })
                }
                None => {}
            }
            last = stamp;
        }
        Ok(events)
    }
}

impl Event {
    fn json(&self, rank: usize, origin: u64) -> String {
        let &Self { plan, site, round, nanoseconds: [start, end] } = self;
        let [start, duration] =
            [start.saturating_sub(origin), end.saturating_sub(start)].map(|time| time as f64 / 1e3);
        let (name, block) = (site.name, site.block);
        format!(
            r#"{{"ph":"X","name":"{name}","pid":{rank},"tid":{block},"ts":{start},"dur":{duration},"args":{{"plan":{plan},"op":"{site}","round":{round}}}}}"#
        )
    }
}

impl Executor {
    /// Waits for the stream, and gives each plan's latest call on all ranks as a Chrome trace, which
    /// Perfetto opens. A rank is a process there, and a block a thread.
    ///
    /// All ranks call this together. The executor must have been [asked to](super::ExecutorOptions::trace).
    pub fn chrome_trace<'s>(
        &self,
        bootstrap: &dyn Bootstrap,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<String> {
        let (stream, rank) = (stream.into(), self.alarm.rank);
        let timelines: Option<Vec<_>> =
            self.plans.iter().map(|plan| plan.timeline.as_ref()).collect();
        let timelines = timelines.ok_or_else(|| {
            Error::argument("executor", "keeps no trace; make it with `trace(true)`")
        })?;
        let events =
            timelines.iter().enumerate().map(|(plan, timeline)| timeline.events(plan, stream));
        let events: Vec<_> = on_all_ranks(bootstrap, events.collect::<Result<Vec<_>>>())?
            .into_iter()
            .flatten()
            .collect();
        let gather = |bytes: &[u8]| bootstrap.all_gather(bytes).map_err(Error::bootstrap);
        let of_all = |number: u64| -> Result<Vec<u64>> {
            Ok(gather(&number.to_ne_bytes())?
                .chunks_exact(8)
                .map(bytemuck::pod_read_unaligned)
                .collect())
        };
        let earliest = events.iter().map(|event| event.nanoseconds[0]).min().unwrap_or(u64::MAX);
        let origin = of_all(earliest)?.into_iter().fold(earliest, u64::min);

        let label = |kind: &str, block: u32, name: String| {
            format!(
                r#"{{"ph":"M","name":"{kind}_name","pid":{rank},"tid":{block},"args":{{"name":"{name}"}}}}"#
            )
        };
        let blocks = timelines
            .iter()
            .filter_map(|timeline| timeline.marks.last())
            .map(|mark| mark.block + 1)
            .max();
        let mut lines = vec![label("process", 0, format!("rank {rank}"))];
        lines.extend(
            (0..blocks.unwrap_or(0)).map(|block| label("thread", block, format!("block {block}"))),
        );
        lines.extend(events.iter().map(|event| event.json(rank, origin)));
        let mut text = lines.join(",\n").into_bytes();
        text.resize(
            of_all(text.len() as u64)?.into_iter().max().unwrap_or(0).max(1) as usize,
            b' ',
        );
        let all = gather(&text)?;
        let ranks: Vec<_> = all
            .chunks(text.len())
            .map(|text| String::from_utf8_lossy(text.trim_ascii_end()))
            .collect();
        Ok(format!("{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{}\n]}}\n", ranks.join(",\n")))
    }
}
