#include "runner.h"

#include <ferrule/runtime.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <deque>

#include "support/error.h"

namespace ferrule::test {
namespace {

class Guarded {
 public:
  Guarded(std::vector<int64_t> sizes, int bits) : sizes_(std::move(sizes)), bits_(bits) {
    for (const int64_t size : sizes_) count_ *= size;
    const int64_t page = sysconf(_SC_PAGESIZE);
    const int64_t bytes = count_ * bits / 8;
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
    const DLDataType type{kDLFloat, static_cast<uint8_t>(bits_), 1};
    return {data_, {kDLCPU, 0}, static_cast<int>(sizes_.size()), type, sizes_.data(), nullptr, 0};
  }

  void write(const Elements& values) {
    if (bits_ == 64) std::ranges::copy(values, static_cast<double*>(data_));
    if (bits_ == 32)
      std::ranges::transform(values, static_cast<float*>(data_),
                             [](double x) { return static_cast<float>(x); });
  }

  Elements read() const {
    if (bits_ == 64) return {static_cast<double*>(data_), static_cast<double*>(data_) + count_};
    return {static_cast<float*>(data_), static_cast<float*>(data_) + count_};
  }

 private:
  std::vector<int64_t> sizes_;
  int bits_;
  int64_t count_ = 1;
  size_t length_ = 0;
  char* base_ = nullptr;
  void* data_ = nullptr;
};

int allocate(void* context, size_t, const DLTensor* layout, void** data) {
  auto& outputs = *static_cast<std::deque<Guarded>*>(context);
  *data = outputs
              .emplace_back(std::vector(layout->shape, layout->shape + layout->ndim),
                            layout->dtype.bits)
              .tensor()
              .data;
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
    memory.emplace_back(hints(specs[i].type.sizes), 8 * byteSize(specs[i].type.dtype))
        .write(inputs[i]);
    const DLTensor tensor = memory.back().tensor();
    if (specs[i].weight) {
      check(ferrule_store_bind(store, specs[i].name.c_str(), &tensor, &message));
    } else {
      arguments.push_back(tensor);
    }
  }
  std::deque<Guarded> outputs;
  ferrule_options options{};
  options.struct_size = sizeof(options);
  options.threads = threads;
  options.context = &outputs;
  options.allocate = allocate;
  check(ferrule_instance_run(instance, "main", arguments.data(), arguments.size(), &options,
                             &message));
  ferrule_instance_free(instance);
  ferrule_store_free(store);
  ferrule_program_free(loaded);

  std::vector<Elements> results;
  results.reserve(outputs.size());
  for (const Guarded& output : outputs) results.push_back(output.read());
  return results;
}

}  // namespace ferrule::test
