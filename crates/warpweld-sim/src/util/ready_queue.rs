//! The threads of a cluster that can run, and the order in which they do.

/// On average, this many neighbouring threads run in turn before the choice jumps elsewhere.
const RUN_LENGTH: u8 = 16;

/// A random queue in which neighbouring threads mostly run one after another, as a warp's lanes do.
/// Neighbours touch neighbouring bytes, so a wholly random order would spend its time on cache
/// misses.
pub(crate) struct ReadyQueue {
    pub(crate) threads: Vec<usize>,
    last_position: usize,
    descends: bool,
}

impl ReadyQueue {
    pub(crate) fn all(threads: usize) -> Self {
        Self { threads: (0..threads).collect(), last_position: usize::MAX / 2, descends: false }
    }

    #[inline]
    pub(crate) fn take(&mut self, rng: &mut fastrand::Rng) -> Option<usize> {
        if self.threads.is_empty() {
            return None;
        }
        let mut position =
            self.last_position.wrapping_add_signed(if self.descends { -1 } else { 1 });
        if position >= self.threads.len() || rng.u8(..RUN_LENGTH) == 0 {
            (position, self.descends) = (rng.usize(..self.threads.len()), rng.bool());
        }
        self.last_position = position;
        Some(self.threads.swap_remove(position))
    }
}
