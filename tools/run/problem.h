// What ends ferrule-run early: a message and an exit status.
#pragma once

#include <concepts>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ferrule::tool {

enum class Exit { RunFailed = 1, BadUsage = 2, BadModel = 3, BadInput = 4, CannotWrite = 5 };

inline void appendText(std::string& text, std::string_view part) { text += part; }
inline void appendText(std::string& text, char part) { text += part; }
void appendText(std::string& text, std::integral auto number) { text += std::to_string(number); }

/// Iostreams would double the program's size.
template <typename... Parts>
std::string toText(const Parts&... parts) {
  std::string text;
  (appendText(text, parts), ...);
  return text;
}

struct Problem : std::runtime_error {
  Problem(Exit exit, const std::string& text) : std::runtime_error(text), exit(exit) {}

  Exit exit;
};

template <typename... Parts>
[[noreturn, gnu::cold]] void fail(Exit exit, const Parts&... parts) {
  throw Problem(exit, toText(parts...));
}

}  // namespace ferrule::tool
