//! The epilogue's arithmetic, cut into the phases that the schedules call.
//!
//! They come in this order, and the types that pass between them are opaque to a schedule:
//!
//! | Phase | For | If | Gives |
//! |---|---|---|---|
//! | `load_inputs` | a pack | | [`Inputs`] |
//! | `add_bias` | a pack | | `s` |
//! | `sandwich_term` | a pack | `has_sandwich` | a term of a sum over the row |
//! | `sandwich_stats` | a row | `has_sandwich` | [`RowStats`] |
//! | `load_sandwich`, `sandwich` | a pack | `has_sandwich` | `s` |
//! | `compute_z` | a pack | | [`Z`] |
//! | `stats_term` | a pack | `has_norm` | a term of a sum over the row |
//! | `update_stats` | a row | `has_norm` | [`RowStats`], or a request for another sum |
//! | `load_weights`, `normalise` | a pack | `has_norm` | `y` |
//! | `round_z` | a pack | no norm | `y` |
//!
//! `store_z` may come at any time after `compute_z`. Elements past the row's end stay zero, because the sums
//! and the quantizer's maxima take them in. NaN stays NaN, because it marks a failed call.

use core::array::from_fn;
use core::marker::PhantomData;

use bytemuck::Zeroable;

use super::mixed::Mixed;
use super::norms::{RowStats, inverse_root, sum_of_squares};
use super::params::{Epilogue, F32Operands};
use super::steps::{StepSet, Steps};
use crate::element::{Element, Floats, add};
use crate::matrix::{Matrix, PackCoord, settled};

/// An epilogue in a kernel that has activations of type `T` and the steps `E`.
pub(crate) struct EpiloguePhases<'a, T, E> {
    params: &'a Epilogue,
    kernel: PhantomData<(T, E)>,
}

/// The operands that a pack of `z` needs beside `s`, as far as they are loaded early.
#[derive(Clone, Copy, Zeroable)]
#[zeroable(bound = "")]
pub(crate) struct Inputs<T: Element> {
    bias: Mixed<T>,
    branch: T::Pack,
    residual: Mixed<T>,
}

/// The vectors of a norm for one pack, as far as they are loaded early.
#[derive(Clone, Copy, Zeroable)]
#[zeroable(bound = "")]
pub(crate) struct Weights<T: Element> {
    gamma: Mixed<T>,
    beta: Mixed<T>,
}

/// A pack of `z`. A kernel uses `floats` if it has [`Steps::F32_Z`], and otherwise the smaller `packed`.
#[derive(Clone, Copy, Zeroable)]
#[zeroable(bound = "")]
pub(crate) struct Z<T: Element> {
    packed: T::Pack,
    floats: Floats,
}

impl<T: Element> Z<T> {
    /// The same pack, hidden from the compiler. It then widens the pack again, and does not keep the wider
    /// values in registers meanwhile.
    #[cfg_attr(gpu, inline(always))]
    pub fn afresh(self) -> Self {
        Self { packed: settled::<T>(self.packed), ..self }
    }
}

/// A vector that serves every row.
#[derive(Clone, Copy)]
struct Vector {
    step: Steps,
    matrix: Matrix,
    is_f32: bool,
}

impl Epilogue {
    /// The phases, for a kernel that has the steps `E`. The simulator panics if those cannot do the call.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn phases<T: Element, E: StepSet>(&self) -> EpiloguePhases<'_, T, E> {
        #[cfg(not(gpu))]
        assert!(E::serves(self.steps()), "the host chose a kernel that has other steps");
        EpiloguePhases { params: self, kernel: PhantomData }
    }
}

