//! The map look-up that every simulated access makes.

use rustc_hash::FxHashMap;

/// Like `entry(key).or_insert_with(new)`, but faster when the key is nearly always present.
#[inline]
pub(crate) fn get_or_insert<V>(
    map: &mut FxHashMap<u64, V>,
    key: u64,
    new: impl FnOnce() -> V,
) -> &mut V {
    if !map.contains_key(&key) {
        return map.entry(key).or_insert_with(new);
    }
    map.get_mut(&key).expect("the key is there")
}
