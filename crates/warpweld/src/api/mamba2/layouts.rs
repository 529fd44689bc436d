//! Wrappers by which a caller confirms the layout of its states. Where P equals N, the shape could not
//! reveal a transposed state.

/// Confirms that a view's states are `[.., heads, P, N]`, as mamba_ssm and vLLM keep them.
#[derive(Clone, Copy, Debug)]
pub struct PByN<V>(pub V);

/// Confirms that a view's states are `[.., heads, N, P]`, as TensorRT-LLM keeps them.
#[derive(Clone, Copy, Debug)]
pub struct NByP<V>(pub V);
