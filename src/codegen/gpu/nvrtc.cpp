#include "codegen/gpu/nvrtc.h"

#include <algorithm>
#include <array>
#include <memory>

#include "runtime/gpu/driver.h"
#include "support/error.h"

namespace ferrule::codegen {
namespace {

using Handle = void*;

/// Each returns 0 on success.
struct Nvrtc {
  runtime::gpu::Driver library{
      {"libnvrtc.so", "libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"},
      "compiling for CUDA needs NVRTC",
      "install a CUDA build of torch, or the CUDA toolkit, or pip install nvidia-cuda-nvrtc"};
  int (*create)(Handle*, const char*, const char*, int, const char**,
                const char**) = library["nvrtcCreateProgram"];
  int (*destroy)(Handle*) = library["nvrtcDestroyProgram"];
  int (*compile)(Handle, int, const char* const*) = library["nvrtcCompileProgram"];
  int (*logSize)(Handle, size_t*) = library["nvrtcGetProgramLogSize"];
  int (*log)(Handle, char*) = library["nvrtcGetProgramLog"];
  int (*binarySize)(Handle, size_t*) = library["nvrtcGetCUBINSize"];
  int (*binary)(Handle, char*) = library["nvrtcGetCUBIN"];
  int (*ptxSize)(Handle, size_t*) = library["nvrtcGetPTXSize"];
  int (*ptx)(Handle, char*) = library["nvrtcGetPTX"];
  int (*countArchitectures)(int*) = library["nvrtcGetNumSupportedArchs"];
  int (*architectures)(int*) = library["nvrtcGetSupportedArchs"];
};

void check(int status) { FERRULE_CHECK(status == 0, "NVRTC failed with status ", status); }

/// The newest that NVRTC knows and the device runs.
int nearestArchitecture(const Nvrtc& nvrtc, int wanted) {
  int count = 0;
  check(nvrtc.countArchitectures(&count));
  std::vector<int> known(count);
  check(nvrtc.architectures(known.data()));
  std::erase_if(known, [&](int architecture) { return architecture > wanted; });
  if (!known.empty()) return std::ranges::max(known);
  throw InvalidInput(concat("this NVRTC no longer compiles for sm_", wanted,
                            "; install a torch or CUDA toolkit that supports the GPU"));
}

}  // namespace

std::vector<std::string> compileCuda(const std::string& source, int architecture) {
  static const Nvrtc nvrtc;
  const int nearest = nearestArchitecture(nvrtc, architecture);
  const bool isExact = nearest == architecture;
  Handle program = nullptr;
  check(nvrtc.create(&program, source.c_str(), "ferrule.cu", 0, nullptr, nullptr));
  const std::unique_ptr<Handle, int (*)(Handle*)> owner(&program, nvrtc.destroy);
  const auto read = [&](auto getSize, auto get) {
    size_t size = 0;
    check(getSize(program, &size));
    std::string text(size, '\0');
    check(get(program, text.data()));
    return text;
  };
  const std::string target = concat("--gpu-architecture=", isExact ? "sm_" : "compute_", nearest);
  const std::array options = {target.c_str(), "--fmad=false", "--std=c++17", "-w"};
  const int status = nvrtc.compile(program, options.size(), options.data());
  FERRULE_CHECK(status == 0, "NVRTC failed: ", read(nvrtc.logSize, nvrtc.log).substr(0, 2000));
  std::vector<std::string> forms;
  if (isExact) forms.push_back(read(nvrtc.binarySize, nvrtc.binary));
  forms.push_back(read(nvrtc.ptxSize, nvrtc.ptx));
  return forms;
}

}  // namespace ferrule::codegen