/// The phases up to `z`.
impl<T: Element, E: StepSet> EpiloguePhases<'_, T, E> {
    /// Whether [`Self::prefetch`] has anything to do.
    #[cfg_attr(gpu, inline(always))]
    pub fn has_inputs(&self) -> bool {
        self.has(Steps::RESIDUAL)
    }

    /// Asks the L2 cache for the residual that [`Self::load_inputs`] will load.
    ///
    /// # Safety
    /// [`Self::has_inputs`] is true, and the pack exists.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn prefetch(&self, at: PackCoord) {
        let at = PackCoord { pack: at.pack << u32::from(self.residual_is_f32()), ..at };
        // SAFETY: the residual is given, and has every pack that exists.
        unsafe { self.params.residual.address::<T>(at).cast::<u16>().prefetch() }
    }

    /// Like [`Self::prefetch`], for a pack that need not exist, and that another thread may be writing.
    ///
    /// # Safety
    /// A residual that is given has the pack if that exists.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn prefetch_for_others(&self, at: PackCoord) {
        if E::POSSIBLE.contains(Steps::RESIDUAL) && !Self::KEEPS_FLOATS {
            let wanted = self.if_on(Steps::RESIDUAL, at).exists;
            // SAFETY: the residual holds `T`s, and is prefetched only if it has the pack.
            unsafe { self.params.residual.address::<T>(at).cast::<u16>().prefetch_if(wanted) }
        }
    }

    /// Issues the loads for [`Self::add_bias`] and [`Self::compute_z`].
    ///
    /// # Safety
    /// The previous kernel has finished, and every operand that is given has this pack if it exists.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_inputs(&self, at: PackCoord) -> Inputs<T> {
        let Epilogue { residual, branch, .. } = self.params;
        let mut inputs = Inputs::zeroed();
        // SAFETY: an operand is read only if its step is on, and then it is given.
        unsafe {
            if E::POSSIBLE.contains(Steps::RESIDUAL) {
                let at = self.if_on(Steps::RESIDUAL, at);
                inputs.residual =
                    Mixed::load(residual, at, Self::KEEPS_FLOATS, self.residual_is_f32());
            }
            if E::POSSIBLE.contains(Steps::BRANCH) {
                inputs.branch = branch.load::<T>(self.if_on(Steps::BRANCH, at));
            }
            inputs.bias = self.load_early(self.bias(), at);
        }
        inputs
    }

    /// Adds the bias to a pack of `s`, if there is one.
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_bias(&self, at: PackCoord, s: T::Pack, inputs: Inputs<T>) -> T::Pack {
        if !self.has(Steps::BIAS) {
            return s;
        }
        // SAFETY: the bias is given, so it has this pack if that exists.
        let bias = unsafe { self.load_late(self.bias(), at, inputs.bias) };
        if self.bias().is_f32 {
            T::round(add(T::widen(s), bias.widen(true)))
        } else {
            T::add(s, bias.narrow())
        }
    }

    /// Whether `s` is normalised, which takes a sum over each row.
    #[cfg_attr(gpu, inline(always))]
    pub fn has_sandwich(&self) -> bool {
        self.has(Steps::SANDWICH)
    }

    /// A pack's term of the sandwich norm's sum.
    #[cfg_attr(gpu, inline(always))]
    pub fn sandwich_term(&self, s: T::Pack) -> f32 {
        sum_of_squares(T::widen(s))
    }

    /// What [`Self::sandwich`] needs, from the total of a row's terms.
    #[cfg_attr(gpu, inline(always))]
    pub fn sandwich_stats(&self, total: f32) -> RowStats {
        let mut stats = RowStats::new();
        stats.inverse = inverse_root(total / self.params.hidden + self.params.sandwich_eps);
        stats
    }

    /// Issues the loads for [`Self::sandwich`].
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_sandwich(&self, at: PackCoord) -> Weights<T> {
        // SAFETY: the weights are one of those operands.
        let gamma = unsafe { self.load_early(self.sandwich_gamma(), at) };
        Weights { gamma, beta: Zeroable::zeroed() }
    }

    /// Normalises a pack of `s`.
    ///
    /// # Safety
    /// [`Self::has_sandwich`] is true, and the conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sandwich(
        &self,
        at: PackCoord,
        s: T::Pack,
        stats: &RowStats,
        weights: Weights<T>,
    ) -> T::Pack {
        // SAFETY: the weights are given, so they have this pack if that exists.
        let gamma = unsafe { self.weights(self.sandwich_gamma(), at, weights) };
        let s = T::widen(s);
        T::round(from_fn(|i| s[i] * stats.inverse * gamma[i]))
    }

    /// Computes a pack of `z` from a pack of `s` that has been through the phases above.
    #[cfg_attr(gpu, inline(always))]
    pub fn compute_z(&self, at: PackCoord, mut s: T::Pack, inputs: Inputs<T>) -> Z<T> {
        if E::POSSIBLE == Steps::NONE {
            // The sink would reuse the widened values below, which would then take registers until it runs.
            return Z { packed: s, ..Z::zeroed() };
        }
        let Epilogue { own_factor, branch_factor, scale, .. } = *self.params;
        if self.has(Steps::BRANCH) {
            let own = Self::scaled(at, s, own_factor);
            s = T::add(own, Self::scaled(at, inputs.branch, branch_factor));
        }
        if self.has(Steps::SCALE) {
            s = Self::scaled(at, s, scale);
        }
        let mut z = Z { packed: s, floats: T::widen(s) };
        if self.has(Steps::RESIDUAL) {
            z.floats = add(z.floats, inputs.residual.widen(self.residual_is_f32()));
            if !self.z_is_f32() {
                z.packed = if E::ADDS_NARROW {
                    T::add(s, inputs.residual.narrow())
                } else {
                    T::round(z.floats)
                };
                z.floats = T::widen(z.packed);
            }
        }
        z
    }

    /// Stores a pack of `z`, if the call asks for that.
    ///
    /// # Safety
    /// The pack exists and is this thread's, and the thread will not load its inputs again.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_z(&self, at: PackCoord, z: Z<T>) {
        let to = &self.params.residual_out;
        if self.has(Steps::STORE_Z) {
            // SAFETY: `residual_out` has every pack that exists, and no other thread touches this one.
            unsafe {
                if Self::KEEPS_FLOATS {
                    Mixed::<T>::store(to, at, self.z_is_f32(), z.floats);
                } else {
                    to.store::<T>(at, z.packed);
                }
            }
        }
    }

    /// [`Self::store_z`] for a warp's packs in a row of `packs`. They need not exist.
    ///
    /// # Safety
    /// The whole warp calls this, with consecutive, whole and aligned packs from an even one on. A barrier has
    /// followed its last loads of their inputs.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_z_by_warp(&self, at: PackCoord, packs: u32, z: Z<T>) {
        // SAFETY: `residual_out` has every pack that exists, and no other warp touches these.
        unsafe {
            if Self::KEEPS_FLOATS && E::CERTAIN.contains(Steps::F32_Z) {
                if self.has(Steps::STORE_Z) {
                    Mixed::<T>::store_by_pairs(&self.params.residual_out, at, packs, z.floats);
                }
            } else if at.exists {
                self.store_z(at, z);
            }
        }
    }

    /// Multiplies a pack, and rounds.
    #[cfg_attr(gpu, inline(always))]
    fn scaled(at: PackCoord, pack: T::Pack, factor: f32) -> T::Pack {
        // A negative factor would turn the zeros past the row's end into -0.
        let (values, factor) = (T::widen(pack), if at.exists { factor } else { 1.0 });
        T::round(at.zero_past_end(from_fn(|i| values[i] * factor)))
    }
}

