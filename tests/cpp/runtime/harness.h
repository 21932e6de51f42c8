// Hand-made programs whose kernels are C++ functions, and a host that runs them through the C API.
#pragma once

#include <gmock/gmock.h>

#include <memory>
#include <string>
#include <vector>

#include "ferrule/runtime.h"
#include "runtime/kernel_abi.h"
#include "runtime/program.h"

namespace ferrule::runtime {

constexpr ElementType kF32{kDLFloat, 32};
using Space = Operand::Space;
using Numbers = std::vector<int64_t>;

SizeRef addSize(Entry& entry, SizeOp::Kind kind, int64_t a, int64_t b = 0);
SizeRef constant(Entry& entry, int64_t value);
SizeRef addSymbol(Entry& entry, const Symbol& symbol);

/// An entry without arguments, memory or steps.
Entry emptyEntry(const std::string& name);

/// Adds a step whose code jumps to `kernel`.
void addStep(Program& program, Entry& entry, ferrule_kernel kernel, SizeRef tasks,
             const std::vector<Operand>& operands, const std::string& label = "");

/// y = x + z through the arena, for x and z of sizes [rows, 4], where rows is from 2 to 100 and not
/// 13. The rows of z have any stride of at least 4.
Program sumProgram();

/// A float32 tensor that owns its elements: 0, 1, 2 and so on in memory.
struct Tensor {
  Numbers sizes;
  Numbers strides;
  std::vector<float> values;

  Tensor(Numbers sizes, Numbers strides);
  DLTensor view();
};

struct Outcome {
  ferrule_status status = FERRULE_OK;
  std::string message;

  bool operator==(const Outcome&) const = default;
};

void PrintTo(const Outcome& outcome, std::ostream* out);

inline const Outcome kSuccess;

inline auto failsWith(ferrule_status status, const std::string& text) {
  return testing::FieldsAre(status, testing::HasSubstr(text));
}

/// Calls a function of the C API, which gets `message` after the given arguments.
template <typename Function, typename... Arguments>
Outcome attempt(Function* function, Arguments... arguments) {
  char* message = nullptr;
  const ferrule_status status = function(arguments..., &message);
  Outcome outcome{status, message == nullptr ? "" : message};
  ferrule_message_free(message);
  return outcome;
}

using StoreHandle = std::shared_ptr<ferrule_store>;
using InstanceHandle = std::shared_ptr<ferrule_instance>;

StoreHandle makeStore();
Outcome tryLoad(const std::vector<uint8_t>& bytes);
InstanceHandle instantiate(const Program& program, const StoreHandle& store = makeStore());

/// Runs "main" and keeps its outputs.
struct Host {
  ferrule_options options;
  std::vector<Tensor> outputs;
  std::vector<std::pair<std::string, double>> profile;

  explicit Host(int32_t threads = 1);
  Outcome run(const InstanceHandle& instance, const std::vector<DLTensor>& inputs = {});
};

}  // namespace ferrule::runtime
