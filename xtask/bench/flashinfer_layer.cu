// Gives the benchmark a C entry to FlashInfer's norms and activations. Not part of the library.

#include <flashinfer/activation.cuh>
#include <flashinfer/norm.cuh>

using T = nv_bfloat16;
using Fp8 = __nv_fp8_e4m3;

// These match `Kernel` and `Call` in src/layer/flashinfer.rs.
enum Kernel { Rms, AddRms, AddRmsToGroups, Gemma, AddGemma, Layer, Heads, SwiGlu, GeGlu };

struct Call {
  T *input, *residual, *gamma, *beta, *output;
  Fp8* codes;
  float* scales;
  cudaStream_t stream;
  float eps;
  uint32_t rows, heads, columns, stride, multiprocessors, dependent;
};

__device__ __forceinline__ float silu(const float& x) { return x / (1.0f + __expf(-x)); }

__device__ __forceinline__ float gelu(const float& x) {
  return 0.5f * x * (1.0f + flashinfer::math::tanh(0.79788456f * (x + 0.044715f * x * x * x)));
}

// FlashInfer's launcher is a Python template, so this chooses the grid by the same rule.
template <float (*activation)(const float&)>
static cudaError_t gated(const Call& call) {
  using namespace flashinfer::activation;
  using flashinfer::ceil_div;
  constexpr uint32_t vector = 8;
  const uint32_t vectors = call.columns / vector, threads = std::min(vectors, 256u);
  const auto blocks_for_each_row = [&](uint32_t each) { return each * call.multiprocessors / call.rows; };
  uint32_t split = 1;
  const bool few_rows = call.rows < 2 * call.multiprocessors;
  if (few_rows) {
    const uint32_t for_two_vectors = std::min(ceil_div(vectors, 2 * threads), blocks_for_each_row(4));
    split = std::min(std::max(blocks_for_each_row(2), for_two_vectors), ceil_div(vectors, threads));
  }
  cudaLaunchAttribute dependent{cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = call.dependent;
  const cudaLaunchConfig_t config{call.rows * split, threads, 0, call.stream, &dependent, 1};
  const auto launch = [&](auto kernel, auto... more) {
    return cudaLaunchKernelEx(&config, kernel, call.output, call.input, call.columns, more...);
  };
  if (few_rows && vectors > threads * split) return launch(act_and_mul_split_kernel<T, activation, vector, 2>, split);
  if (split > 1) return launch(act_and_mul_split_kernel<T, activation, vector, 1>, split);
  return launch(act_and_mul_kernel<T, activation, vector>);
}

// Kernels that add a residual overwrite their input, so they take it from `output`.
static cudaError_t launch(Kernel kernel, const Call& call) {
  using namespace flashinfer::norm;
  const auto [x, residual, gamma, beta, y, codes, scales, stream, eps, rows, heads, d, stride, _, pdl] = call;
  switch (kernel) {
    case Rms: return RMSNorm(x, gamma, y, rows, d, d, d, eps, pdl, stream);
    case AddRms: return FusedAddRMSNorm(y, residual, gamma, rows, d, d, d, eps, pdl, stream);
    case AddRmsToGroups:
      return FusedAddRMSNormFP8BlockQuant(x, residual, gamma, codes, scales, y, rows, d, d, d, d, d,
                                          (rows + 3) / 4 * 4, eps, pdl, stream);
    case Gemma: return GemmaRMSNorm(x, gamma, y, rows, d, d, d, eps, pdl, stream);
    case AddGemma: return GemmaFusedAddRMSNorm(y, residual, gamma, rows, d, d, d, eps, pdl, stream);
    case Layer: return LayerNorm(x, gamma, beta, y, rows, d, eps, stream);
    case Heads: return QKRMSNorm(x, gamma, y, rows, heads, d, stride, d, x == y ? stride : heads * d, d, eps, pdl, stream);
    case SwiGlu: return gated<silu>(call);
    case GeGlu: return gated<gelu>(call);
  }
  return cudaErrorInvalidValue;
}

extern "C" int flashinfer_layer(Kernel kernel, const Call* call) try {
  const cudaError_t status = launch(kernel, *call), last = cudaGetLastError();
  return status != cudaSuccess ? status : last;
} catch (const std::exception&) {
  return cudaErrorUnknown;
}
