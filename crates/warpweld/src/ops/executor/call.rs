//! One call of an executor.

use std::marker::PhantomData;
use std::ops::Range;

use warpweld_kernels::collective::Output;
use warpweld_kernels::collective::workspace::MAX_BLOCKS;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::plan::{EMPTY_CALLS, Operator, PlanCopyParams, PlanParams, Var, flags};
use warpweld_kernels::{plan_copy, plan_interpreter};
use warpweld_plan::program::GRANULE;
use warpweld_simt::global::DevPtr;

use super::operands::{Home, Operands, Placer};
use super::{Executor, Reducible, grid};
use crate::comm::Communicator;
use crate::comm::signature::{Operation, digest};
use crate::device::Uses;
use crate::ops::check::Checker;
use crate::ops::refusals::{add_to_count, counted_call};
use crate::tensor::Layout;
use crate::{Accumulation, Error, Result, StreamRef};

/// How wide a packet's loads and stores are. The bytes in memory are the same, so ranks may differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Packet {
    /// Four bytes of data and a flag.
    Ll8,
    /// Twice that.
    #[default]
    Ll16,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Buffers {
    Apart([Layout<1>; 2]),
    InPlace(Layout<1>),
}

/// One call, before its checks.
pub(crate) struct Call<'a, T> {
    pub comm: &'a mut Communicator,
    pub executor: &'a mut Executor,
    pub buffers: Result<Buffers>,
    pub packet: Packet,
    pub dependent: bool,
    pub element: PhantomData<&'a mut [T]>,
}

