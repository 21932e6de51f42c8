// ferrule-run: runs a .ferrule file on .npy and safetensors files, through the public interface.
#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "binding.h"
#include "files.h"
#include "options.h"
#include "problem.h"

namespace ferrule::tool {
namespace {

using Clock = std::chrono::steady_clock;
using Infos = std::vector<ferrule_tensor_info>;

double millisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

Model openModel(const std::string& path, uint32_t flags) {
  try {
    return Model(path, flags);
  } catch (const Error& error) {
    if (error.status() == FERRULE_OUT_OF_MEMORY) throw;
    fail(Exit::BadModel, error.what());
  }
}

void describe(const Model& model) {
  constexpr const char* kRoles[] = {"input", "output", "state", "weight"};
  for (const ferrule_role role : {FERRULE_INPUT, FERRULE_OUTPUT, FERRULE_STATE, FERRULE_WEIGHT}) {
    for (const ferrule_tensor_info& info : model.tensors(role)) {
      if (role == FERRULE_WEIGHT && info.missing == 0) continue;
      const std::string type = typeText(typeOf(info.dtype), {info.shape, info.shape + info.ndim});
      std::printf("%-6s %s: %s%s%s\n", kRoles[role], info.name, type.c_str(),
                  role == FERRULE_INPUT && info.written != 0 ? ", written" : "",
                  info.missing != 0 ? ", missing" : "");
    }
  }
}

/// Before the run, which may be long.
void checkDestinations(const Model& model, const Options& options) {
  std::vector<std::string> files;
  const auto check = [&](const std::string& path, const Infos& tensors, const char* ifNone) {
    if (path.empty()) return;
    if (tensors.empty()) fail(Exit::BadUsage, "nothing to write to ", path, ": the model ", ifNone);
    for (std::string& file : checkDestination(path, tensors)) {
      if (std::ranges::count(files, file) > 0) {
        fail(Exit::BadUsage, file, " would be written twice; give each option its own path");
      }
      files.push_back(std::move(file));
    }
  };
  Infos written = model.tensors(FERRULE_INPUT);
  std::erase_if(written, [](const ferrule_tensor_info& input) { return input.written == 0; });
  check(options.output, model.tensors(FERRULE_OUTPUT), "has no outputs");
  check(options.written, written, "writes to no input");
  check(options.saveState, model.tensors(FERRULE_STATE), "has no state");
}

std::vector<View> viewsOf(const std::vector<Array>& arrays) {
  std::vector<View> views;
  views.reserve(arrays.size());
  for (const Array& array : arrays) views.emplace_back(array.tensor());
  return views;
}

/// A file's order says nothing about its values, so a model that refuses one is given the other.
std::vector<Tensor> runFirst(Runner& runner, std::vector<Array>& inputs) {
  try {
    return runner.run(viewsOf(inputs));
  } catch (const Error& error) {
    if (error.status() != FERRULE_STRIDE_MISMATCH) throw;
  }
  for (Array& input : inputs) input = input.inCOrder();
  return runner.run(viewsOf(inputs));
}

void printTimes(double load, std::vector<double> runs) {
  std::fprintf(stderr, "load %.3f ms, first run %.3f ms", load, runs.front());
  runs.erase(runs.begin());
  std::ranges::sort(runs);
  if (!runs.empty()) {
    const double median = (runs[(runs.size() - 1) / 2] + runs[runs.size() / 2]) / 2;
    std::fprintf(stderr, "; %zu more: median %.3f ms, least %.3f ms, most %.3f ms", runs.size(),
                 median, runs.front(), runs.back());
  }
  std::fputc('\n', stderr);
}

std::vector<Array> named(const std::vector<Tensor>& tensors, const Infos& infos) {
  std::vector<Array> arrays(tensors.size());
  for (size_t i = 0; i < arrays.size(); ++i) arrays[i] = Array::of(infos[i].name, tensors[i].get());
  return arrays;
}

void deliver(const Options& options, const Model& model, Runner& runner,
             const std::vector<Array>& inputs, const std::vector<Array>& outputs) {
  if (!options.output.empty()) {
    writeArrays(options.output, outputs);
  } else {
    for (const Array& output : outputs) {
      std::printf("%s: %s = %s\n", output.name.c_str(),
                  typeText(*output.type, output.shape).c_str(), previewOf(output).c_str());
    }
  }
  if (!options.written.empty()) {
    const Infos infos = model.tensors(FERRULE_INPUT);
    std::vector<Array> written;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (infos[i].written != 0) written.push_back(inputs[i]);
    }
    writeArrays(options.written, written);
  }
  if (!options.saveState.empty()) {
    const Infos infos = model.tensors(FERRULE_STATE);
    std::vector<Tensor> state;
    while (state.size() < infos.size()) state.push_back(runner.state(state.size()));
    writeArrays(options.saveState, named(state, infos));
  }
}

void runModel(const Options& options) {
  Clock::time_point start = Clock::now();
  Model model = openModel(options.model, options.trustWeights ? FERRULE_OPEN_TRUST_WEIGHTS : 0);
  bindWeights(model, options.weights);
  Runner runner(model, options.threads);
  const double load = millisecondsSince(start);

  checkDestinations(model, options);
  std::vector<Array> inputs = gatherInputs(model, options.inputs);
  if (!options.loadState.empty()) loadState(model, runner, options.loadState);
  if (options.seed) runner.seed(*options.seed);

  start = Clock::now();
  std::vector<Tensor> outputs = runFirst(runner, inputs);
  std::vector<double> times = {millisecondsSince(start)};
  const std::vector<View> views = viewsOf(inputs);
  while (std::ssize(times) < options.repeat.value_or(1)) {
    outputs.clear();
    start = Clock::now();
    outputs = runner.run(views);
    times.push_back(millisecondsSince(start));
  }
  if (options.repeat) printTimes(load, std::move(times));
  deliver(options, model, runner, inputs, named(outputs, model.tensors(FERRULE_OUTPUT)));
}

void act(const Options& options) {
  constexpr uint32_t kOnlyLook = FERRULE_OPEN_DESCRIBE | FERRULE_OPEN_TRUST_WEIGHTS;
  switch (options.action) {
    case Options::Action::Run:
      runModel(options);
      break;
    case Options::Action::Describe:
      describe(openModel(options.model, kOnlyLook));
      break;
    case Options::Action::Json:
      std::puts(openModel(options.model, kOnlyLook).description());
      break;
    case Options::Action::Help:
      std::fputs(kHelp, stdout);
      break;
    case Options::Action::Version:
      std::printf("ferrule-run %s, ABI %u\n", FERRULE_VERSION, ferrule_abi_version());
      break;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    fail(Exit::CannotWrite, "cannot write to standard output: ", std::strerror(errno));
  }
}

Exit exitFor(ferrule_status status) {
  switch (status) {
    case FERRULE_INVALID_ARGUMENT:
    case FERRULE_SIZE_MISMATCH:
    case FERRULE_STRIDE_MISMATCH:
      return Exit::BadInput;
    case FERRULE_BAD_PROGRAM:
    case FERRULE_WRONG_CPU:
    case FERRULE_MISSING_WEIGHTS:
      return Exit::BadModel;
    default:
      return Exit::RunFailed;
  }
}

int complain(Exit exit, const char* text) {
  std::fprintf(stderr, "ferrule-run: %s\n", text);
  return static_cast<int>(exit);
}

}  // namespace
}  // namespace ferrule::tool

int main(int count, char** arguments) {
  using namespace ferrule::tool;
  try {
    act(parseOptions(count, arguments));
    return 0;
  } catch (const Problem& problem) {
    return complain(problem.exit, problem.what());
  } catch (const ferrule::Error& error) {
    const int exit = complain(exitFor(error.status()), error.what());
    if (error.status() == FERRULE_MISSING_WEIGHTS) {
      std::fputs("Supply them with --weights FILE.safetensors.\n", stderr);
    }
    return exit;
  } catch (const std::bad_alloc&) {
    return complain(Exit::RunFailed, "out of memory");
  } catch (const std::exception& error) {
    return complain(Exit::RunFailed, error.what());
  }
}
