//! The identity of a launch in the race check.

#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    pub(super) name: &'static str,
    pub(super) gpu: usize,
    pub(super) stream: u32,
}
