#include "graph/dtype.h"

#include <array>
#include <ostream>

namespace ferrule {
namespace {

struct Description {
  std::string_view name;
  int bytes;
};

constexpr std::array<Description, 10> kDescriptions = {{{"bool", 1},
                                                        {"u8", 1},
                                                        {"i8", 1},
                                                        {"i16", 2},
                                                        {"i32", 4},
                                                        {"i64", 8},
                                                        {"f16", 2},
                                                        {"bf16", 2},
                                                        {"f32", 4},
                                                        {"f64", 8}}};

}  // namespace

int byteSize(DType dtype) { return kDescriptions.at(static_cast<size_t>(dtype)).bytes; }
bool isFloat(DType dtype) { return dtype >= DType::F16; }
bool isInteger(DType dtype) { return dtype != DType::Bool && !isFloat(dtype); }
bool isHalf(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }

std::string_view name(DType dtype) { return kDescriptions.at(static_cast<size_t>(dtype)).name; }

std::optional<DType> parseDType(std::string_view text) {
  for (size_t i = 0; i < kDescriptions.size(); ++i) {
    if (kDescriptions.at(i).name == text) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name(dtype); }

}  // namespace ferrule
