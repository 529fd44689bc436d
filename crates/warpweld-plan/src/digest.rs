//! How ranks compare what they were given, whichever compiler built each of them.

use serde::Serialize;
use siphasher::sip::SipHasher24;

/// SipHash-2-4, with a key of zeros, of the value in postcard's wire format.
///
/// Both are specified, and depend on neither the Rust release, the byte order nor the word size.
///
/// # Panics
/// If the value has no such encoding. Numbers, strings, vectors and what is derived from them do.
pub fn digest(value: &impl Serialize) -> u64 {
    SipHasher24::new().hash(&postcard::to_allocvec(value).expect("plain data has an encoding"))
}
