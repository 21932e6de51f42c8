#include "runtime/harness.h"

#include <numeric>
#include <stdexcept>

namespace ferrule::runtime {
namespace {

void appendJump(std::vector<uint8_t>& code, ferrule_kernel target) {
#if defined(__x86_64__)
  code.insert(code.end(), {0xff, 0x25, 0x02, 0, 0, 0, 0x90, 0x90});  // jmp [rip + 2]
#else
  code.insert(code.end(), {0x50, 0, 0, 0x58, 0, 0x02, 0x1f, 0xd6});  // ldr x16, .+8; br x16
#endif
  const auto* address = reinterpret_cast<const uint8_t*>(&target);
  code.insert(code.end(), address, address + sizeof(target));
}

void copyRow(void* const* buffers, ferrule_kernel_context* context, int64_t row) {
  std::copy_n(static_cast<float*>(buffers[0]) + row * context->symbols[1], 4,
              static_cast<float*>(buffers[1]) + row * 4);
}

void addRow(void* const* buffers, ferrule_kernel_context* /*context*/, int64_t row) {
  const auto at = [&](int buffer) { return static_cast<float*>(buffers[buffer]) + row * 4; };
  std::transform(at(0), at(0) + 4, at(1), at(2), std::plus());
}

void require(const Outcome& outcome) {
  if (outcome != kSuccess) throw std::runtime_error(outcome.message);
}

}  // namespace

SizeRef addSize(Entry& entry, SizeOp::Kind kind, int64_t a, int64_t b) {
  entry.sizes.push_back({kind, a, b});
  return entry.sizes.size() - 1;
}

SizeRef constant(Entry& entry, int64_t value) {
  return addSize(entry, SizeOp::Kind::Constant, value);
}

SizeRef addSymbol(Entry& entry, const Symbol& symbol) {
  entry.symbols.push_back(symbol);
  return addSize(entry, SizeOp::Kind::Symbol, std::ssize(entry.symbols) - 1);
}

Entry emptyEntry(const std::string& name) {
  Entry entry{.name = name};
  entry.arenaBytes = entry.scratchBytes = constant(entry, 0);
  return entry;
}

void addStep(Program& program, Entry& entry, ferrule_kernel kernel, SizeRef tasks,
             const std::vector<Operand>& operands, const std::string& label) {
  Image& image = program.image;
  entry.steps.push_back({.function = static_cast<uint32_t>(image.entries.size()),
                         .operands = operands,
                         .tasks = tasks,
                         .label = label});
  image.isa = ferrule_instruction_set(0);
  image.entries.push_back(image.bytes.size());
  appendJump(image.bytes, kernel);
}

Program sumProgram() {
  using enum SizeOp::Kind;
  Program program;
  Entry main = emptyEntry("main");
  const SizeRef rows = addSymbol(main, {"x.shape[0]", 2, 100});
  const SizeRef pitch = addSymbol(main, {"z.stride(0)", 4, INT64_MAX});
  const SizeRef one = constant(main, 1);
  const SizeRef four = constant(main, 4);
  const SizeRef offset = constant(main, 64);
  const SizeRef above = addSize(main, Add, rows, constant(main, -14));
  const SizeRef negated = addSize(main, Mul, rows, constant(main, -1));
  const SizeRef below = addSize(main, Add, negated, constant(main, 12));
  main.guards = {{addSize(main, Max, above, below), "x.shape[0] != 13"}};
  main.inputs = {{"x", kF32, {rows, four}, {four, one}}, {"z", kF32, {rows, four}, {pitch, one}}};
  main.outputs = {{"y", kF32, {rows, four}, {four, one}}};
  main.arenaBytes = addSize(main, Add, offset, addSize(main, Mul, rows, offset));
  addStep(program, main, copyRow, rows, {{Space::Input, 1}, {Space::Arena, offset}}, "copy");
  addStep(program, main, addRow, rows,
          {{Space::Input, 0}, {Space::Arena, offset}, {Space::Output, 0}}, "add");
  program.entries = {main};
  return program;
}

Tensor::Tensor(Numbers sizes, Numbers strides)
    : sizes(std::move(sizes)), strides(std::move(strides)) {
  int64_t extent = 1;
  for (size_t axis = 0; axis < this->sizes.size(); ++axis) {
    extent += std::max<int64_t>(this->sizes[axis] - 1, 0) * this->strides[axis];
  }
  values.resize(extent);
  std::iota(values.begin(), values.end(), 0.0F);
}

DLTensor Tensor::view() {
  return {.data = values.data(),
          .device = {kDLCPU, 0},
          .ndim = static_cast<int32_t>(sizes.size()),
          .dtype = {kDLFloat, 32, 1},
          .shape = sizes.data(),
          .strides = strides.data()};
}

void PrintTo(const Outcome& outcome, std::ostream* out) {
  *out << "status " << outcome.status << ": " << outcome.message;
}

StoreHandle makeStore() {
  ferrule_store* store = nullptr;
  require(attempt(ferrule_store_create, &store));
  return {store, ferrule_store_free};
}

Outcome tryLoad(const std::vector<uint8_t>& bytes) {
  ferrule_program* program = nullptr;
  Outcome outcome = attempt(ferrule_program_load, bytes.data(), bytes.size(), &program);
  ferrule_program_free(program);
  return outcome;
}

InstanceHandle instantiate(const Program& program, const StoreHandle& store) {
  const std::vector<uint8_t> bytes = serialize(program);
  ferrule_program* loaded = nullptr;
  require(attempt(ferrule_program_load, bytes.data(), bytes.size(), &loaded));
  ferrule_instance* instance = nullptr;
  require(attempt(ferrule_instance_create, loaded, store.get(), &instance));
  ferrule_program_free(loaded);
  return {instance, ferrule_instance_free};
}

Host::Host(int32_t threads) : options{.struct_size = sizeof(ferrule_options), .threads = threads} {
  options.allocate = [](void* context, size_t /*index*/, const DLTensor* layout, void** data) {
    auto& outputs = static_cast<Host*>(context)->outputs;
    outputs.emplace_back(Numbers(layout->shape, layout->shape + layout->ndim),
                         Numbers(layout->strides, layout->strides + layout->ndim));
    *data = outputs.back().values.data();
    return 0;
  };
}

Outcome Host::run(const InstanceHandle& instance, const std::vector<DLTensor>& inputs) {
  outputs.clear();
  options.context = this;
  return attempt(ferrule_instance_run, instance.get(), "main", inputs.data(), inputs.size(),
                 &options);
}

}  // namespace ferrule::runtime
