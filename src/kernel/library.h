// The functions and failure messages of one program. Identical kernels are kept, and compiled,
// once.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "kernel/ir.h"

namespace ferrule::kernel {

class Library {
 public:
  /// The position of a function with this body.
  uint32_t add(Function function);
  /// Makes sure that the library holds the function of this name, which kernels call.
  void require(const std::string& name, const std::function<Function()>& write);
  /// What a kernel stores in `ferrule_kernel_context.error` to report this message.
  int64_t errorCode(const std::string& message);

  const std::vector<Function>& functions() const { return functions_; }
  const std::vector<std::string>& messages() const { return messages_; }

 private:
  std::vector<Function> functions_;
  std::map<std::string, uint32_t> byBody_;
  std::vector<std::string> messages_;
};

}  // namespace ferrule::kernel
