//! Expands the table: to PTX entry points for the GPU, and to statics for the host and the simulator.

/// Expands the rows of one operation. See [the table](super) for the syntax.
macro_rules! kernels {
    (
        $operation:ident:
        $(
            $(#[$doc:meta])+
            $variant:ident($params:ty) $(, packs $packs:literal)?,
            max_threads [$($($type:ident:)? $threads:literal),+] $(, on sm_90a $more:literal)?
            = $body:expr;
        )*
    ) => {
        $(
            variant! {
                $(#[$doc])+ $operation $variant($params) [$($($type:)? $threads),+]
                [$($packs)?] [$($more)?] $body
            }
        )*

        #[cfg(not(target_arch = "nvptx64"))]
        pub(super) const SYMBOLS: &[&str] = &[$($(symbol!($operation $variant $($type)?)),+),*];

        #[cfg(not(target_arch = "nvptx64"))]
        pub(super) const ENTRIES: &[&warpweld_simt::entry::Entry] =
            &[$($(&$variant$(.of(dtype!($type)))?.entry),+),*];
    };
}

/// Joins the operations' lists, which gives each kernel its index.
macro_rules! operations {
    ($($operation:ident,)+) => {
        #[cfg(not(target_arch = "nvptx64"))]
        const COUNT: usize = 0 $(+ $operation::SYMBOLS.len())+;

        #[cfg(not(target_arch = "nvptx64"))]
        const SYMBOLS: &[&str] = &variant::concat::<_, COUNT>(&[$($operation::SYMBOLS),+]);

        /// Every kernel of this crate, in the order of the table.
        #[cfg(not(target_arch = "nvptx64"))]
        pub static ENTRIES: &[&warpweld_simt::entry::Entry] =
            &variant::concat::<_, COUNT>(&[$($operation::ENTRIES),+]);
    };
}

/// Expands one row: first a row with no input type, then one with a kernel for each type.
macro_rules! variant {
    (
        $(#[$doc:meta])+ $operation:ident $variant:ident($params:ty) [$threads:literal]
        [] $more:tt $body:expr
    ) => {
        #[cfg(target_arch = "nvptx64")]
        const _: () = kernel!(symbol!($operation $variant), $params, $threads $more, $body);

        $(#[$doc])+
        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(non_upper_case_globals)]
        pub static $variant: warpweld_simt::entry::Kernel<$params> =
            kernel!(symbol!($operation $variant), $params, $threads $more, $body);
    };
    (
        $(#[$doc:meta])+ $operation:ident $variant:ident($params:ty)
        [$($type:ident: $threads:literal),+] [$($packs:literal)?] $more:tt $body:expr
    ) => {
        #[cfg(target_arch = "nvptx64")]
        const _: () = {
            $(const PACKS: usize = $packs;)?
            $({
                type T = $crate::element::$type;
                kernel!(symbol!($operation $variant $type), $params, $threads $more, $body)
            })+
        };

        $(#[$doc])+
        #[cfg(not(target_arch = "nvptx64"))]
        #[allow(non_upper_case_globals)]
        pub static $variant: $crate::table::Variant<$params> = {
            const PACKS: usize = [$($packs,)? 0][0];
            $crate::table::Variant {
                packs: PACKS as u32,
                kernels: &[$({
                    type T = $crate::element::$type;
                    let kernel =
                        kernel!(symbol!($operation $variant $type), $params, $threads $more, $body);
                    (dtype!($type), kernel)
                }),+],
            }
        };
    };
}

/// Defines a PTX entry point.
#[cfg(target_arch = "nvptx64")]
macro_rules! kernel {
    ($symbol:expr, $params:ty, $threads:literal $more:tt, $body:expr) => {{
        #[unsafe(export_name = $symbol)]
        unsafe extern "ptx-kernel" fn entry(params: $params) {
            // SAFETY: launching is unsafe, and the launcher promises this function's conditions.
            unsafe { $body(&params) }
        }
    }};
}

/// Describes a kernel to the host, the builder and the simulator.
#[cfg(not(target_arch = "nvptx64"))]
macro_rules! kernel {
    ($symbol:expr, $params:ty, $threads:literal [$($more:literal)?], $body:expr) => {
        warpweld_simt::entry::Kernel::<$params>::declared(
            $symbol,
            $crate::table::variant::index_of($symbol, $crate::table::SYMBOLS),
            [$threads, [$($more,)? $threads][0]],
            // SAFETY: launching is unsafe, and the launcher promises this function's conditions.
            |bytes| unsafe { $body(&warpweld_simt::entry::read_params(bytes)) },
        )
    };
}

/// Joins the parts of a PTX symbol with underscores.
macro_rules! symbol {
    ($first:ident $($rest:ident)+) => {
        concat!(stringify!($first), $("_", stringify!($rest)),+)
    };
}

/// The `DType` of an input type.
#[cfg(not(target_arch = "nvptx64"))]
macro_rules! dtype {
    ($type:ident) => {
        <$crate::element::$type as $crate::element::Input>::DTYPE
    };
}
