// Written by `cargo xtask ptx`.
&[
    [module!("slow_copy.sm_80.ptx"), module!("slow_copy.sm_90.ptx"), module!("slow_copy.sm_90.ptx"), module!("slow_copy.sm_90.ptx")],
    [module!("probe_arithmetic.sm_80.ptx"), module!("probe_arithmetic.sm_90.ptx"), module!("probe_arithmetic.sm_90.ptx"), module!("probe_arithmetic.sm_90.ptx")],
    [module!("probe_lanes.sm_80.ptx"), module!("probe_lanes.sm_90.ptx"), module!("probe_lanes.sm_90.ptx"), module!("probe_lanes.sm_90.ptx")],
    [module!("probe_exchanges.sm_80.ptx"), module!("probe_exchanges.sm_90.ptx"), module!("probe_exchanges.sm_90.ptx"), module!("probe_exchanges.sm_90.ptx")],
    [module!("sweep_conversions.sm_80.ptx"), module!("sweep_conversions.sm_90.ptx"), module!("sweep_conversions.sm_90.ptx"), module!("sweep_conversions.sm_100a.ptx")],
    [module!("probe_tiles_bf16.sm_80.ptx"), module!("probe_tiles_bf16.sm_90.ptx"), module!("probe_tiles_bf16.sm_90a.ptx"), module!("probe_tiles_bf16.sm_90.ptx")],
    [module!("probe_tiles_f16.sm_80.ptx"), module!("probe_tiles_f16.sm_90.ptx"), module!("probe_tiles_f16.sm_90a.ptx"), module!("probe_tiles_f16.sm_90.ptx")],
]
