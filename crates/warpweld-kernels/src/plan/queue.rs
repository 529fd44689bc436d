//! The proxy's FIFO, which serves all port channels of a rank. It is a ring in host memory that
//! blocks fill and the proxy thread drains.

use bytemuck::{Pod, Zeroable};

/// The number of requests that the ring holds. A block that finds it full waits.
pub const LENGTH: u32 = 256;
/// The offset of two words, for even and for odd handshakes. The proxy sends a tag that it finds there to
/// all peers, and zeroes the word.
pub const TAGS: u64 = 64;
/// The offset of the ring. The queue's first word is the number of requests that have completed.
pub const RING: u64 = 128;

/// One entry of the ring.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Request {
    /// The destination: an address, or an offset in the workspace of a peer whose memory this rank
    /// has not mapped.
    pub to: u64,
    /// The source address, or 0 for a signal, which adds one to the counter at `to`.
    pub from: u64,
    /// The number of bytes to copy.
    pub bytes: u64,
    /// The rank that owns the destination.
    pub peer: u32,
    /// The request's sequence number, counted from 1. It is stored last, and publishes the entry.
    pub number: u32,
}
