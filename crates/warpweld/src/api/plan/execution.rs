//! The methods of a group that make an executor, and the builder of an executor's call.

use std::marker::PhantomData;

use crate::ops::executor::{Buffers, Call, Executor, ExecutorOptions, Packet, Plan, Reducible};
use crate::{Bootstrap, Group, Result, StreamRef, View, ViewMut};

/// A call of an [`Executor`], from [`Group::execute`] or [`Group::execute_in_place`].
#[must_use = "nothing runs until `launch`"]
#[derive(Debug)]
pub struct Execution<'a, T> {
    group: &'a mut Group,
    executor: &'a mut Executor,
    buffers: Result<Buffers>,
    packet: Packet,
    dependent: bool,
    element: PhantomData<&'a mut [T]>,
}

impl Group {
    /// Prepares plans for one collective. A call takes the first of them whose
    /// [sizes](Plan::message_sizes) cover its message, and of those prefers one that is in place if
    /// the call is, and otherwise one that is not.
    ///
    /// All ranks call this together, with the same plans and options, and with a bootstrap that
    /// orders them as the group does. If they disagree, or one fails, all get the same error. It
    /// waits for the device.
    pub fn executor(
        &mut self,
        bootstrap: &dyn Bootstrap,
        plans: &[Plan],
        options: &ExecutorOptions,
    ) -> Result<Executor> {
        Executor::new(&mut self.comm, bootstrap, plans, options)
    }

    /// Runs the executor's collective from `input` to `output`. Both are contiguous, of any shapes,
    /// and the output has [`Plan::output_len`] elements.
    ///
    /// All ranks call the same method, with the same type and lengths. Their buffers may lie anywhere.
    ///
    /// ```
    /// # use warpweld::*;
    /// use warpweld::plan::{Builder, ExecutorOptions, Plan};
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// // On each of two ranks:
    /// let plans = [Plan::new(Builder::all_gather(group.size(), 1))?];
    /// let mut executor = group.executor(&bootstrap, &plans, &ExecutorOptions::new(1024))?;
    /// let (own, mut all) = (device.upload(&[group.rank() as u32])?, device.zeros::<u32>(2)?);
    /// group.execute(&mut executor, own.view([1])?, all.view_mut([2])?).launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// assert_eq!(all.read(&stream)?, [0, 1]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn execute<'a, T: Reducible, const N: usize, const M: usize>(
        &'a mut self,
        executor: &'a mut Executor,
        input: View<'a, T, N>,
        output: ViewMut<'a, T, M>,
    ) -> Execution<'a, T> {
        let flat =
            || Ok(Buffers::Apart([input.layout.flat("input")?, output.layout.flat("output")?]));
        Execution::new(self, executor, flat())
    }

    /// The same on one buffer, which is the larger of input and output. The smaller is this rank's
    /// part of it, and the rest of a reduce-scatter's buffer may be overwritten.
    pub fn execute_in_place<'a, T: Reducible, const N: usize>(
        &'a mut self,
        executor: &'a mut Executor,
        buffer: ViewMut<'a, T, N>,
    ) -> Execution<'a, T> {
        let buffers = buffer.layout.flat("buffer").map(Buffers::InPlace);
        Execution::new(self, executor, buffers)
    }
}

impl<'a, T: Reducible> Execution<'a, T> {
    fn new(group: &'a mut Group, executor: &'a mut Executor, buffers: Result<Buffers>) -> Self {
        let packet = Packet::default();
        Self { group, executor, buffers, packet, dependent: true, element: PhantomData }
    }

    /// Chooses the kind of packet, for a plan that has any.
    pub fn packet(self, packet: Packet) -> Self {
        Self { packet, ..self }
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch). A plan with port
    /// channels never starts early, nor does a long call whose ranks crowd one GPU.
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues it.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let Self { group, executor, buffers, packet, dependent, element } = self;
        Call { comm: &mut group.comm, executor, buffers, packet, dependent, element }
            .launch(stream.into())
    }
}
