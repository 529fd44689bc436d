//! The settings that ranks compare when they join.

use bytemuck::{Pod, Zeroable};

use crate::dtype::ElementType;

/// What all ranks' settings must share.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Summary {
    /// The bytes of each rank's workspace.
    pub workspace: u64,
    pub element: u64,
    pub message: u64,
    pub area: u64,
    pub one_shot: u64,
    pub rules: u64,
    pub load_reduce: u64,
}

impl Summary {
    /// Each setting's name and value.
    pub fn described(&self) -> Vec<(&'static str, String)> {
        let rules = match self.rules {
            0 => "the default".into(),
            digest => format!("a table with the digest {digest:x}"),
        };
        let load_reduce = ["none", "F32", "Element"].get(self.load_reduce as usize);
        let elements = [ElementType::F16, ElementType::Bf16, ElementType::F32];
        let element = elements.into_iter().find(|&element| element as u64 == self.element);
        vec![
            ("the element type", element.map_or("another", ElementType::name).into()),
            ("the largest message", format!("{} bytes", self.message)),
            ("the largest message's shape", format!("one that needs {} bytes", self.area)),
            ("the one-shot limit", format!("{} bytes", self.one_shot)),
            ("the rules", rules),
            ("`load_reduce`", load_reduce.copied().unwrap_or("another").into()),
        ]
    }
}
