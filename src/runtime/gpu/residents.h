// The weights and packings of one store that lie on its GPU.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "runtime/gpu/device.h"

namespace ferrule::runtime {
struct Constants;
class LoadedProgram;
}  // namespace ferrule::runtime

namespace ferrule::runtime::gpu {

class Residents {
 public:
  /// Which of the API's devices serves, if not the default. Call it before any other method.
  void choose(int32_t index) { index_ = index; }
  /// Throws Failure if there is no such device, or if the store already serves another API.
  Device& device(std::string_view api);

  /// Copies the weights that calls read, and makes the packings, unless that has been done.
  /// `weights` are in main memory, in the program's order. Nothing partial is kept if it throws.
  Constants resolve(const LoadedProgram& program, Module& module, std::span<void* const> weights);

  size_t preparedBytes() const { return preparedBytes_; }

 private:
  Memory upload(const LoadedProgram& program, size_t weight, const void* data);
  void prepare(const LoadedProgram& program, Module& module, std::span<void* const> weights,
               Constants constants);

  std::mutex mutex_;
  int32_t index_ = -1;
  std::atomic<Device*> device_ = nullptr;
  std::map<std::string, Memory> weights_;
  std::map<std::string, Memory> prepared_;
  std::atomic<size_t> preparedBytes_ = 0;
};

}  // namespace ferrule::runtime::gpu
