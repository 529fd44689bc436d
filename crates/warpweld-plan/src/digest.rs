//! A portable hash, by which ranks check that they were given the same plans and options.

use serde::Serialize;
use siphasher::sip::SipHasher24;

/// Returns SipHash-2-4, with a key of zeros, of the value in postcard's wire format.
///
/// The hash and the format are both specified, so the result does not depend on the Rust release,
/// the byte order or the word size.
///
/// # Panics
/// Panics if postcard cannot encode the value. It can encode numbers, strings, vectors and types
/// that derive `Serialize` from them.
pub fn digest(value: &impl Serialize) -> u64 {
    SipHasher24::new().hash(&postcard::to_allocvec(value).expect("plain data has an encoding"))
}