/// The phases from `z` to `y`.
impl<T: Element, E: StepSet> EpiloguePhases<'_, T, E> {
    /// Whether `z` is normalised, which takes sums over each row.
    #[cfg_attr(gpu, inline(always))]
    pub fn has_norm(&self) -> bool {
        self.has(Steps::NORM)
    }

    /// A pack's term of the row's next sum. It is 0 for a pack that does not exist.
    #[cfg_attr(gpu, inline(always))]
    pub fn stats_term(&self, stats: &RowStats, at: PackCoord, z: Z<T>) -> f32 {
        stats.term::<E>(self.params, at, Self::widen_z(z))
    }

    /// Whether the norm's second sum is that of the squares of `z`, so that a schedule may start it early.
    #[cfg_attr(gpu, inline(always))]
    pub fn sums_squares_second(&self) -> bool {
        RowStats::sums_squares_second::<E>(self.params)
    }

    /// What [`Self::stats_term`] gives for that sum.
    #[cfg_attr(gpu, inline(always))]
    pub fn squares_term(&self, z: Z<T>) -> f32 {
        sum_of_squares(Self::widen_z(z))
    }

    /// Takes in the total of a row's terms, and returns whether the norm needs another sum over the row.
    ///
    /// RMSNorm takes one sum. LayerNorm takes two, or four for some rows. A row that is done may go on
    /// summing beside one that is not, because that leaves its statistics as they are.
    #[cfg_attr(gpu, inline(always))]
    pub fn update_stats(&self, stats: &mut RowStats, total: f32) -> bool {
        stats.update::<E>(self.params, total)
    }

    /// Asks the L2 cache for a pack of `gamma`, if it exists. The previous kernel may still be running.
    ///
    /// # Safety
    /// If there is a norm, its weights have the pack if that exists.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn prefetch_weights(&self, at: PackCoord) {
        if E::CERTAIN.contains(Steps::NORM) && !E::POSSIBLE.contains(Steps::F32_WEIGHTS) {
            // SAFETY: there is a norm, whose weights are `T`s.
            unsafe { self.params.gamma.address::<T>(at).cast::<u16>().prefetch_if(at.exists) }
        }
    }

    /// Like [`Self::prefetch_weights`], in a kernel that tests whether there is a norm.
    ///
    /// # Safety
    /// The conditions of [`Self::prefetch_weights`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn prefetch_any_weights(&self, at: PackCoord) {
        if self.has(Steps::NORM) {
            let at = PackCoord { pack: at.pack << u32::from(self.gamma().is_f32), ..at };
            // SAFETY: there is a norm, whose weights have the pack if that exists.
            unsafe { self.params.gamma.address::<T>(at).cast::<u16>().prefetch_if(at.exists) }
        }
    }

    /// Issues the loads for [`Self::normalise`].
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_weights(&self, at: PackCoord) -> Weights<T> {
        // SAFETY: both vectors are among those operands.
        unsafe {
            let gamma = self.load_early(self.gamma(), at);
            Weights { gamma, beta: self.load_early(self.beta(), at) }
        }
    }

    /// Computes a pack of `y`, once the row's statistics are complete.
    ///
    /// # Safety
    /// [`Self::has_norm`] is true, and the conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn normalise(
        &self,
        at: PackCoord,
        z: Z<T>,
        stats: &RowStats,
        weights: Weights<T>,
    ) -> T::Pack {
        // SAFETY: a vector is read only if it is given, and then it has this pack if that exists.
        unsafe {
            let (z, gamma) = (Self::widen_z(z), self.weights(self.gamma(), at, weights));
            stats.normalise::<T, E>(
                self.params,
                at,
                [z, gamma],
                #[cfg_attr(gpu, inline(always))]
                || self.values(self.beta(), at, weights.beta),
            )
        }
    }

    /// A pack of `y` if there is no norm.
    #[cfg_attr(gpu, inline(always))]
    pub fn round_z(&self, z: Z<T>) -> T::Pack {
        if Self::KEEPS_FLOATS { T::round(z.floats) } else { z.packed }
    }

    #[cfg_attr(gpu, inline(always))]
    fn widen_z(z: Z<T>) -> Floats {
        if Self::KEEPS_FLOATS { z.floats } else { T::widen(z.packed) }
    }
}

