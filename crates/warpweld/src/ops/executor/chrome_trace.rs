//! Gathers all ranks' timelines into one trace in Chrome's JSON format.

use super::setup::Executor;
use super::timeline::Event;
use crate::comm::agree::on_all_ranks;
use crate::comm::bootstrap::Bootstrap;
use crate::device::StreamRef;
use crate::error::{Error, Result};

impl Event {
    fn json(&self, rank: usize, origin: u64) -> String {
        let &Self { plan, location, round, nanoseconds: [start, end] } = self;
        let [start, duration] =
            [start.saturating_sub(origin), end.saturating_sub(start)].map(|time| time as f64 / 1e3);
        let (name, block) = (location.name, location.block);
        format!(
            r#"{{"ph":"X","name":"{name}","pid":{rank},"tid":{block},"ts":{start},"dur":{duration},"args":{{"plan":{plan},"op":"{location}","round":{round}}}}}"#
        )
    }
}

impl Executor {
    /// Waits for the stream, and returns each plan's latest call on all ranks as a Chrome trace,
    /// which Perfetto opens. Each rank appears as a process, and each block as a thread.
    ///
    /// All ranks must call this together, on an executor that was made with
    /// [`trace(true)`](crate::plan::ExecutorOptions::trace).
    pub fn chrome_trace<'s>(
        &self,
        bootstrap: &dyn Bootstrap,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<String> {
        let (stream, rank) = (stream.into(), self.error_flag.rank);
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
        let blocks = timelines.iter().map(|timeline| timeline.blocks()).max();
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
