#include "schema/defaults.h"

#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <utility>

#include "support/text.h"

namespace ferrule::schema {
namespace {

/// Torch replaces these names by the numbers of its enumerations.
constexpr auto kConstants =
    std::to_array<std::pair<std::string_view, int>>({{"Mean", 1},        {"contiguous_format", 0},
                                                     {"strided", 0},     {"uint8", 0},
                                                     {"int8", 1},        {"int16", 2},
                                                     {"short", 2},       {"int32", 3},
                                                     {"int", 3},         {"int64", 4},
                                                     {"long", 4},        {"float16", 5},
                                                     {"half", 5},        {"float32", 6},
                                                     {"float", 6},       {"float64", 7},
                                                     {"double", 7},      {"complex32", 8},
                                                     {"chalf", 8},       {"complex64", 9},
                                                     {"cfloat", 9},      {"complex", 9},
                                                     {"complex128", 10}, {"cdouble", 10},
                                                     {"bool", 11},       {"bfloat16", 15}});

template <typename Number>
Number valueOf(const Scanner& in, std::string_view digits) {
  Number value{};
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc()) {
    in.fail("a number is out of range");
  }
  return value;
}

std::string printReal(double value) {
  std::array<char, 32> digits{};
  char* const end =
      std::to_chars(digits.begin(), digits.end(), value, std::chars_format::general, 17).ptr;
  const bool whole = std::abs(value) < 1e10 && value == std::trunc(value);
  return std::string(digits.data(), end) + (whole ? "." : "");
}

std::string printComplex(double real, double imaginary) {
  return printReal(real) + (std::signbit(imaginary) ? "" : "+") + printReal(imaginary) + "j";
}

std::string readNumber(Scanner& in, const Type& type) {
  const std::string_view digits = in.number();
  if (in.accept("j")) return printComplex(0, valueOf<double>(in, digits));
  if (in.accept("+") || in.peek() == '-') {
    const auto imaginary = valueOf<double>(in, in.number());
    in.expect("j");
    return printComplex(valueOf<double>(in, digits), imaginary);
  }
  if (type.is("float") || digits.find_first_of(".eE") != std::string_view::npos) {
    return printReal(valueOf<double>(in, digits));
  }
  return std::to_string(valueOf<int64_t>(in, digits));
}

std::string readConstant(Scanner& in, const Type& type) {
  if (in.peek() == '"' || in.peek() == '\'') return quote(in.quoted());
  if (!in.atName()) return readNumber(in, type);
  std::string name = in.name("a default value");
  for (const auto& [constant, number] : kConstants) {
    if (name == constant) return std::to_string(number);
  }
  return name;
}

}  // namespace

std::string readDefault(Scanner& in, const Type& type) {
  if (type.required().isList() && in.accept("[")) {
    std::vector<std::string> items;
    if (in.accept("]")) return "[]";
    do {
      items.push_back(readConstant(in, type.innermost()));
    } while (in.accept(","));
    in.expect("]");
    return "[" + join(items) + "]";
  }
  if (!type.size) return readConstant(in, type);
  const std::string item = readConstant(in, type.elements.front());
  constexpr size_t kLongestNumber = 64;
  if (item.size() > kLongestNumber) in.fail("expected a number as the default of a sized list");
  return item == "None" ? item : repeatedList(item, *type.size);
}

std::string repeatedList(const std::string& item, size_t count) {
  std::string text = "[";
  for (size_t index = 0; index < count; ++index) text += (index > 0 ? ", " : "") + item;
  return text + "]";
}

}  // namespace ferrule::schema
