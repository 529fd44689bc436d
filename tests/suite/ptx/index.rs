// Written by `cargo xtask ptx`.
&[
    [include_str!("slow_copy.sm_80.ptx"), include_str!("slow_copy.sm_90.ptx")],
    [include_str!("probe_arithmetic.sm_80.ptx"), include_str!("probe_arithmetic.sm_90.ptx")],
    [include_str!("probe_exchanges.sm_80.ptx"), include_str!("probe_exchanges.sm_90.ptx")],
]
