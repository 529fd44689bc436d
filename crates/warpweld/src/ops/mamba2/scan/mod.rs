//! The call that runs the recurrence, by chunks or token by token.

mod launch;

use std::marker::PhantomData;

use super::states::{Given, StateTensors};
use super::{PByN, Sequences};
use crate::tensor::Layout;
use crate::{Device, Element, Half, View, ViewMut};

/// A scan or a decode step that is being described. Nothing happens before [`launch`](Self::launch).
///
/// For each sequence and head, token by token, with `b` and `c` those of the head's group:
///
/// ```text
/// d    = clamp(softplus(dt + dt_bias), dt_min, dt_max)
/// s    = exp(a d) s + d x bᵀ
/// y    = (s c + D x) silu(z)
/// ```
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Scan<'a, T> {
    device: &'a Device,
    by_chunks: bool,
    x: Layout<3>,
    dt: Layout<2>,
    a: Layout<1>,
    b: Layout<3>,
    c: Layout<3>,
    y: Layout<3>,
    options: Options<'a>,
    element: PhantomData<&'a mut [T]>,
}

#[derive(Debug, Default)]
struct Options<'a> {
    sequences: Option<Sequences<'a>>,
    states: StateTensors<4>,
    dt_bias: Option<Layout<1>>,
    softplus: bool,
    dt_limits: Option<[f32; 2]>,
    skip: Option<Skip>,
    z: Option<Layout<3>>,
    scratch: Option<Layout<1>>,
    never_splits: bool,
    never_in_bulk: bool,
    independent: bool,
}

#[derive(Clone, Copy, Debug)]
enum Skip {
    PerHead(Layout<1>),
    PerChannel(Layout<2>),
}

impl Device {
    /// Starts describing the Mamba-2 scan of whole prompts, on tensor cores. By default the tokens are
    /// one sequence, which starts from zeros.
    ///
    /// `x` and `y` are `[tokens, heads, P]`, `dt` is `[tokens, heads]`, `a` is `[heads]`, and `b` and `c`
    /// are `[tokens, groups, N]`. P and N are multiples of 8, and N is at most 256. A model's `a` is
    /// `-exp(A_log)`; with minus infinity, a head forgets its state at every token.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (ones, a) = (device.upload(&[bf16::ONE; 24])?, device.upload(&[0.0f32])?);
    /// let (mut y, mut state) = (device.zeros::<bf16>(24)?, device.zeros::<f32>(64)?);
    /// let (x, dt) = (ones.view([3, 1, 8])?, ones.view([3, 8])?.narrow(1, 0..1)?);
    /// device
    ///     .scan(x, dt, a.view([1])?, x, x, y.view_mut([3, 1, 8])?)
    ///     .last_states(PByN(state.view_mut([1, 1, 8, 8])?))
    ///     .launch(&stream)?;
    /// assert_eq!(state.read(&stream)?, [3.0; 64]);
    /// assert_eq!(y.read(&stream)?[16].to_f32(), 24.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn scan<'a, T: Half>(
        &'a self,
        x: View<'a, T, 3>,
        dt: View<'a, T, 2>,
        a: View<'a, f32, 1>,
        b: View<'a, T, 3>,
        c: View<'a, T, 3>,
        y: ViewMut<'a, T, 3>,
    ) -> Scan<'a, T> {
        let [x, b, c, y] = [x.layout, b.layout, c.layout, y.layout];
        let (dt, a, options) = (dt.layout, a.layout, Options::default());
        Scan { device: self, by_chunks: true, x, dt, a, b, c, y, options, element: PhantomData }
    }

    /// Starts describing the same recurrence as [`Self::scan`], for sequences of one token or a few.
    /// It runs token by token in `f32`. By default each token is a sequence of its own. It never splits
    /// a sequence, so [`Scan::scratch`] and [`Scan::split`] are allowed and have no effect.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (ones, a) = (device.upload(&[bf16::ONE; 8])?, device.upload(&[0.0f32])?);
    /// let (mut y, mut pool) = (device.zeros::<bf16>(8)?, device.upload(&[5.0f32; 2 * 64])?);
    /// let (x, dt) = (ones.view([1, 1, 8])?, ones.view([1, 8])?.narrow(1, 0..1)?);
    /// let slots = device.upload(&[1])?;
    /// device
    ///     .decode_step(x, dt, a.view([1])?, x, x, y.view_mut([1, 1, 8])?)
    ///     .sequences(Sequences::equal(1).slots(slots.view([1])?))
    ///     .state_pool(PByN(pool.view_mut([2, 1, 8, 8])?))
    ///     .launch(&stream)?;
    /// assert_eq!(pool.read(&stream)?[63..65], [5.0, 6.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn decode_step<'a, T: Half>(
        &'a self,
        x: View<'a, T, 3>,
        dt: View<'a, T, 2>,
        a: View<'a, f32, 1>,
        b: View<'a, T, 3>,
        c: View<'a, T, 3>,
        y: ViewMut<'a, T, 3>,
    ) -> Scan<'a, T> {
        Scan { by_chunks: false, ..self.scan(x, dt, a, b, c, y) }
    }
}

