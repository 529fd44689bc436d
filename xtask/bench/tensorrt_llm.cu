// Gives the benchmark a C entry to TensorRT-LLM's quantizers, as FlashInfer's wheel carries them.
// Not part of the library.

#include <cpp/common/envUtils.cpp>
#include <cpp/common/logger.cpp>
#include <cpp/common/stringUtils.cpp>
#include <cpp/common/tllmException.cpp>
#include <cpp/kernels/quantization.cu>

using namespace tensorrt_llm::kernels;

// Matches `Call` in src/quant/tensorrt_llm.rs.
struct Call {
  void *input, *codes, *scales, *stream;
  int64_t rows, columns;
  int fp8, per_token;
};

extern "C" int tensorrt_llm_quantize(const Call* call) try {
  auto input = static_cast<const __nv_bfloat16*>(call->input);
  auto scales = static_cast<float*>(call->scales);
  auto stream = static_cast<cudaStream_t>(call->stream);
  auto per_token = [&](auto* codes) {
    invokePerTokenQuantization(codes, input, call->rows, call->columns, nullptr, scales, nullptr, {}, stream);
  };
  if (!call->per_token) {
    invokeQuantization(static_cast<int8_t*>(call->codes), input, call->rows * call->columns, scales, stream, INT_MAX);
  } else if (call->fp8) {
    per_token(static_cast<__nv_fp8_e4m3*>(call->codes));
  } else {
    per_token(static_cast<int8_t*>(call->codes));
  }
  return cudaGetLastError();
} catch (const std::exception&) {
  return cudaErrorUnknown;
}
