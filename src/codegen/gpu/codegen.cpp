#include "codegen/gpu/codegen.h"

#include <algorithm>

#include "codegen/gpu/nvrtc.h"
#include "runtime/gpu/code.h"
#include "support/error.h"

namespace ferrule::codegen {
namespace {

/// The least that OpenCL promises. CUDA allows more.
constexpr int64_t kMostArgumentBytes = 1024;

void checkArguments(const kernel::Function& function) {
  int64_t bytes = 0;
  for (size_t i = kernel::kFirstPassed; i < function.body.arguments.size(); ++i) {
    bytes += function.body.arguments[i].type.pointer ? 16 : 8;
  }
  if (bytes <= kMostArgumentBytes) return;
  throw Unsupported(
      "a kernel depends on more tensors and varying sizes than a GPU can be passed; "
      "let fewer sizes vary");
}

}  // namespace

runtime::Image compileForGpu(const std::vector<kernel::Function>& functions, const Gpu& gpu) {
  runtime::gpu::Code code;
  for (const kernel::Function& function : functions) {
    checkArguments(function);
    code.kernels.push_back({function.name, static_cast<uint32_t>(function.threads),
                            static_cast<uint32_t>(function.localBytes)});
    code.needsFloat64 |= kernel::usesFloat64(function.body);
  }
  std::string source = writeGpuSource(functions, gpu);
  const bool isCuda = gpu.api == Gpu::Api::Cuda;
  code.forms = isCuda ? compileCuda(source, gpu.architecture) : std::vector{std::move(source)};
  return {std::string(name(Target{.gpu = gpu})), runtime::gpu::encode(code),
          std::vector<uint64_t>(functions.size(), 0)};
}

}  // namespace ferrule::codegen
