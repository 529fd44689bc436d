//! What a group is made for.

use std::time::Duration;

use crate::Element;
use crate::collective::Settings;

/// How to make a [`Group`](crate::Group). All ranks must agree on all but the timeout and the cap
/// on blocks.
#[derive(Clone, Debug)]
pub struct GroupOptions {
    pub(crate) collectives: Settings,
    pub(super) timeout: Duration,
}

impl GroupOptions {
    /// For messages of up to `max_tokens` rows of `hidden` elements of `T`, whose kernels are loaded
    /// when the group is made.
    ///
    /// Any other shape or type may be sent. A larger message goes through in pieces.
    pub fn new<T: Element>(max_tokens: usize, hidden: usize) -> Self {
        let collectives = Settings::new(T::TYPE, max_tokens, hidden);
        Self { collectives, timeout: Duration::from_secs(60) }
    }

    /// How long a kernel, or the group's drop, waits for another rank. The default is a minute.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}
