//! The kernels of a group that do no arithmetic.

use crate::collective::{CopyParams, CountParams, add_to_count, copy};

kernels! {
    comm:

    /// Moves the ranks' shards bit for bit. With nothing to move, it is a barrier.
    copy_shards(CopyParams), max_threads [768] = copy;
    /// Adds to the rank's count of handshakes.
    count_handshakes(CountParams), max_threads [1024] = add_to_count;
}
