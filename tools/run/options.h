// The command line of ferrule-run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::tool {

struct Options {
  enum class Action { Run, Describe, Json, Help, Version };

  Action action = Action::Run;
  std::string model;
  std::vector<std::string> inputs;
  std::vector<std::string> weights;
  std::string output;  ///< empty if not given, like the next three
  std::string written;
  std::string loadState;
  std::string saveState;
  int32_t threads = 0;
  std::optional<int64_t> seed;
  std::optional<int64_t> repeat;
  bool trustWeights = false;
};

extern const char* const kHelp;

Options parseOptions(int count, char** arguments);

/// Nothing unless the whole text is a decimal int64.
std::optional<int64_t> parseInteger(std::string_view text);

}  // namespace ferrule::tool
