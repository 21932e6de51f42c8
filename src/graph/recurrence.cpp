#include "graph/recurrence.h"

#include <array>

namespace ferrule::prim {
namespace {

struct Description {
  std::string_view name;
  size_t operands;
};

const Description& describe(Recurrence recurrence) {
  static constexpr auto kAll = std::to_array<Description>({
      {"lu", 1},
      {"qr", 1},
      {"cholesky", 1},
      {"substitute", 2},
      {"exchange", 2},
      {"square", 2},
      {"log_sum", 1},
      {"align", 2},
  });
  return kAll.at(static_cast<size_t>(recurrence));
}

}  // namespace

std::string_view name(Recurrence recurrence) { return describe(recurrence).name; }

size_t operandCount(Recurrence recurrence) { return describe(recurrence).operands; }

}  // namespace ferrule::prim
