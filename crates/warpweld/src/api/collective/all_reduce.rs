//! The builder of the all-reduce, which is fused with the epilogue and a quantizer.
//!
//! It only fills an [`AllReduceArgs`]. The call continues in [`launch::all_reduce`].

use std::marker::PhantomData;

use super::residual::ShardedResidual;
use crate::api::epilogue::epilogue_methods;
use crate::api::moe::Experts;
use crate::api::quantize::QuantizedMut;
use crate::device::StreamRef;
use crate::dtype::Element;
use crate::error::Result;
use crate::group::Group;
use crate::ops::collective::args::AllReduceArgs;
use crate::ops::collective::{Algorithm, Deferred, launch};
use crate::ops::epilogue::args::Residual;
use crate::tensor::{TensorMut, View, ViewMut};

/// The builder of an all-reduce. Nothing happens before [`launch`](Self::launch).
///
/// ```text
/// s = the sum of every rank's input      in f32, in rank order, rounded once
/// z = s + residual                       after a bias, a sandwich norm, a branch and a scale, if given
/// y = norm(z) + beta                     or z
/// codes, scales = quantize(y)
/// ```
///
/// Matrices are `[tokens, hidden]`, with any row stride. Through raw views, `output` or
/// `residual_out` may be the very same view as `input` or the residual. Nothing else may overlap.
///
/// An operand in a [symmetric buffer](Group::symmetric_zeros) may be read or written by the other
/// ranks directly, so it must have the same offset and stride on all ranks.
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct AllReduce<'a, T, I = ()> {
    group: &'a mut Group,
    args: AllReduceArgs<'a>,
    /// A sharded residual replaces any other, whichever is added first, so it joins `args` at the launch.
    sharded_residual: Option<TensorMut<'a>>,
    /// The [`Experts`], if they are the input. They are large, so a call that has none does not carry them.
    experts: I,
    element: PhantomData<T>,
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
    #[inline]
    pub fn all_reduce<'a, T: Element>(&'a mut self, input: View<'a, T, 2>) -> AllReduce<'a, T> {
        AllReduce::new(self, AllReduceArgs::new(input.into()), ())
    }

    /// Starts describing a sum in which `data` is both the input and the output.
    /// A vector of any length is one row.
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
    #[inline]
    pub fn all_reduce_in_place<'a, T: Element>(
        &'a mut self,
        data: ViewMut<'a, T, 2>,
    ) -> AllReduce<'a, T> {
        // The input is named, so that it stays `data` even if the caller replaces the output.
        let data = TensorMut::from(data);
        AllReduce::new(self, AllReduceArgs::with_defaults(Some(data.0), Some(data)), ())
    }

    /// Starts describing a sum of every rank's MoE finalize. It gives the same bits as
    /// [`Device::moe_finalize`](crate::Device::moe_finalize) followed by [`Self::all_reduce`], and at decode
    /// sizes it is one kernel. All ranks must make this call, but their experts may differ in all but the
    /// numbers of tokens and columns.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(1, 2))?;
    /// # let stream = device.stream()?;
    /// // Each of two ranks has one of the token's two experts.
    /// let indices = device.upload(if group.rank() == 0 { &[0, -1] } else { &[-1, 0] })?;
    /// let (outputs, weights) = (device.upload(&[1.0f32, 2.0])?, device.upload(&[0.5f32, 3.0])?);
    /// let mut y = device.zeros::<f32>(2)?;
    ///
    /// let experts = Experts::new(outputs.view([1, 2])?, indices.view([1, 2])?).weights(weights.view([1, 2])?);
    /// group.all_reduce_moe(experts).output(y.view_mut([1, 2])?).launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// assert_eq!(y.read(&stream)?, [3.5, 7.0]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn all_reduce_moe<'a, T: Element>(
        &'a mut self,
        experts: Experts<'a, T>,
    ) -> AllReduce<'a, T, Experts<'a, T>> {
        AllReduce::new(self, AllReduceArgs::with_defaults(None, None), experts)
    }

    /// The algorithm that [`Algorithm::Auto`] stands for with this input, if the residual is not sharded.
    pub fn auto_algorithm<T: Element>(&self, input: View<'_, T, 2>) -> Result<Algorithm> {
        AllReduceArgs::new(input.into()).auto_algorithm(self)
    }
}

impl<'a, T: Element, I> AllReduce<'a, T, I> {
    #[inline]
    fn new(group: &'a mut Group, args: AllReduceArgs<'a>, experts: I) -> Self {
        Self { group, args, sharded_residual: None, experts, element: PhantomData }
    }

    epilogue_methods!(2);

    /// Adds a residual of which each rank keeps only its own rows, and updates those in place to `z`.
    /// Each rank then runs the epilogue on its rows alone. A sharded residual replaces any other, and needs
    /// [`Algorithm::TwoShot`], which `Auto` then takes.
    #[inline]
    pub fn add_sharded_residual(self, residual: &'a mut ShardedResidual<'_, T>) -> Self {
        self.add_sharded(residual)
    }

