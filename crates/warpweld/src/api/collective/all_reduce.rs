//! All-reduce, fused with a residual, RMSNorm and a quantizer.

use bytemuck::Zeroable;
use warpweld_kernels::row::RowParams;

use super::{Algorithm, Deferred, ShardedResidual};
use crate::comm::signature::Operation;
use crate::device::Uses;
use crate::ops::check::{Access, Checker};
use crate::ops::collective::Collectives;
use crate::ops::collective::call::{Call, check_size, output};
use crate::ops::collective::chain::CallInfo;
use crate::ops::collective::settings::row_bytes;
use crate::ops::epilogue::{Epilogue, epilogue_methods};
use crate::ops::refusals::counted_call;
use crate::tensor::Layout;
use crate::{Element, Error, Group, QuantizedMut, Result, StreamRef, View, ViewMut};

/// A call that is being described. Nothing happens before [`launch`](Self::launch).
///
/// ```text
/// s = the sum of every rank's input      in f32, in rank order, rounded once
/// z = s + residual                       or s
/// y = z / rms(z) * gamma + beta          or z
/// codes, scales = quantize(y)
/// ```
///
/// Matrices are `[tokens, hidden]`, with any row stride. Through raw views, `output` or
/// `residual_out` may be the very same view as `input` or the residual. Nothing else may overlap.
///
/// An operand in a [symmetric buffer](Group::symmetric_zeros) may be read or written by the other
/// ranks directly, so it must lie at the same place, with the same stride, on all of them.
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct AllReduce<'a, T> {
    group: &'a mut Group,
    input: View<'a, T, 2>,
    epilogue: Epilogue<2>,
    quantized: Option<QuantizedMut<'a, 2>>,
    /// A sharded residual, or why it cannot be used.
    sharded: Option<Result<Layout<2>>>,
    /// Its note that the other ranks' rows are stale, if this call will make them so.
    is_stale: Option<&'a mut bool>,
    algorithm: Algorithm,
    dependent: bool,
}

impl Group {
    /// Starts describing a sum of every rank's `input`, which is `[tokens, hidden]`.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let bootstrap = ThreadBootstrap::create(1)?.remove(0);
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<bf16>(2, 64))?;
    /// # let stream = device.stream()?;
    /// # let (x, gamma) = (device.upload(&[bf16::ONE; 128])?, device.upload(&[bf16::ONE; 64])?);
    /// # let (mut residual, mut q) = (device.zeros::<bf16>(128)?, device.zeros::<E4m3>(128)?);
    /// # let mut scales = device.zeros::<DecodeScale>(2)?;
    /// group
    ///     .all_reduce(x.view([2, 64])?)
    ///     .add_residual(residual.view_mut([2, 64])?)
    ///     .rms_norm(gamma.view([64])?, 1e-6)
    ///     .quantize(QuantizedMut::fp8_per_token(q.view_mut([2, 64])?, scales.view_mut([2])?))
    ///     .launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// # assert_eq!(scales.read(&stream)?, [DecodeScale(1.0 / 448.0); 2]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// All operands have the input's element type:
    ///
    /// ```compile_fail,E0308
    /// # use warpweld::*;
    /// fn call(group: &mut Group, x: View<'_, bf16, 2>, y: ViewMut<'_, f16, 2>) {
    ///     group.all_reduce(x).output(y);
    /// }
    /// ```
    pub fn all_reduce<'a, T: Element>(&'a mut self, input: View<'a, T, 2>) -> AllReduce<'a, T> {
        AllReduce {
            group: self,
            input,
            epilogue: Epilogue::default(),
            quantized: None,
            sharded: None,
            is_stale: None,
            algorithm: Algorithm::Auto,
            dependent: true,
        }
    }

    /// The same with `data` as both input and output. A vector of any length is one row.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(3, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// // On each of three ranks:
    /// let mut x = device.upload(&[1.0f32, 2.0])?;
    /// group.all_reduce_in_place(x.view_mut([1, 2])?).launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// assert_eq!(x.read(&stream)?, [3.0, 6.0]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn all_reduce_in_place<'a, T: Element>(
        &'a mut self,
        data: ViewMut<'a, T, 2>,
    ) -> AllReduce<'a, T> {
        self.all_reduce(View::new(data.layout)).output(data)
    }

    /// Loads the kernels for another element type than that of the options.
    ///
    /// Otherwise its first call loads them, which is slow, cannot be captured in a graph, and stalls
    /// until the timeout if another rank is already waiting in the same CUDA context.
    pub fn prepare<T: Element>(&self) -> Result<()> {
        Collectives::prepare(self.comm.workspace()?, T::TYPE)
    }

    /// The algorithm that [`Algorithm::Auto`] stands for with this input and a whole residual.
    pub fn auto_algorithm<T: Element>(&self, input: View<'_, T, 2>) -> Result<Algorithm> {
        let (state, [tokens, hidden]) = (self.comm.workspace()?, input.shape());
        let matrix = Checker::new(&Uses::new(&self.comm.device), input.shape()).matrix::<T>(
            "input",
            Some(input.layout),
            Access::Read,
        )?;
        check_size("input", tokens, row_bytes(T::TYPE, hidden))?;
        if input.layout.is_empty() {
            return Ok(self.collectives.rule(state, 0, false).algorithm);
        }
        let symmetric = state.symmetric(matrix, tokens as u32, hidden * size_of::<T>());
        Ok(self
            .collectives
            .rule(state, tokens * row_bytes(T::TYPE, hidden), symmetric.is_some())
            .algorithm)
    }
}