fn given<S: Element>(name: &'static str, layout: Layout<4>) -> Option<Given<4>> {
    Some(Given { name, layout, element: S::TYPE })
}

impl<'a, T: Half> Scan<'a, T> {
    /// Divides the tokens into sequences, and names their slots.
    pub fn sequences(mut self, sequences: Sequences<'a>) -> Self {
        self.options.sequences = Some(sequences);
        self
    }

    /// Adds a number for each head to `dt`.
    pub fn dt_bias(mut self, bias: View<'a, f32, 1>) -> Self {
        self.options.dt_bias = Some(bias.layout);
        self
    }

    /// Whether `dt` goes through softplus after its bias. By default it does not.
    pub fn dt_softplus(mut self, softplus: bool) -> Self {
        self.options.softplus = softplus;
        self
    }

    /// Clamps `dt` after its softplus. The limits default to 0 and infinity, in the decode step too.
    /// They cannot be negative.
    pub fn dt_limits(mut self, min: f32, max: f32) -> Self {
        self.options.dt_limits = Some([min, max]);
        self
    }

    /// Adds `D x`, with a `D` for each head.
    pub fn skip(mut self, d: View<'a, f32, 1>) -> Self {
        self.options.skip = Some(Skip::PerHead(d.layout));
        self
    }

    /// Adds `D x`, with a `D` of `[heads, P]`.
    pub fn skip_per_channel(mut self, d: View<'a, f32, 2>) -> Self {
        self.options.skip = Some(Skip::PerChannel(d.layout));
        self
    }

    /// Multiplies the output by `silu(z)`, where `z` has the shape of `x`.
    pub fn gate(mut self, z: View<'a, T, 3>) -> Self {
        self.options.z = Some(z.layout);
        self
    }

    /// Updates states in place, and takes the checkpoints. It is `[slots, heads, P, N]`.
    ///
    /// A call's states all have one type, whatever `T` is. Each is dense and aligned to 16 bytes, but
    /// slots may lie any distance apart. In 16 bits they are rounded stochastically, so that they keep
    /// decaying; the same inputs still give the same bits.
    ///
    /// The next three methods each take over one of the pool's roles.
    pub fn state_pool<S: Element>(mut self, pool: PByN<ViewMut<'a, S, 4>>) -> Self {
        self.options.states.pool = given::<S>("state_pool", pool.0.layout);
        self
    }

    /// Reads the starting states from here. Given a pool in this way alone, a call leaves it as it is.
    pub fn initial_states<S: Element>(mut self, states: PByN<View<'a, S, 4>>) -> Self {
        self.options.states.initial = given::<S>("initial_states", states.0.layout);
        self
    }

    /// Writes the last states here. An empty sequence's is its starting state.
    pub fn last_states<S: Element>(mut self, states: PByN<ViewMut<'a, S, 4>>) -> Self {
        self.options.states.last = given::<S>("last_states", states.0.layout);
        self
    }

    /// Writes the [checkpoints](Sequences::checkpoints) here.
    pub fn checkpoint_states<S: Element>(mut self, states: PByN<ViewMut<'a, S, 4>>) -> Self {
        self.options.states.checkpoint = given::<S>("checkpoint_states", states.0.layout);
        self
    }

    /// Memory for the states at which long sequences are split: at least
    /// [`Device::scan_scratch_bytes`], aligned to 16. What it holds does not matter.
    pub fn scratch(mut self, scratch: ViewMut<'a, u8, 1>) -> Self {
        self.options.scratch = Some(scratch.layout);
        self
    }

    /// Whether a long sequence of few heads is split over more of the GPU, as it is by default.
    ///
    /// Without, there is no scratch, and a batch that fills the GPU anyway is faster. The two ways round
    /// differently, so choosing by the batch makes a sequence's bits depend on its batch-mates.
    pub fn split(mut self, split: bool) -> Self {
        self.options.never_splits = !split;
        self
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(mut self, dependent: bool) -> Self {
        self.options.independent = !dependent;
        self
    }

    #[cfg(feature = "internals")]
    pub(crate) fn never_in_bulk(mut self) -> Self {
        self.options.never_in_bulk = true;
        self
    }
}
