#include "options.h"

#include <getopt.h>

#include <array>
#include <charconv>

#include "problem.h"

namespace ferrule::tool {

const char* const kHelp = R"(usage: ferrule-run MODEL [INPUT...] [OPTION...]

Runs a .ferrule file. It holds machine code, so trust it as you would a program.

An INPUT is one of these, with NAME= before it or else by position:
  FILE.npy                  an array
  FILE.safetensors          its tensors, each for the input of its name, or its only tensor
  FILE.safetensors:KEY      one of its tensors
  INTEGER                   an int64 of rank 0

A PATH is a .safetensors file, a .npy file for one tensor, or a folder for NAME.npy.
  -o, --output PATH         write the outputs, instead of printing their first elements
      --written PATH        write the inputs that the model writes to
      --save-state PATH     write the state after the run
      --load-state FILE     start from the state in a safetensors file
  -w, --weights FILE        take missing weights from a safetensors file; may be repeated
      --trust-weights       skip the checksums of the weights
  -t, --threads N           1 to 4096; by default, the processors that are available
      --seed N              seed the random operators
  -r, --repeat N            run N times, up to 10000000, and print the times; state carries on
  -d, --describe            list the model's inputs, outputs and state, and do not run it
      --json                describe the whole file as JSON
  -h, --help
      --version

Exit status: 1 the run failed, 2 bad usage, 3 bad model file, 4 bad input, 5 cannot write.
)";

namespace {

constexpr int64_t kMaxThreads = 4096;
constexpr int64_t kMaxRepeats = 10'000'000;

/// What getopt_long returns, besides letters.
enum Code { Operand = 1, Written = 256, SaveState, LoadState, TrustWeights, Seed, AsJson, Version };

constexpr auto kOptions = std::to_array<option>({
    {"output", required_argument, nullptr, 'o'},
    {"written", required_argument, nullptr, Written},
    {"save-state", required_argument, nullptr, SaveState},
    {"load-state", required_argument, nullptr, LoadState},
    {"weights", required_argument, nullptr, 'w'},
    {"trust-weights", no_argument, nullptr, TrustWeights},
    {"threads", required_argument, nullptr, 't'},
    {"seed", required_argument, nullptr, Seed},
    {"repeat", required_argument, nullptr, 'r'},
    {"describe", no_argument, nullptr, 'd'},
    {"json", no_argument, nullptr, AsJson},
    {"help", no_argument, nullptr, 'h'},
    {"version", no_argument, nullptr, Version},
    {},
});

int64_t integerValue(const char* name, int64_t lowest, int64_t highest) {
  const std::optional<int64_t> value = parseInteger(optarg);
  if (!value || *value < lowest || *value > highest) {
    fail(Exit::BadUsage, name, " takes an integer from ", lowest, " to ", highest, ", not '",
         optarg, "'");
  }
  return *value;
}

void setPath(const char* name, std::string& path) {
  if (!path.empty() || *optarg == '\0') fail(Exit::BadUsage, name, " takes one path");
  path = optarg;
}

void apply(int code, Options& options) {
  switch (code) {
    case Operand:
      options.inputs.emplace_back(optarg);
      break;
    case 'o':
      return setPath("--output", options.output);
    case Written:
      return setPath("--written", options.written);
    case SaveState:
      return setPath("--save-state", options.saveState);
    case LoadState:
      return setPath("--load-state", options.loadState);
    case 'w':
      options.weights.emplace_back(optarg);
      break;
    case TrustWeights:
      options.trustWeights = true;
      break;
    case 't':
      options.threads = static_cast<int32_t>(integerValue("--threads", 1, kMaxThreads));
      break;
    case Seed:
      options.seed = integerValue("--seed", INT64_MIN, INT64_MAX);
      break;
    case 'r':
      options.repeat = integerValue("--repeat", 1, kMaxRepeats);
      break;
    case 'd':
      if (options.action == Options::Action::Run) options.action = Options::Action::Describe;
      break;
    case AsJson:
      options.action = Options::Action::Json;
      break;
    default:  // getopt_long has named the option
      fail(Exit::BadUsage, "see ferrule-run --help");
  }
}

}  // namespace

Options parseOptions(int count, char** arguments) {
  Options options;
  for (int code = 0;
       (code = getopt_long(count, arguments, "-o:w:t:r:dh", kOptions.data(), nullptr)) != -1;) {
    if (code == 'h') return {Options::Action::Help};
    if (code == Version) return {Options::Action::Version};
    apply(code, options);
  }
  for (int i = optind; i < count; ++i) options.inputs.emplace_back(arguments[i]);
  if (options.inputs.empty()) fail(Exit::BadUsage, "name a .ferrule file; see ferrule-run --help");
  options.model = options.inputs.front();
  options.inputs.erase(options.inputs.begin());
  return options;
}

std::optional<int64_t> parseInteger(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace ferrule::tool
