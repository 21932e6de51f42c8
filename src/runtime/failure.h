// The runtime's one exception, and the text of its messages. Iostreams would double the library.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "ferrule/runtime.h"

namespace ferrule::runtime {

inline void appendText(std::string& text, std::string_view part) { text += part; }

template <std::integral Integer>
void appendText(std::string& text, Integer number) {
  text += std::to_string(number);
}

inline void appendText(std::string& text, std::span<const int64_t> numbers) {
  text += '[';
  for (size_t index = 0; index < numbers.size(); ++index) {
    if (index > 0) text += ", ";
    appendText(text, numbers[index]);
  }
  text += ']';
}

/// Joins strings, integers and lists of sizes.
template <typename... Parts>
std::string toText(const Parts&... parts) {
  std::string text;
  (appendText(text, parts), ...);
  return text;
}

class Failure : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Failure(ferrule_status status, const Parts&... parts)
      : std::runtime_error(toText(parts...)), status_(status) {}

  ferrule_status status() const { return status_; }

 private:
  ferrule_status status_;
};

}  // namespace ferrule::runtime
