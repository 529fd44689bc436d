//! A map for the look-ups that every access makes.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// Its keys are the simulator's own numbers, so one multiplication is hash enough.
pub(crate) type Numbered<V> = HashMap<u64, V, BuildHasherDefault<Multiply>>;

#[derive(Default)]
pub(crate) struct Multiply(u64);

impl Hasher for Multiply {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, number: u64) {
        self.0 = (self.0 ^ number).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    /// A product's high bits are its best mixed, and the table indexes by the low ones.
    #[inline]
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }
}

/// Faster than `entry` where the key is nearly always there.
#[inline]
pub(crate) fn get_or_insert<V>(map: &mut Numbered<V>, key: u64, new: impl FnOnce() -> V) -> &mut V {
    if !map.contains_key(&key) {
        return map.entry(key).or_insert_with(new);
    }
    map.get_mut(&key).expect("the key is there")
}