/// The operands.
impl<T: Element, E: StepSet> EpiloguePhases<'_, T, E> {
    const KEEPS_FLOATS: bool = T::LINES == 1 && E::POSSIBLE.contains(Steps::F32_Z);
    const TAKES_F32_WEIGHTS: bool = T::LINES == 1 && E::POSSIBLE.contains(Steps::F32_WEIGHTS);

    #[cfg_attr(gpu, inline(always))]
    fn has(&self, step: Steps) -> bool {
        self.params.has::<E>(step)
    }

    /// The same pack, which does not exist unless the call uses `step`.
    #[cfg_attr(gpu, inline(always))]
    fn if_on(&self, step: Steps, at: PackCoord) -> PackCoord {
        PackCoord { exists: at.exists & self.has(step), ..at }
    }

    #[cfg_attr(gpu, inline(always))]
    fn z_is_f32(&self) -> bool {
        Self::KEEPS_FLOATS & self.has(Steps::F32_Z)
    }

    #[cfg_attr(gpu, inline(always))]
    fn residual_is_f32(&self) -> bool {
        Self::KEEPS_FLOATS & self.params.f32_operands.contains(F32Operands::RESIDUAL)
    }

    #[cfg_attr(gpu, inline(always))]
    fn vector(&self, step: Steps, operand: F32Operands, matrix: Matrix) -> Vector {
        let is_f32 = Self::TAKES_F32_WEIGHTS & self.params.f32_operands.contains(operand);
        Vector { step, matrix, is_f32 }
    }

    #[cfg_attr(gpu, inline(always))]
    fn bias(&self) -> Vector {
        self.vector(Steps::BIAS, F32Operands::BIAS, Matrix::vector(self.params.bias.base))
    }

    #[cfg_attr(gpu, inline(always))]
    fn sandwich_gamma(&self) -> Vector {
        self.vector(Steps::SANDWICH, F32Operands::SANDWICH, Matrix::vector(self.params.sandwich))
    }

    #[cfg_attr(gpu, inline(always))]
    fn gamma(&self) -> Vector {
        self.vector(Steps::NORM, F32Operands::GAMMA, self.params.gamma)
    }

    #[cfg_attr(gpu, inline(always))]
    fn beta(&self) -> Vector {
        self.vector(Steps::BETA, F32Operands::BETA, self.params.beta)
    }

    /// Loads a pack of a vector, or gives zeros if it is not given.
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, vector: Vector, at: PackCoord) -> Mixed<T> {
        if !E::POSSIBLE.contains(vector.step) {
            return Zeroable::zeroed();
        }
        let at = self.if_on(vector.step, at);
        // SAFETY: the vector is read only if its step is on, and then it is given.
        unsafe { Mixed::load(&vector.matrix, at, Self::TAKES_F32_WEIGHTS, vector.is_f32) }
    }

    /// Issues the load of a vector, if the kernel loads that one early.
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_early(&self, vector: Vector, at: PackCoord) -> Mixed<T> {
        let is_early = E::EARLY.contains(vector.step);
        // SAFETY: the caller's conditions are those of `load`.
        if is_early { unsafe { self.load(vector, at) } } else { Zeroable::zeroed() }
    }

    /// A pack of a vector, given what [`Self::load_early`] has returned for it.
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_late(&self, vector: Vector, at: PackCoord, early: Mixed<T>) -> Mixed<T> {
        // SAFETY: the caller's conditions are those of `load`.
        if E::EARLY.contains(vector.step) { early } else { unsafe { self.load(vector, at) } }
    }

    /// The same pack, widened.
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn values(&self, vector: Vector, at: PackCoord, early: Mixed<T>) -> Floats {
        // SAFETY: the caller's conditions are those of `load_late`.
        unsafe { self.load_late(vector, at, early) }.widen(vector.is_f32)
    }

    /// A pack of a norm's weights, with the weight bias added.
    ///
    /// # Safety
    /// The conditions of [`Self::load_inputs`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn weights(&self, gamma: Vector, at: PackCoord, early: Weights<T>) -> Floats {
        // SAFETY: the caller's conditions are those of `values`.
        let gamma = unsafe { self.values(gamma, at, early.gamma) };
        if !self.has(Steps::WEIGHT_BIAS) {
            return gamma;
        }
        at.zero_past_end(from_fn(|i| self.params.weight_bias + gamma[i]))
    }
}
