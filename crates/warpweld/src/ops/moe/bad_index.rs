//! Turns an index that a kernel found out of range into an error.

use std::sync::atomic::Ordering;

use warpweld_simt::global::DevPtr;

use crate::backend::HostWords;
use crate::device::Device;
use crate::device::failures::ErrorFlag;
use crate::error::{Error, Result};

/// The address at which this device's kernels report a bad index. The first use in a context allocates it.
pub(super) fn bad_index_record(device: &Device) -> Result<DevPtr<u64>> {
    device.error_record(2, BadIndex).map(DevPtr::new)
}

/// Two words of host memory. The first is 0, or one more than the token whose index was bad. The second is
/// that index.
struct BadIndex(Box<dyn HostWords>);

impl ErrorFlag for BadIndex {
    fn check(&self) -> Result<()> {
        let words = self.0.words();
        let Some(token) = words[0].load(Ordering::Acquire).checked_sub(1) else { return Ok(()) };
        let problem = format!(
            "holds {} for token {token}, which is neither -1 nor a row of the experts' outputs; that \
             token's results are NaN, so correct the index and call `Device::clear_error`",
            words[1].load(Ordering::Relaxed) as i32
        );
        Err(Error::argument("indices", problem))
    }

    fn clear(&self) {
        self.0.words()[0].store(0, Ordering::Relaxed);
    }
}
