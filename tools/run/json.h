// JSON as a plain tree, with limits on its depth and size.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::tool {

struct Json {
  /// A count is an integer from 0 to 2^63 - 1. Nothing here needs any other number.
  enum class Kind : uint8_t { Other, Count, Text, List, Object };

  Kind kind = Kind::Other;
  std::string key;  ///< of a member of an object
  int64_t count = 0;
  std::string text;
  std::vector<Json> items;

  /// Throws unless this object has the member, once and of that kind.
  const Json& member(std::string_view name, Kind wanted) const;
};

/// Throws if the text is malformed, or nested or long beyond the limits.
Json parseJson(std::string_view text);

std::string quoteJson(const std::string& text);

}  // namespace ferrule::tool
