// String helpers for messages and printers.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace ferrule {

/// Streams every part into one string.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Streams the items with a separator between them.
template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream out;
  std::string_view before;
  for (const auto& item : items) {
    out << before << item;
    before = separator;
  }
  return out.str();
}

}  // namespace ferrule
