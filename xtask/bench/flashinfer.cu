// Gives the benchmark a C entry to FlashInfer's one-shot all-reduce. Not part of the library.

#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>

using namespace flashinfer::trtllm_allreduce_fusion;
using Params = AllReduceFusionParams<nv_bfloat16>;

// Matches `Call` in src/all_reduce/flashinfer.rs.
struct Call {
  void *table, *input, *sum, *residual, *residual_out, *gamma, *codes, *decode_scale, *stream;
  float eps;
  int ranks, rank, tokens, hidden, trigger_at_end;
};

template <AllReduceFusionPattern pattern>
static cudaError_t launch(Params params) {
  constexpr bool f32_sum = true, dependent = true;
  params.pattern = pattern;
  switch (params.nranks) {
    case 2: return allreduce_fusion_kernel_launcher<pattern, nv_bfloat16, 2, f32_sum>(params, dependent);
    case 4: return allreduce_fusion_kernel_launcher<pattern, nv_bfloat16, 4, f32_sum>(params, dependent);
    case 8: return allreduce_fusion_kernel_launcher<pattern, nv_bfloat16, 8, f32_sum>(params, dependent);
    default: return cudaErrorInvalidValue;
  }
}

extern "C" int flashinfer_one_shot(const Call* call) try {
  Params params{};
  params.nranks = call->ranks;
  params.rank = call->rank;
  params.size = call->tokens * call->hidden;
  params.hidden_dim = call->hidden;
  params.workspace = static_cast<void**>(call->table);
  params.allreduce_in = call->input;
  params.allreduce_out = call->sum;
  params.residual_in = call->residual;
  params.residual_out = call->residual_out;
  params.quant_out = call->codes;
  params.rms_gamma = call->gamma;
  params.rms_eps = call->eps;
  params.scale_factor = static_cast<float*>(call->decode_scale);
  params.use_oneshot = true;
  params.stream = static_cast<cudaStream_t>(call->stream);
  params.trigger_completion_at_end = call->trigger_at_end;
  return call->sum ? launch<AllReduceFusionPattern::kAllReduce>(params)
                   : launch<AllReduceFusionPattern::kARResidualRMSNormFP8Quant>(params);
} catch (const std::exception&) {
  return cudaErrorUnknown;
}