impl<'a, T: Element> AllReduce<'a, T> {
    epilogue_methods!(2);

    /// Adds a residual of which each rank keeps only its own rows, and updates those in place to `z`.
    /// Each rank then runs the epilogue on its rows alone. It needs [`Algorithm::TwoShot`], which
    /// `Auto` then takes, and replaces any other residual.
    pub fn add_sharded_residual(mut self, residual: &'a mut ShardedResidual<'_, T>) -> Self {
        self.sharded = Some(residual.layout_for(self.group));
        self.is_stale = residual.has_others().then_some(&mut residual.guard.is_stale);
        self
    }

    /// Stores `y`, rounded to `T` first, with the bytes of [`Device::quantize`](crate::Device::quantize).
    /// This can be had together with [`Self::output`].
    ///
    /// It lacks only what needs more than a row: `Fp8PerBlock` and `compute_global_scale`, and also
    /// `clamp` and `row_sums`.
    pub fn quantize(self, to: QuantizedMut<'a, 2>) -> Self {
        Self { quantized: Some(to), ..self }
    }

    /// Chooses the algorithm. Ranks that choose differently get [`Error::OutOfStep`].
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Whether a kernel may start while the one before it finishes (programmatic dependent
    /// launch, from `sm_90`). It reads nothing until then, so this is safe, and on by default.
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues its kernels. It neither allocates nor waits, so it can be
    /// captured in a graph. When they have finished, the input may be overwritten.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let (uses, stream) = (&Uses::new(&self.group.comm.device), stream.into());
        let (checked, Self { algorithm, dependent, .. }) = (self.check(uses), &self);
        let (algorithm, dependent) = (*algorithm, *dependent);
        counted_call(&mut self.group.comm, stream, |comm| {
            comm.workspace()?;
            let (call, info) = checked.as_ref().map_err(Error::clone)?;
            self.group.collectives.enqueue(
                comm,
                (uses, stream),
                dependent,
                info,
                |chain| match call {
                    Some(call) => chain.all_reduce(call, algorithm),
                    None => chain.handshake(),
                },
            )
        })?;
        self.is_stale.into_iter().for_each(|is_stale| *is_stale = true);
        Ok(())
    }

