//! Declares the kernels of a device crate. Start with [`entry_points!`](crate::entry_points).

use core::marker::PhantomData;

/// A kernel, as the builder, the host and the simulator see it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The kernel's PTX symbol.
    pub name: &'static str,
    /// The kernel's index in its crate's `ENTRIES`.
    pub index: usize,
    /// The launch bound: the kernel's registers are capped so that an SM holds this many threads.
    pub max_threads: u32,
    /// The launch bound on `sm_90a`, where a kernel may have more warpgroups, which trade registers.
    pub max_threads_on_sm90a: u32,
    /// Runs one simulated thread, given the bytes of the parameter struct.
    #[doc(hidden)]
    pub simulate: unsafe fn(&[u8]),
}

impl Entry {
    /// The most threads in a CTA: `max_threads`, or half of that if it is more than 1024.
    pub fn largest_block(&self) -> u32 {
        in_one_block(self.max_threads)
    }

    /// The most threads in a CTA on `sm_90a`.
    pub fn largest_block_on_sm90a(&self) -> u32 {
        in_one_block(self.max_threads_on_sm90a)
    }
}

fn in_one_block(threads: u32) -> u32 {
    threads / threads.div_ceil(1024).max(1)
}

/// An [`Entry`] that remembers its parameter type.
#[derive(Debug)]
pub struct Kernel<P> {
    /// The kernel's description, with no type parameter.
    pub entry: Entry,
    params: PhantomData<fn(P)>,
}

impl<P> Kernel<P> {
    #[doc(hidden)]
    pub const fn declared(
        name: &'static str,
        index: usize,
        [max_threads, max_threads_on_sm90a]: [u32; 2],
        simulate: unsafe fn(&[u8]),
    ) -> Self {
        let entry = Entry { name, index, max_threads, max_threads_on_sm90a, simulate };
        Self { entry, params: PhantomData }
    }
}

/// Reads a parameter struct back from its bytes.
#[doc(hidden)]
pub fn read_params<P: bytemuck::Pod>(bytes: &[u8]) -> P {
    bytemuck::pod_read_unaligned(bytes)
}

/// Declares a crate's kernels as `name(Params), max_threads N = function;`, where the function is
/// an `unsafe fn(&Params)`, and `N` is its [launch bound](Entry::max_threads). `max_threads N, on sm_90a M`
/// gives that target another bound.
///
/// On `nvptx64` each kernel becomes a PTX entry point, for which the crate needs `#![feature(abi_ptx)]`.
/// Elsewhere each becomes a static [`Kernel`] of that name, and `ENTRIES` lists them all.
#[macro_export]
macro_rules! entry_points {
    ($($name:ident($params:ty), max_threads $threads:literal $(, on sm_90a $more:literal)? = $body:expr;)*) => {
        $(
            #[cfg(target_arch = "nvptx64")]
            #[unsafe(no_mangle)]
            unsafe extern "ptx-kernel" fn $name(params: $params) {
                // SAFETY: launching is unsafe, and the launcher promises this function's conditions.
                unsafe { $body(&params) }
            }

            #[cfg(not(target_arch = "nvptx64"))]
            #[doc = concat!("Runs `", stringify!($body), "`.")]
            #[allow(non_upper_case_globals)]
            pub static $name: $crate::entry::Kernel<$params> = $crate::entry::Kernel::declared(
                stringify!($name),
                EntryIndex::$name as usize,
                [$threads, [$($more,)? $threads][0]],
                // SAFETY: launching is unsafe, and the launcher promises this function's conditions.
                |bytes| unsafe { $body(&$crate::entry::read_params(bytes)) },
            );
        )*

        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(non_camel_case_types)]
        enum EntryIndex { $($name),* }

        /// Every kernel of this crate.
        #[cfg(not(target_arch = "nvptx64"))]
        pub static ENTRIES: &[&$crate::entry::Entry] = &[$(&$name.entry),*];
    };
}
