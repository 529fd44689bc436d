//! The copies that the proxy thread makes.

use std::sync::Arc;

use crate::backend::RawStream;
use crate::device::{Device, Stream, StreamRef};
use crate::error::Result;

/// The stream on which the proxy makes its copies.
#[derive(Clone)]
pub(super) struct CopyStream {
    pub device: Device,
    raw: RawStream,
    _stream: Arc<Stream>,
}

impl CopyStream {
    pub fn new(device: &Device, stream: &Arc<Stream>) -> Result<Self> {
        let raw = StreamRef::from(&**stream).on(device)?;
        Ok(Self { device: device.clone(), raw, _stream: Arc::clone(stream) })
    }

    /// # Safety
    /// Both ranges must be device or pinned memory, and must stay live until [`Self::finish`]
    /// returns.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller keeps both ranges live until the stream has been waited for, and
        // `_stream` keeps `raw` valid.
        unsafe { self.device.backend().copy(self.raw, to, from, bytes as usize) }
    }

    pub fn finish(&self) -> Result<()> {
        self.device.backend().synchronize(self.raw)
    }
}
