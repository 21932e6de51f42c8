// A host that knows only the C interface passes sparse tensors, and gets one back, as arrays.
#include <ferrule/runtime.h>
#include <gmock/gmock.h>

#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/c_api.h"

namespace ferrule::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

/// The sum of a CSR matrix and an uncoalesced COO matrix, as CSR.
constexpr std::string_view kSum = R"graph(ferrule-graph 1
symbol n "entries of a" 0 inf 4
symbol m "entries of b" 0 inf 4
measured distinct "distinct entries of b" 0 inf 4
measured total "entries of the sum" 0 inf 8
input %positions "a.crow_indices" : i32[4] strides [1]
input %columns "a.col_indices" : i32[n] strides [1]
input %values "a.values" : f32[n] strides [1]
input %indices "b.indices" : i64[2, m] strides [1, 2]
input %terms "b.values" : f32[m] strides [1]
%a : f32[3, 5] {dense 0, compressed 1} entries n = ferrule.assemble.default(arrays=[%positions, %columns, %values], origin="argument 'a'")
%b : f32[3, 5] {compressed 0, singleton 1} unordered entries m = ferrule.assemble.default(arrays=[%indices, %terms], origin="argument 'b'")
%rows : f32[3, 5] {dense 0, compressed 1} entries distinct = ferrule.convert.default(self=%b)
%l : f32[3, 5] {dense 0, compressed 1} entries total, %r : f32[3, 5] {dense 0, compressed 1} entries total = ferrule.align.default(self=%a, other=%rows, unites=true)
%p : i32[4], %c : i32[total], %x : f32[total] = ferrule.arrays.default(self=%l)
_ : i32[4], _ : i32[total], %y : f32[total] = ferrule.arrays.default(self=%r)
%sum : f32[total] = aten.add.Tensor(self=%x, other=%y, alpha?=1)
output %p strides [1]
output %c strides [1]
output %sum strides [1]
)graph";

struct Csr {
  std::vector<int32_t> positions;
  std::vector<int32_t> columns;
  std::vector<float> values;
};

struct Coo {
  std::vector<std::array<int64_t, 2>> points;
  std::vector<float> values;
};

int allocate(void* context, size_t index, const DLTensor* layout, void** data) {
  Csr& result = *static_cast<Csr*>(context);
  const auto provide = [&](auto& array) {
    array.resize(layout->shape[0]);
    *data = array.data();
  };
  index == 2 ? provide(result.values) : provide(index == 0 ? result.positions : result.columns);
  return 0;
}

class Host {
 public:
  Host() {
    const ferrule_compiler_options options{ferrule_instruction_set(0), 1, nullptr, nullptr,
                                           nullptr};
    char* bytes = nullptr;
    size_t size = 0;
    char* message = nullptr;
    EXPECT_EQ(ferrule_compiler_compile(kSum.data(), kSum.size(), &options, &bytes, &size, &message),
              FERRULE_OK)
        << message;
    ferrule_program* program = nullptr;
    ferrule_store* store = nullptr;
    ferrule_instance* instance = nullptr;
    EXPECT_EQ(ferrule_program_load(bytes, size, &program, nullptr), FERRULE_OK);
    EXPECT_EQ(ferrule_store_create(&store, nullptr), FERRULE_OK);
    EXPECT_EQ(ferrule_instance_create(program, store, &instance, nullptr), FERRULE_OK);
    instance_.reset(instance);
    ferrule_store_free(store);
    ferrule_program_free(program);
    ferrule_compiler_free(bytes);
  }

  ferrule_status add(Csr a, Coo b) {
    std::array<int64_t, 4> sizes = {std::ssize(a.positions), std::ssize(a.columns), 2,
                                    std::ssize(b.points)};
    std::array<int64_t, 2> byPoint = {1, 2};
    const DLDevice cpu{kDLCPU, 0};
    const std::array<DLTensor, 5> arrays = {{
        {a.positions.data(), cpu, 1, {kDLInt, 32, 1}, sizes.data(), nullptr, 0},
        {a.columns.data(), cpu, 1, {kDLInt, 32, 1}, &sizes[1], nullptr, 0},
        {a.values.data(), cpu, 1, {kDLFloat, 32, 1}, &sizes[1], nullptr, 0},
        {b.points.data(), cpu, 2, {kDLInt, 64, 1}, &sizes[2], byPoint.data(), 0},
        {b.values.data(), cpu, 1, {kDLFloat, 32, 1}, &sizes[3], nullptr, 0},
    }};
    sum = {};
    ferrule_options options{};
    options.struct_size = sizeof(options);
    options.context = &sum;
    options.allocate = allocate;
    char* message = nullptr;
    const ferrule_status status = ferrule_instance_run(instance_.get(), "main", arrays.data(),
                                                       arrays.size(), &options, &message);
    failure = message == nullptr ? "" : message;
    ferrule_message_free(message);
    return status;
  }

  Csr sum;
  std::string failure;

 private:
  std::unique_ptr<ferrule_instance, void (*)(ferrule_instance*)> instance_{nullptr,
                                                                           ferrule_instance_free};
};

TEST(SparseInterface, OneProgramTakesAndGivesAnyNumberOfEntries) {
  Host host;
  const Csr a = {{0, 2, 2, 3}, {1, 4, 0}, {1, 2, 3}};
  const Csr nothing = {{0, 0, 0, 0}, {}, {}};

  ASSERT_EQ(host.add(a, {{{2, 3}, {0, 4}, {2, 3}, {0, 0}}, {10, 20, 30, 40}}), FERRULE_OK)
      << host.failure;
  EXPECT_THAT(host.sum.positions, ElementsAre(0, 3, 3, 5));
  EXPECT_THAT(host.sum.columns, ElementsAre(0, 1, 4, 0, 3));
  EXPECT_THAT(host.sum.values, ElementsAre(40, 1, 22, 3, 40));

  ASSERT_EQ(host.add(nothing, {}), FERRULE_OK) << host.failure;
  EXPECT_THAT(host.sum.positions, ElementsAre(0, 0, 0, 0));
  EXPECT_THAT(host.sum.columns, IsEmpty());
  EXPECT_THAT(host.sum.values, IsEmpty());

  EXPECT_EQ(host.add({{0, 2, 1, 3}, a.columns, a.values}, {}), FERRULE_KERNEL_ERROR);
  EXPECT_THAT(host.failure, HasSubstr("argument 'a' is a malformed sparse tensor"));
  EXPECT_EQ(host.add(a, {{{3, 0}}, {1}}), FERRULE_KERNEL_ERROR);
  EXPECT_THAT(host.failure, HasSubstr("argument 'b' is a malformed sparse tensor"));

  ASSERT_EQ(host.add(nothing, {{{1, 2}}, {7}}), FERRULE_OK) << host.failure;
  EXPECT_THAT(host.sum.positions, ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(host.sum.columns, ElementsAre(2));
  EXPECT_THAT(host.sum.values, ElementsAre(7));
}

}  // namespace
}  // namespace ferrule::test