    /// Does what [`Self::add_sharded_residual`] does, with a residual of `f32`. Then `z` is not rounded to `T`.
    #[inline]
    pub fn add_sharded_residual_f32(self, residual: &'a mut ShardedResidual<'_, f32>) -> Self {
        self.add_sharded(residual)
    }

    #[inline]
    fn add_sharded<Z: Element>(mut self, residual: &'a mut ShardedResidual<'_, Z>) -> Self {
        self.sharded_residual = Some(residual.view.reborrow().into());
        self.args.residual_shard = Some(&mut residual.shard);
        self
    }

    /// Rounds `y` to `T`, quantizes it, and stores the same bytes as
    /// [`Device::quantize`](crate::Device::quantize) would. It can be combined with [`Self::output`].
    ///
    /// The all-reduce lacks `Fp8PerBlock`, `clamp`, `row_sums` and padded codes. NVFP4's global scale is
    /// either given for the tensor, or computed for each token.
    #[inline]
    pub fn quantize(mut self, to: QuantizedMut<'a, 2>) -> Self {
        self.args.quantized = Some(to.into());
        self
    }

    /// Chooses the algorithm. Ranks that choose differently get
    /// [`Error::OutOfStep`](crate::Error::OutOfStep).
    #[inline]
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.args.algorithm = algorithm;
        self
    }

    /// Sets whether kernels use programmatic dependent launch (PDL), which lets a kernel start while the
    /// one before it finishes. It takes `sm_90`. A kernel reads no operand until its predecessor has
    /// finished, so PDL is safe, and it is on by default.
    #[doc(alias = "pdl")]
    #[inline]
    pub fn dependent_launch(mut self, dependent: bool) -> Self {
        self.args.dependent_launch = dependent;
        self
    }

    #[inline]
    fn apply_sharded_residual(&mut self) {
        if let Some(residual) = self.sharded_residual.take() {
            self.args.epilogue.residual = Some(Residual::InPlace(residual));
        }
    }
}

impl<'a, T: Element> AllReduce<'a, T> {
    /// Checks the call and enqueues its kernels. It neither allocates nor waits, so it can be
    /// captured in a graph. When the kernels have finished, the input may be overwritten.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.apply_sharded_residual();
        self.args.launch(self.group, stream)
    }

    /// Enqueues [`Algorithm::LamportTwoShot`] up to the point where every rank has sent its sums. Other work on
    /// the stream can then run while the sums travel, and [`Deferred::finish`] does the rest.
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
    #[inline]
    pub fn launch_deferred(mut self, stream: impl Into<StreamRef<'a>>) -> Result<Deferred<'a>> {
        self.apply_sharded_residual();
        self.args.launch_deferred(self.group, stream)
    }
}

impl<'a, T: Element> AllReduce<'a, T, Experts<'a, T>> {
    /// Checks the call and enqueues its kernels. It neither allocates nor waits, so it can be captured in a graph.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.apply_sharded_residual();
        AllReduceArgs { experts: Some(&self.experts.args), ..self.args }.launch(self.group, stream)
    }

    /// Enqueues the finalize and the exchange of [`Algorithm::LamportTwoShot`], and leaves the epilogue to
    /// [`Deferred::finish`], as for any other input.
    #[inline]
    pub fn launch_deferred(mut self, stream: impl Into<StreamRef<'a>>) -> Result<Deferred<'a>> {
        self.apply_sharded_residual();
        let args = AllReduceArgs { experts: Some(&self.experts.args), ..self.args };
        launch::all_reduce_deferred(
            &mut self.group.comm,
            &self.group.collectives,
            &args,
            stream.into(),
        )
    }
}

impl<'a> AllReduceArgs<'a> {
    /// Checks the arguments and enqueues the kernels, as [`AllReduce::launch`] does.
    #[inline]
    pub fn launch<'s>(
        &mut self,
        group: &mut Group,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        launch::all_reduce(&mut group.comm, &group.collectives, self, stream.into())
    }

    /// Enqueues the exchange and leaves the epilogue for later, as [`AllReduce::launch_deferred`] does.
    #[inline]
    pub fn launch_deferred(
        self,
        group: &'a mut Group,
        stream: impl Into<StreamRef<'a>>,
    ) -> Result<Deferred<'a>> {
        launch::all_reduce_deferred(&mut group.comm, &group.collectives, &self, stream.into())
    }

    /// The algorithm that [`Algorithm::Auto`] stands for with these arguments. Of the tensors, it checks
    /// only the input.
    pub fn auto_algorithm(&self, group: &Group) -> Result<Algorithm> {
        launch::auto_algorithm(&group.comm, &group.collectives, self)
    }
}
