//! Making an executor, all ranks together.

use std::sync::{Arc, OnceLock};

use warpweld_kernels::collective::Header;
use warpweld_kernels::plan::CodeWord;
use warpweld_kernels::{plan_copy, plan_interpreter};

use super::alarm::Alarm;
use super::checked::digest;
use super::compile::{Compiler, Setting};
use super::grid::Grid;
use super::layout::Layout;
use super::proxy::Proxy;
use super::survey::Survey;
use super::trace::Timeline;
use super::{ExecutorOptions, Plan};
use crate::comm::Communicator;
use crate::comm::agree::on_all_ranks;
use crate::comm::islands::P2pDomains;
use crate::device::failures::Watched;
use crate::ops::refusals::prepare_count;
use crate::{Accumulation, Bootstrap, Buffer, Device, Error, Messenger, Result};

/// One rank's means of running a set of plans for one collective: their programs on the device, a
/// workspace, and a proxy thread if they have port channels.
///
/// Dropping it waits for the device, and for what its proxy still has to send.
pub struct Executor {
    /// Declared first, because it uses the memory below until it is dropped.
    pub(super) proxy: Option<Proxy>,
    pub(super) islands: Arc<P2pDomains>,
    pub(super) plans: Vec<Prepared>,
    pub(super) layout: Layout,
    pub(super) alarm: Arc<Watched<Alarm>>,
    pub(super) options: ExecutorOptions,
    pub(super) group: [u8; 16],
    /// How many executors its group had made before. All ranks agree on that.
    pub(super) number: u64,
    pub(super) header: Header,
    /// The memory of that header, if the group shares none. The proxy writes there, even after the group.
    pub(super) own_header: Option<Arc<Buffer<u8>>>,
    /// How the switch sums, if it may be used.
    pub(super) switch: Option<Accumulation>,
    device: Device,
}

pub(super) struct Prepared {
    pub plan: Plan,
    /// The last is the whole program of an empty call.
    pub pages: Buffer<CodeWord>,
    pub page_words: u32,
    pub grid: Grid,
    /// Whether peers use this rank's input, and its output.
    pub is_visited: [bool; 2],
    /// Whether that holds of any rank.
    pub has_visits: bool,
    pub timeline: Option<Timeline>,
}

impl Executor {
    /// See [`Group::executor`](crate::Group::executor).
    pub(crate) fn new(
        comm: &mut Communicator,
        bootstrap: &dyn Bootstrap,
        plans: &[Plan],
        options: &ExecutorOptions,
    ) -> Result<Self> {
        let described = |digest| format!("those with the digest {digest:x}");
        comm.agree_on(bootstrap, "the plans", Ok(digest(plans)), described)?;
        // Allocating could hold up a proxy that an earlier call waits for.
        let idle = comm.device.backend().synchronize_device().map(|()| options.digest());
        comm.agree_on(bootstrap, "the executor's options", idle, described)?;
        let layout = Layout::new(plans, options)?;
        if plans[0].ranks() != comm.size() {
            let problem =
                format!("are for {} ranks, but the group has {}", plans[0].ranks(), comm.size());
            return Err(Error::argument("plans", problem));
        }
        comm.executor_flags.retain(|alarm| Arc::strong_count(alarm) > 1 || alarm.is_set());
        let islands = comm.islands(bootstrap, layout.bytes as usize / size_of::<u32>())?;
        let surveys: Vec<_> = plans.iter().map(|plan| Survey::new(plan.program())).collect();
        let is_split =
            |&&(rank, peer): &&(u32, u32)| !islands.together(rank as usize, peer as usize);
        for (plan, survey) in plans.iter().zip(&surveys) {
            if let Some(&(rank, peer)) = survey.mapped.iter().find(is_split) {
                let cause = format!(
                    "{plan:?} has a memory or switch channel between them, and only a port channel can cross"
                );
                return Err(Error::Unreachable { rank: rank as usize, peer: peer as usize, cause });
            }
        }
        // Without shared memory even the handshake needs messages, whatever channels the plans have.
        let open = || bootstrap.messenger().map_err(Error::bootstrap);
        let messenger = comm.sharing().is_none().then(open).transpose();
        let made = messenger.and_then(|messenger| {
            Self::assemble(comm, (plans, &surveys), (islands, layout), options, messenger)
        });
        let executor = on_all_ranks(bootstrap, made)?;
        comm.executors_made += 1;
        comm.executor_flags.push(Arc::<Watched<Alarm>>::clone(&executor.alarm));
        Ok(executor)
    }

