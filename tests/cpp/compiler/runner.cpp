#include "runner.h"

#include <ferrule/runtime.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>

#include <iterator>
#include <sstream>
#include "support/error.h"

#include "compiler/compile.h"
#include "passes/passes.h"

namespace ferrule::test {
namespace {

class Guarded {
 public:
  Guarded(std::vector<int64_t> sizes, DLDataType type) : sizes_(std::move(sizes)), type_(type) {
    for (const int64_t size : sizes_) count_ *= size;
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t bytes = count_ * type.bits / 8;
    const int64_t usable = (bytes / page + 1) * page;
    length_ = usable + page;
    base_ =
        static_cast<char*>(mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    FERRULE_CHECK(mprotect(base_, usable, PROT_READ | PROT_WRITE) == 0, "out of memory");
    data_ = base_ + usable - bytes;
  }
  ~Guarded() { munmap(base_, length_); }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;

  DLTensor tensor() {
    return {data_, {kDLCPU, 0}, static_cast<int>(sizes_.size()), type_, sizes_.data(), nullptr, 0};
  }

  void write(const Elements& values) {
    withData([&]<typename T>(T* data) {
      std::ranges::transform(values, data, [](double x) { return static_cast<T>(x); });
    });
  }

  Elements read() const {
    Elements values;
    withData([&](const auto* data) { values.assign(data, data + count_); });
    return values;
  }

 private:
  template <typename Use>
  void withData(const Use& use) const {
    if (type_.code == kDLFloat) {
      type_.bits == 64 ? use(static_cast<double*>(data_)) : use(static_cast<float*>(data_));
    } else if (type_.bits == 8) {
      use(static_cast<int8_t*>(data_));
    } else {
      type_.bits == 64 ? use(static_cast<int64_t*>(data_)) : use(static_cast<int32_t*>(data_));
    }
  }

  std::vector<int64_t> sizes_;
  DLDataType type_;
  int64_t count_ = 1;
  size_t length_ = 0;
  char* base_ = nullptr;
  void* data_ = nullptr;
};

/// By position. Those of measured sizes are allocated when a kernel first needs them.
using Outputs = std::map<size_t, Guarded>;

int allocate(void* context, size_t position, const DLTensor* layout, void** data) {
  auto& outputs = *static_cast<Outputs*>(context);
  const std::vector sizes(layout->shape, layout->shape + layout->ndim);
  *data = outputs.try_emplace(position, sizes, layout->dtype).first->second.tensor().data;
  return 0;
}

}  // namespace

std::vector<Elements> run(const runtime::Program& program, const std::vector<Graph::Input>& specs,
                          const std::vector<Elements>& inputs, int threads) {
  char* message = nullptr;
  const auto check = [&](ferrule_status status) { FERRULE_CHECK(status == FERRULE_OK, message); };
  const std::vector<uint8_t> bytes = serialize(program);
  ferrule_program* loaded = nullptr;
  ferrule_store* store = nullptr;
  ferrule_instance* instance = nullptr;
  check(ferrule_program_load(bytes.data(), bytes.size(), &loaded, &message));
  check(ferrule_store_create(&store, &message));
  check(ferrule_instance_create(loaded, store, &instance, &message));

  std::deque<Guarded> memory;
  std::vector<DLTensor> arguments;
  for (size_t i = 0; i < specs.size(); ++i) {
    const DType dtype = specs[i].type.dtype;
    const uint8_t code = isFloat(dtype) ? kDLFloat : dtype == DType::Bool ? kDLBool : kDLInt;
    const DLDataType type{code, static_cast<uint8_t>(8 * byteSize(dtype)), 1};
    memory.emplace_back(hints(specs[i].type.sizes), type).write(inputs[i]);
    const DLTensor tensor = memory.back().tensor();
    if (specs[i].weight) {
      check(ferrule_store_bind(store, specs[i].name.c_str(), &tensor, &message));
    } else {
      arguments.push_back(tensor);
    }
  }
  Outputs outputs;
  ferrule_options options{};
  options.struct_size = sizeof(options);
  options.threads = threads;
  options.context = &outputs;
  options.allocate = allocate;
  const ferrule_status status = ferrule_instance_run(instance, "main", arguments.data(),
                                                     arguments.size(), &options, &message);
  ferrule_instance_free(instance);
  ferrule_store_free(store);
  ferrule_program_free(loaded);
  const std::unique_ptr<char, void (*)(char*)> failure(message, ferrule_message_free);
  check(status);

  std::vector<Elements> results;
  results.reserve(outputs.size());
  for (const auto& [position, output] : outputs) results.push_back(output.read());
  return results;
}

std::string drawChoices(const Graph& graph, const Target& target, std::mt19937& random) {
  std::istringstream offers(offerChoices(passes::removeDeadNodes(graph), {{target}}));
  std::string choices;
  for (std::string line; std::getline(offers, line);) {
    line.resize(line.rfind('\t'));
    const size_t start = line.rfind('\t') + 1;
    std::istringstream numbers(line.substr(start));
    const std::vector<std::string> values(std::istream_iterator<std::string>(numbers), {});
    choices += line.substr(0, start) + values[random() % values.size()] + '\n';
  }
  return choices;
}

}  // namespace ferrule::test
