//! Enums for kernel parameters.

/// Defines an enum as a `u32` with named constants. A kernel's parameters must be `Pod`, which means that
/// any bits are valid, and so they cannot hold a Rust enum.
macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $choice:ident = $value:literal,)* }) => {
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
        pub struct $name(u32);

        impl $name {
            $($(#[$about])* pub const $choice: Self = Self($value);)*
        }
    };
}

pub(crate) use choices;