    fn assemble(
        comm: &mut Communicator,
        (plans, surveys): (&[Plan], &[Survey]),
        (islands, layout): (P2pDomains, Layout),
        options: &ExecutorOptions,
        messenger: Option<Box<dyn Messenger>>,
    ) -> Result<Self> {
        let (device, rank) = (comm.device.clone(), comm.rank());
        let switch =
            islands.multicast().and(comm.workspace().ok().and_then(|state| state.load_reduce));
        let header = comm.ensure_header()?;
        prepare_count(&device)?;
        let most_blocks = plans.iter().map(Plan::blocks).max().unwrap_or(0) as u32;
        let needs_proxy = |survey: &Survey| survey.has_ports || messenger.is_some();
        let (mut prepared, mut waits) = (Vec::new(), Vec::new());
        for ((plan, survey), &own) in plans.iter().zip(surveys).zip(&layout.plans) {
            let setting = Setting {
                rank: rank as u32,
                islands: &islands,
                layout: own,
                staging: comm.sharing().is_none().then_some(layout.staging),
                multicast: switch.and(islands.multicast()),
                has_proxy: needs_proxy(survey),
            };
            let mut timeline =
                options.traces.then(|| Timeline::new(&device, plan, rank)).transpose()?;
            let (cells, page_words) =
                Compiler::new((plan.program(), survey), setting, &mut waits, timeline.as_mut())
                    .compile();
            let grid = Grid::new(comm, plan, page_words, most_blocks, setting.has_proxy)?;
            device.prepare_with(&plan_interpreter.entry, grid.shared)?;
            device.prepare_with(&plan_copy.entry, grid.shared)?;
            prepared.push(Prepared {
                grid,
                plan: plan.clone(),
                pages: device.upload(&cells)?,
                page_words,
                is_visited: survey.is_visited(rank as u32),
                has_visits: survey.visits.iter().any(|pairs| !pairs.is_empty()),
                timeline,
            });
        }
        let (status, timeout) = (device.backend().host_words(1)?, comm.options.timeout);
        let alarm = device.watch(Alarm { status, waits, rank, timeout, broken: OnceLock::new() });
        let mut proxy = None;
        if surveys.iter().any(needs_proxy) {
            let stream = match &comm.proxy_stream {
                Some(stream) => stream,
                None => comm.proxy_stream.insert(Arc::new(device.stream()?)),
            };
            let messenger = messenger.map(|messenger| (messenger, header));
            proxy =
                Some(Proxy::start(&device, stream, (&islands, layout.bytes), messenger, &alarm)?);
        }
        let (options, group) = (options.clone(), comm.roster.name());
        Ok(Self {
            proxy,
            islands: Arc::new(islands),
            plans: prepared,
            layout,
            alarm,
            options,
            group,
            number: comm.executors_made,
            header,
            own_header: comm.own_header.clone(),
            switch,
            device,
        })
    }
}

impl Drop for Executor {
    fn drop(&mut self) {
        if self.device.has_open_capture() {
            return self.device.drop_outside_captures(Self {
                proxy: self.proxy.take(),
                islands: Arc::clone(&self.islands),
                plans: std::mem::take(&mut self.plans),
                layout: self.layout.clone(),
                alarm: Arc::clone(&self.alarm),
                options: self.options.clone(),
                own_header: self.own_header.take(),
                device: self.device.clone(),
                ..*self
            });
        }
        // A kernel may still need the proxy. If this fails, as during an engine's capture, both are kept.
        if self.device.backend().synchronize_device().is_err() {
            std::mem::forget((
                self.proxy.take(),
                std::mem::take(&mut self.plans),
                self.own_header.take(),
            ));
        }
    }
}

impl std::fmt::Debug for Executor {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_list().entries(self.plans.iter().map(|prepared| &prepared.plan)).finish()
    }
}
