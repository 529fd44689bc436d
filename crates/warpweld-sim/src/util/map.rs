//! The hash map that every simulated access looks into.

use std::collections::HashMap;
use std::hash::BuildHasher;

use rustc_hash::FxHasher;

/// A map whose keys are the simulator's own numbers, so that a fast hash with no random seed is enough.
pub(crate) type IdMap<V> = HashMap<u64, V, InlineFx>;

/// Stands in for `FxBuildHasher`, whose method is not `#[inline]`. A development build optimises this
/// crate but not `rustc-hash`, and that call then slows the simulator by several percent.
#[derive(Clone, Default)]
pub(crate) struct InlineFx;

impl BuildHasher for InlineFx {
    type Hasher = FxHasher;

    #[inline]
    fn build_hasher(&self) -> FxHasher {
        const { FxHasher::default() }
    }
}

/// Like `entry(key).or_insert_with(new)`, but faster when the key is nearly always present.
#[inline]
pub(crate) fn get_or_insert<V>(map: &mut IdMap<V>, key: u64, new: impl FnOnce() -> V) -> &mut V {
    if !map.contains_key(&key) {
        return map.entry(key).or_insert_with(new);
    }
    map.get_mut(&key).expect("the key is there")
}
