// Stands in for libcuda and libnvrtc, under NVIDIA's own declarations, and runs kernels on the CPU.
//
// A stream does nothing until it is waited for, so a missing wait gives a wrong result.
#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <regex>
#include <string>
#include <utility>
#include <vector>

#include "shared.h"

namespace {

constexpr size_t kMemory = size_t{1} << 28;

struct State {
  std::map<CUstream, std::vector<std::function<void()>>> queues;
  std::map<CUstream, int> launches;
  std::map<CUdeviceptr, size_t> buffers;
  size_t allocated = 0;
  size_t transferred = 0;
  int contexts = 0;
  int modules = 0;
};

State& state() {
  static State& own = *new State;
  return own;
}

/// Ends the process unless the bytes lie in one buffer.
char* memoryAt(CUdeviceptr address, size_t bytes) {
  auto after = state().buffers.upper_bound(address);
  if (after == state().buffers.begin()) std::abort();
  if (const auto& [start, size] = *--after; address + bytes > start + size) std::abort();
  return reinterpret_cast<char*>(address & ~kOnDevice);  // NOLINT(performance-no-int-to-ptr)
}

CUresult inContext(const auto& action) {
  if (state().contexts <= 0) return CUDA_ERROR_INVALID_CONTEXT;
  action();
  return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  return inContext([&] { state().queues[stream].push_back(std::move(work)); });
}

template <typename T>
CUresult answer(T* place, std::type_identity_t<T> value) {
  *place = value;
  return CUDA_SUCCESS;
}

const std::string& sourceOf(nvrtcProgram program) {
  return *reinterpret_cast<std::string*>(program);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-identifier-naming)
extern "C" {

int emulatorLaunches(CUstream stream) { return state().launches[stream]; }
size_t emulatorTransferred() { return state().transferred; }
size_t emulatorAllocated() { return state().allocated; }

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult /*status*/, const char** text) {
  return answer(text, "an emulated error");
}
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) { return answer(bytes, 2 * kMemory); }

CUresult cuDeviceGetName(char* name, int length, CUdevice /*device*/) {
  std::strncpy(name, "emulator", length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const std::map<CUdevice_attribute, int> values = {
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 3},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 6}};
  return answer(value, values.at(attribute));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  return answer(context, reinterpret_cast<CUcontext>(&state()));
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return context != nullptr ? answer(&state().contexts, state().contexts + 1)
                            : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext* /*context*/) {
  return answer(&state().contexts, state().contexts - 1);
}

CUresult cuStreamSynchronize(CUstream stream) {
  return inContext([&] {
    for (const auto& work : std::exchange(state().queues[stream], {})) work();
  });
}

CUresult cuStreamIsCapturing(CUstream /*stream*/, CUstreamCaptureStatus* status) {
  return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuCtxSynchronize() {
  return inContext([] {
    for (const auto& queue : state().queues) cuStreamSynchronize(queue.first);
  });
}

// Other programs hold half of the memory.
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (state().allocated + bytes > kMemory) return CUDA_ERROR_OUT_OF_MEMORY;
  return inContext([&] {
    *address = reinterpret_cast<CUdeviceptr>(std::memset(new char[bytes], -1, bytes)) | kOnDevice;
    state().allocated += state().buffers[*address] = bytes;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return inContext([&] {
    delete[] memoryAt(address, 0);
    state().allocated -= state().buffers.extract(address).mapped();
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  state().transferred += bytes;
  return enqueue(stream, [=] { std::memcpy(memoryAt(to, bytes), from, bytes); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  state().transferred += bytes;
  return enqueue(stream, [=] { std::memcpy(to, memoryAt(from, bytes), bytes); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] { std::memcpy(memoryAt(to, bytes), memoryAt(from, bytes), bytes); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::string source = static_cast<const char*>(image);
  const std::string name =
      std::string(EMULATOR_FOLDER "/module") + std::to_string(++state().modules);
  std::ofstream file(name + ".cpp");
  file << "#include \"kernel.h\"\n" << source;
  const std::regex start(R"(KERNEL\((\d+)\) (\w+))");
  for (std::sregex_iterator found(source.begin(), source.end(), start), end; found != end;
       ++found) {
    file << "EXPORT(" << (*found)[2] << ", " << (*found)[1] << ")\n";
  }
  file.close();
  const std::string command = EMULATOR_COMPILE " '" + name + ".cpp' -o '" + name + ".so'";
  // NOLINTNEXTLINE(bugprone-command-processor)
  if (state().contexts <= 0 || std::system(command.c_str()) != 0) return CUDA_ERROR_INVALID_PTX;
  return answer(module, static_cast<CUmodule>(dlopen((name + ".so").c_str(), RTLD_NOW)));
}

CUresult cuModuleUnload(CUmodule module) {
  return inContext([&] { dlclose(module); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = static_cast<CUfunction>(dlsym(module, (std::string(name) + "_emulated").c_str()));
  return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned groupsY, unsigned groupsZ,
                        unsigned threads, unsigned threadsY, unsigned threadsZ, unsigned /*bytes*/,
                        CUstream stream, void** arguments, void** /*extra*/) {
  const auto* kernel = reinterpret_cast<const EmulatedKernel*>(function);
  const bool isLine = groupsY * groupsZ * threadsY * threadsZ == 1;
  if (!isLine || groups == 0 || threads > kernel->mostThreads) return CUDA_ERROR_INVALID_VALUE;
  std::vector<uint64_t> values(kernel->arguments);
  for (size_t i = 0; i < values.size(); ++i)
    std::memcpy(&values[i], arguments[i], sizeof(uint64_t));
  ++state().launches[stream];
  return enqueue(stream, [=]() mutable { kernel->launch(groups, threads, values.data()); });
}

// The "PTX" is the source. No architecture is the device's, so nobody asks for a cubin.
nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int /*count*/, const char* const* /*headers*/,
                               const char* const* /*names*/) {
  *program = reinterpret_cast<nvrtcProgram>(new std::string(source));
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete &sourceOf(*program);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram /*program*/, int /*count*/,
                                const char* const* options) {
  return options[0] == std::string("--gpu-architecture=compute_80") ? NVRTC_SUCCESS
                                                                    : NVRTC_ERROR_INVALID_OPTION;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  *size = sourceOf(program).size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* text) {
  std::memcpy(text, sourceOf(program).c_str(), sourceOf(program).size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = 2;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  architectures[0] = 80;
  architectures[1] = 90;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram /*program*/, size_t* /*size*/) { std::abort(); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram /*program*/, char* /*log*/) { std::abort(); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram /*program*/, size_t* /*size*/) { std::abort(); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram /*program*/, char* /*cubin*/) { std::abort(); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-identifier-naming)
