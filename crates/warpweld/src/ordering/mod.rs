//! Orders the streams that use one buffer.
