//! Places a chunked scan's layout in the shared memory of a running CTA.

use core::ops::Deref;

use warpweld_simt::shared::SharedPtr;

use crate::tile::ALIGNMENT;

/// A `Layout` at its address. Each scan adds the methods that find its own tiles.
#[derive(Clone, Copy)]
pub(crate) struct Storage<Layout> {
    layout: Layout,
    pub base: SharedPtr,
}

impl<Layout> Storage<Layout> {
    /// Places the layout at the first aligned address of the CTA's shared memory.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new(layout: Layout) -> Self {
        // SAFETY: the whole warp calls this function, as `kept` needs.
        Self { layout, base: unsafe { SharedPtr::base().aligned(ALIGNMENT).kept() } }
    }
}

impl<Layout> Deref for Storage<Layout> {
    type Target = Layout;

    #[cfg_attr(gpu, inline(always))]
    fn deref(&self) -> &Layout {
        &self.layout
    }
}