    /// Enqueues [`Algorithm::LamportTwoShot`] up to where every rank has sent its sums. Other work on
    /// the stream can then run while they travel, and [`Deferred::finish`] does the rest.
    ///
    /// The message must fit that algorithm in [one piece](crate::GroupOptions::one_shot_limit).
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// // On each of two ranks:
    /// let mut x = device.upload(&[1.0f32, 2.0])?;
    /// let sums = group.all_reduce_in_place(x.view_mut([1, 2])?).launch_deferred(&stream)?;
    /// // Work that does not touch `x` goes here.
    /// sums.finish()?;
    /// group.synchronize(&stream)?;
    /// assert_eq!(x.read(&stream)?, [2.0, 4.0]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn launch_deferred(self, stream: impl Into<StreamRef<'a>>) -> Result<Deferred<'a>> {
        let (uses, stream, dependent) =
            (Uses::new(&self.group.comm.device), stream.into(), self.dependent);
        let checked = self.check(&uses).and_then(|checked| self.check_deferred().map(|()| checked));
        let (call, info) = counted_call(&mut self.group.comm, stream, |comm| {
            let (call, info) = checked?;
            self.group.collectives.enqueue(comm, (&uses, stream), dependent, &info, |chain| {
                match &call {
                    Some(call) => chain.lamport_exchange(call),
                    None => chain.handshake(),
                }
            })?;
            Ok((call, info))
        })?;
        self.group.comm.workspace_mut()?.defers = call.is_some();
        Ok(Deferred { group: self.group, uses, stream, dependent, call, info })
    }

    fn check_deferred(&self) -> Result<()> {
        if !matches!(self.algorithm, Algorithm::Auto | Algorithm::LamportTwoShot) {
            let problem =
                format!("is {:?}, but only LamportTwoShot can be deferred", self.algorithm);
            return Err(Error::argument("algorithm", problem));
        }
        if self.sharded.is_some() {
            return Err(Error::argument(
                "residual",
                "is sharded, but a deferred call needs it whole",
            ));
        }
        Ok(())
    }

    /// The kernels' operands, which are `None` if the call is valid and has no elements.
    fn check(&self, uses: &Uses) -> Result<(Option<Call>, CallInfo)> {
        let (shape @ [tokens, columns], mut steps) = (self.input.shape(), self.epilogue);
        if let Some(residual) = &self.sharded {
            if steps.residual_out.is_some() {
                return Err(Error::argument(
                    "residual_out",
                    "is given, but the residual is sharded",
                ));
            }
            (steps.residual, steps.updates_residual) = (Some(residual.clone()?), true);
        }
        let mut checker = Checker::new(uses, shape);
        let input = checker.matrix::<T>("input", Some(self.input.layout), Access::Read)?;
        check_size("input", tokens, row_bytes(T::TYPE, columns))?;
        let (epilogue, plain) = steps.operands::<T>(&mut checker)?;
        let stores_y = steps.output.is_some() || self.quantized.is_some();
        if !stores_y && (steps.norm.is_some() || !steps.stores_z()) {
            return Err(Error::argument("output", "is missing; call `output`, `quantize` or both"));
        }
        let (quantized, padding, scale_columns) = match &self.quantized {
            Some(to) => to.for_all_reduce(&mut checker)?,
            None => Zeroable::zeroed(),
        };
        let (rows, sharded) = (
            RowParams { shape: checker.walked(), epilogue, plain, quantized },
            self.sharded.is_some(),
        );
        let call = Call { element: T::TYPE, columns, input, rows, padding, scale_columns, sharded };
        let problem = match self.algorithm {
            Algorithm::Auto | Algorithm::TwoShot => None,
            _ if sharded => Some("a sharded residual needs TwoShot"),
            Algorithm::TwoShotPull if !call.is_plain() => Some("that does only the plain sum"),
            _ => None,
        };
        let outputs = [
            output(plain, tokens, call.exact_row_bytes()),
            output(epilogue.residual_out, tokens, call.exact_row_bytes()),
            output(quantized.codes, tokens, call.code_row_bytes()),
            self.quantized.as_ref().map_or(Zeroable::zeroed(), QuantizedMut::written_scales),
        ];
        let info = CallInfo::new(Operation::AllReduce, T::TYPE as u64, shape, outputs);
        match problem {
            Some(problem) => {
                Err(Error::argument("algorithm", format!("is {:?}, but {problem}", self.algorithm)))
            }
            None => Ok(((!self.input.layout.is_empty()).then_some(call), info)),
        }
    }
}