impl<T: Reducible> Call<'_, T> {
    /// Checks the call and enqueues it.
    pub fn launch(self, stream: StreamRef<'_>) -> Result<()> {
        let Self { comm, executor, buffers, packet, dependent, element } = self;
        counted_call(comm, stream, |comm| {
            Call { comm, executor, buffers, packet, dependent, element }.enqueue(stream)
        })
    }

    fn enqueue(self, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(&self.comm.device);
        let stream = self.comm.last_stream.next(uses, stream);
        let Self { comm, executor, .. } = &self;
        if executor.group != comm.roster.name() || executor.alarm.rank != comm.rank() {
            return Err(Error::argument("executor", "was made by another group"));
        }
        let stream = stream?;
        let (index, buffers) = self.choose(uses)?;
        let (prepared, buffers) = (&executor.plans[index], buffers.map(bytes_of::<T>));
        let message = buffers[prepared.plan.message_side()].clone();
        let message = message.end - message.start;
        // A graph of this call then knows when the executor is gone.
        uses.add("executor", Some(prepared.pages.reading()))?;
        let chunk_bytes = prepared.plan.chunk_bytes(message);
        let Operands { homes, before, after, output } = match message {
            0 => Operands::default(),
            _ => Placer { comm, executor, prepared, buffers, message, chunk_bytes }.place()?,
        };
        let mut params = self.params(index, (homes, output), [message, chunk_bytes]);
        let mut config =
            prepared.grid.config(chunk_bytes, if self.packet == Packet::Ll8 { 4 } else { 8 });
        if message == 0 {
            params.bytecode = params.bytecode.at(prepared.pages.len() as u32 - prepared.page_words);
            (params.calls, config.blocks) = (params.workspace.offset(EMPTY_CALLS), 1);
        }
        config.dependent &= self.dependent;
        let shared = prepared.grid.shared;

        self.comm.last_stream.launched(stream);
        let device = &self.comm.device;
        let copy = |params: &PlanCopyParams| {
            let is_aligned = (params.from.address() | params.to.address() | params.bytes)
                .is_multiple_of(GRANULE);
            // SAFETY: one side is a view that was checked, and the other has room for it, padded.
            unsafe {
                device.launch_with(
                    stream,
                    (&plan_copy, shared),
                    grid::of_copy(device.info(), params.bytes, is_aligned),
                    params,
                )
            }
        };
        before.iter().flatten().try_for_each(copy)?;
        // SAFETY: the plan is checked, its areas have room for this message, and the grid is resident.
        unsafe { device.launch_with(stream, (&plan_interpreter, shared), config, &params) }?;
        if let Some(proxy) = &self.executor.proxy {
            proxy.wake();
        }
        let is_counted = config.blocks <= MAX_BLOCKS;
        let counted =
            if is_counted { Ok(()) } else { add_to_count(device, stream, params.header, 1) };
        // The peers have this rank's part of the call, so it cannot be repeated.
        let broken = &self.executor.alarm.broken;
        let finished = counted.and_then(|()| after.iter().try_for_each(copy));
        finished.inspect_err(|error| _ = broken.get_or_init(|| error.clone()))
    }

    /// The plan, and the input and the output.
    fn choose(&self, uses: &Uses) -> Result<(usize, [Layout<1>; 2])> {
        let (buffers, plans) = (self.buffers.clone()?, &self.executor.plans);
        let (name, sized) = match (buffers, plans[0].plan.message_side()) {
            (Buffers::Apart(both), side) => (["input", "output"][side], both[side]),
            (Buffers::InPlace(buffer), _) => ("buffer", buffer),
        };
        let checker = Checker::new(uses, [0]);
        let check = |name, view: &Layout<1>, len| checker.tensor(name, view, [len], size_of::<T>());
        let (message, most) =
            (sized.shape[0].saturating_mul(size_of::<T>()), self.executor.options.max_message);
        let refused = |why: String| {
            Error::argument(name, format!("makes a message of {message} bytes, but {why}"))
        };
        if message > most {
            return Err(refused(format!(
                "the executor takes {most}; make it with `ExecutorOptions::new({message})` on every rank"
            )));
        }
        let is_in_place = matches!(buffers, Buffers::InPlace(_));
        let covering = plans.iter().map(|prepared| &prepared.plan).enumerate();
        let covering = covering
            .filter(|(_, plan)| message == 0 || plan.message_sizes().contains(&(message as u64)));
        let Some((index, plan)) =
            covering.min_by_key(|(_, plan)| plan.is_in_place() != is_in_place)
        else {
            let sizes: Vec<_> =
                plans.iter().map(|prepared| prepared.plan.message_sizes()).collect();
            return Err(refused(format!("the plans are for {sizes:?}; add one for this size")));
        };
        let both = match buffers {
            Buffers::Apart([input, output]) => {
                check("input", &input, input.shape[0])?;
                check("output", &output, plan.output_len(input.shape[0])?)?;
                [input, output]
            }
            Buffers::InPlace(buffer) => {
                check(name, &buffer, buffer.shape[0])?;
                plan.split::<T>(buffer, self.comm.rank())?
            }
        };
        Ok((index, both))
    }

    fn params(
        &self,
        index: usize,
        (homes, output): ([Option<Home>; 2], Range<u64>),
        [message, chunk_bytes]: [u64; 2],
    ) -> PlanParams {
        let (executor, prepared) = (&*self.executor, &self.executor.plans[index]);
        let mut vars = [0; Var::FROM_HOST];
        let mut set = |var: Var, index: usize, value| vars[var.0 as usize + index] = value;
        let mut switches = executor.switch.is_some();
        for (area, home) in homes.iter().enumerate() {
            let Some(home) = home else { continue };
            set(Var::LOCAL, area, home.address);
            set(Var::MULTICAST, area, home.multicast.unwrap_or(0));
            set(Var::PEER_MAPPINGS, area, home.views);
            set(Var::LOCATION, area, home.place);
            switches &= home.multicast.is_some() || !prepared.is_visited[area];
        }
        for (reduction, operator) in T::OPERATORS.into_iter().enumerate() {
            set(Var::OPERATORS, reduction, operator.with_identity());
        }
        let sums = if T::OPERATORS[0] == Operator::ADD_INTEGER { 0 } else { flags::NVLS_REDUCE };
        set(Var::NVLS, 0, if switches { (flags::NVLS_STORE | sums).into() } else { 0 });
        // The operator of the least tells all element types apart.
        let element = T::OPERATORS[1].with_identity();
        let call = [Operation::Plan as u64, executor.number, index as u64, element, message];
        let matrix = Matrix { base: DevPtr::new(output.start), row_bytes: 0 };
        let workspace = DevPtr::new(executor.islands.own());
        PlanParams {
            bytecode: DevPtr::new(prepared.pages.memory.address()),
            workspace,
            header: executor.header,
            calls: workspace.offset(executor.layout.plans[index].calls),
            status: DevPtr::new(executor.alarm.status.address()),
            queue: DevPtr::new(executor.proxy.as_ref().map_or(0, |proxy| proxy.queue)),
            timeout_ns: executor.alarm.timeout.as_nanos().try_into().unwrap_or(u64::MAX),
            chunk_bytes,
            vars,
            page_words: prepared.page_words,
            page_offset: prepared.grid.page_offset,
            last_call: executor.options.last_call,
            is_ll8: (self.packet == Packet::Ll8).into(),
            launches_dependents: prepared.grid.launches_dependents.into(),
            sums_in_f32: (executor.switch == Some(Accumulation::F32)).into(),
            signature: digest(call),
            rank: self.comm.rank() as u32,
            world: self.comm.size() as u32,
            proxy_sends_tags: executor.own_header.is_some().into(),
            output: Output { matrix, rows: 1, bytes: output.end - output.start },
        }
    }
}

fn bytes_of<T>(view: Layout<1>) -> Range<u64> {
    view.address..view.address + (view.shape[0] * size_of::<T>()) as u64
}
