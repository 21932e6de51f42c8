#include "runtime/model/runner.h"

#include <algorithm>
#include <array>

#include "runtime/encoding.h"
#include "runtime/model/limits.h"
#include "runtime/model/results.h"
#include "runtime/model/verify_manifest.h"
#include "runtime/overlap.h"

namespace ferrule::runtime {
namespace {

using Inputs = std::span<const DLTensor>;

/// A carrier's strides, and its one element.
constexpr std::array<int64_t, kMaxAxes> kZeros = {};

void checkCount(size_t given, std::span<const Port> ports, std::string_view what) {
  if (given == ports.size()) return;
  constexpr size_t kListed = 8;
  std::string names;
  for (const Port& port : ports.first(std::min(ports.size(), kListed))) {
    names += toText(names.empty() ? " (" : ", ", port.name);
  }
  if (!ports.empty()) names += ports.size() > kListed ? ", ...)" : ")";
  throw Failure(FERRULE_INVALID_ARGUMENT, "expected ", ports.size(), " ", what,
                ports.size() == 1 ? "" : "s", names, ", got ", given);
}

void checkInput(const DLTensor& input, const Port& port, bool onGpu) {
  const Subject subject{"argument", port.name};
  checkReadable(input, subject, onGpu);
  checkType(input, port.type, port.sizes.size(), subject);
  for (size_t axis = 0; axis < port.sizes.size(); ++axis) {
    if (port.sizes[axis] == -1 || port.sizes[axis] == input.shape[axis]) continue;
    throw Failure(FERRULE_SIZE_MISMATCH, subject, ": expected sizes ", port.sizes, ", got ",
                  sizesOf(input), "; axis ", axis, " was not in the model's dynamic_shapes");
  }
}

/// With `exact`, even a stride that leads to no second element counts, as it may in a guard.
bool needsCopy(const DLTensor& tensor, const std::vector<int64_t>& strides, bool exact) {
  if (isMisaligned(tensor) || (exact && strides != stridesOf(tensor))) return true;
  return !hasStrides(tensor, [&](size_t axis) { return strides[axis]; });
}

/// Whether a tensor of this layout has a place of its own for each element.
bool canHoldACopy(const DLTensor& layout) {
  for (size_t axis = 0; axis < sizesOf(layout).size(); ++axis) {
    if (layout.shape[axis] > 1 && layout.strides[axis] < 0) return false;
  }
  return !mayOverlapItself(layout);
}

}  // namespace

/// A call's lists, kept for the next so that it need not allocate them.
struct Runner::Frame {
  struct Copy {
    size_t feed = 0;
    OwnedTensor tensor;
  };

  std::vector<DLTensor> given;   ///< the model's inputs, or their copies
  std::vector<DLTensor> fed;     ///< the program's inputs
  std::vector<int64_t> carried;  ///< the sizes of the carriers among those
  std::vector<Copy> copies;
  std::vector<OwnedTensor> outputs;  ///< the program's
  std::vector<OwnedTensor> results;  ///< the model's
  Sizes sizes;                       ///< the variant's, whose symbols are its facts
  Sizes programSizes;
};

/// One call. It stands between the program and the host's callbacks, which share one context.
class Runner::Invocation {
 public:
  Invocation(Runner& runner, Inputs inputs, const ferrule_options& host)
      : runner_(runner),
        inputs_(inputs),
        host_(host),
        options_(relayedOptions()),
        frame_(runner.idle_.exchange(nullptr, std::memory_order_acquire)) {
    if (!frame_) frame_ = std::make_unique<Frame>();
  }
  Invocation(const Invocation&) = delete;
  Invocation& operator=(const Invocation&) = delete;

  ~Invocation() {
    frame_->copies.clear();
    frame_->outputs.clear();
    frame_->results.clear();
    frame_.reset(runner_.idle_.exchange(frame_.release(), std::memory_order_acq_rel));
  }

  /// Returns the model's outputs, which the caller may take.
  std::span<OwnedTensor> run() {
    const auto variants = runner_.model_->variants();
    const bool misaligned = std::ranges::any_of(inputs_, isMisaligned);
    for (const LoadedVariant& variant : variants) {
      if (misaligned && variant.stored.takesCopies) continue;
      if (runInPlace(variant)) return finish(variant);
    }
    // Guards may refuse the fewest and tightest copies, and yet take padded ones.
    for (const bool padded : {false, true}) {
      for (const LoadedVariant& variant : variants) {
        if (variant.stored.takesCopies && runOnCopies(variant, padded)) return finish(variant);
      }
    }
    refuse();
  }

 private:
  static Invocation& from(void* context) { return *static_cast<Invocation*>(context); }

  ferrule_options relayedOptions() {
    ferrule_options options{.struct_size = sizeof(ferrule_options), .threads = host_.threads};
    options.context = this;
    options.outputs_on_device = host_.outputs_on_device;
    options.stream = host_.stream;
    options.allocate = [](void* context, size_t index, const DLTensor* layout, void** data) {
      OwnedTensor& output = from(context).frame_->outputs[index];
      output = allocateTensor(*layout);
      *data = output->dl_tensor.data;
      return 0;
    };
    options.on_start = [](void* context) { from(context).start(); };
    if (host_.parallel_for != nullptr) {
      options.parallel_for = [](void* context, int32_t workers, ferrule_work work, void* argument) {
        const ferrule_options& host = from(context).host_;
        host.parallel_for(host.context, workers, work, argument);
      };
    }
    if (host_.on_profile != nullptr) {
      options.on_profile = [](void* context, const char* label, double seconds) {
        const ferrule_options& host = from(context).host_;
        host.on_profile(host.context, label, seconds);
      };
    }
    if (host_.should_stop != nullptr) {
      options.should_stop = [](void* context) {
        const ferrule_options& host = from(context).host_;
        return host.should_stop(host.context);
      };
    }
    return options;
  }

  /// The program has accepted the call.
  void start() {
    if (host_.on_start != nullptr) host_.on_start(host_.context);
    for (const auto& [feed, copy] : frame_->copies) {
      copyElements(copy->dl_tensor, inputs_[running_->stored.feeds[feed].index]);
    }
    const auto& feeds = running_->stored.feeds;
    if (std::ranges::count(feeds, Feed::Kind::Seed, &Feed::kind) > 0) seed_ = runner_.drawSeed();
  }

  /// Lists the program's inputs, without copies.
  void feed(const LoadedVariant& variant) {
    Frame& frame = *frame_;
    const std::vector<Feed>& feeds = variant.stored.feeds;
    const std::vector<TensorSpec>& specs = variant.main.entry().inputs;
    frame.given.assign(inputs_.begin(), inputs_.end());
    frame.copies.clear();
    frame.fed.clear();
    frame.carried.clear();
    for (size_t index = 0; index < feeds.size(); ++index) {
      if (feeds[index].kind != Feed::Kind::Carrier) continue;
      for (size_t axis = 0; axis < specs[index].sizes.size(); ++axis) {
        frame.carried.push_back(integerAt(inputs_[feeds[index].index], axis, host_.stream));
      }
    }
    std::span<const int64_t> carried = frame.carried;
    for (size_t index = 0; index < feeds.size(); ++index) {
      const size_t rank = specs[index].sizes.size();
      switch (feeds[index].kind) {
        case Feed::Kind::Input:
          frame.fed.push_back(inputs_[feeds[index].index]);
          break;
        case Feed::Kind::Carrier:
          frame.fed.push_back(
              borrowedTensor(kZeros.data(), {kDLBool, 8, 1}, carried.first(rank), kZeros));
          carried = carried.subspan(rank);
          break;
        case Feed::Kind::State:
          frame.fed.push_back(runner_.state_[feeds[index].index]->dl_tensor);
          break;
        case Feed::Kind::Seed:
          frame.fed.push_back(borrowedTensor(&seed_, {kDLInt, 64, 1}, {}, {}));
          break;
      }
    }
  }

  /// How many sizes of the program's inputs are out of range.
  size_t distance(const LoadedVariant& variant) const {
    return std::ranges::count_if(variant.ranges, [&](const SizeRange& range) {
      const int64_t size = frame_->fed[range.feed].shape[range.axis];
      return size < range.min || size > range.max;
    });
  }

  int64_t valueOf(const Fact& fact, bool hasRun) const {
    switch (fact.kind) {
      case Fact::Kind::Size:
        return frame_->given[fact.tensor].shape[fact.position];
      case Fact::Kind::Stride:
        return strideOf(frame_->given[fact.tensor], fact.position);
      case Fact::Kind::Element:
        return integerAt(inputs_[fact.tensor], fact.position, host_.stream);
      case Fact::Kind::Output:
        break;
    }
    if (!hasRun) return 0;
    const DLTensor& output = frame_->outputs[fact.tensor]->dl_tensor;
    if (isEmpty(output)) failDamagedFile("a size is read from an empty output");
    return integerAt(output, 0, host_.stream);
  }

  /// Computes the variant's sizes, and returns the first of its guards that fails, if any does.
  const Guard* brokenGuard(const Variant& variant) {
    Sizes& sizes = frame_->sizes;
    sizes.symbols.clear();
    for (const Fact& fact : variant.facts) sizes.symbols.push_back(valueOf(fact, false));
    sizes.evaluate(variant.sizes);
    for (const Guard& guard : variant.guards) {
      if (sizes[guard.condition] < 0) return &guard;
    }
    return nullptr;
  }

  /// Returns false, having written nothing, if what is fed does not fit.
  bool runFed(const LoadedVariant& variant) {
    running_ = &variant;
    frame_->outputs.resize(variant.main.entry().outputs.size());
    return !variant.instance->run("main", frame_->fed, options_);
  }

  bool runInPlace(const LoadedVariant& variant) {
    feed(variant);
    return distance(variant) == 0 && brokenGuard(variant.stored) == nullptr && runFed(variant);
  }

  /// Gives each input that needs a copy the memory for one. They are filled at the start.
  void allocateCopies(const LoadedVariant& variant, bool exact) {
    Frame& frame = *frame_;
    for (size_t index = 0; index < frame.fed.size(); ++index) {
      const Feed& feed = variant.stored.feeds[index];
      if (feed.kind != Feed::Kind::Input) continue;
      const DLTensor& input = inputs_[feed.index];
      const auto strides = frame.programSizes[variant.main.entry().inputs[index].strides];
      const DLTensor layout = borrowedTensor(nullptr, input.dtype, sizesOf(input), strides);
      if (!needsCopy(input, strides, exact) || !canHoldACopy(layout)) continue;
      if (!isMainMemory(input.device)) continue;
      frame.copies.push_back({index, allocateTensor(layout)});
      frame.given[feed.index] = frame.copies.back().tensor->dl_tensor;
    }
  }

  bool runOnCopies(const LoadedVariant& variant, bool padded) {
    Frame& frame = *frame_;
    feed(variant);
    if (distance(variant) != 0) return false;
    if (!variant.main.chooseStrides(frame.fed, padded, frame.programSizes)) return false;
    allocateCopies(variant, padded);
    if (brokenGuard(variant.stored) != nullptr) return false;
    variant.main.checkOverlap(frame.fed);  // the copies would hide it
    for (const auto& [feed, copy] : frame.copies) frame.fed[feed] = copy->dl_tensor;
    return runFed(variant);
  }

  std::span<OwnedTensor> finish(const LoadedVariant& variant) {
    Frame& frame = *frame_;
    const Variant& stored = variant.stored;
    for (const auto& [feed, copy] : frame.copies) {
      if (!variant.main.entry().inputs[feed].written) continue;
      copyElements(inputs_[stored.feeds[feed].index], copy->dl_tensor);
    }
    bool measured = false;
    for (size_t index = 0; index < stored.facts.size(); ++index) {
      if (stored.facts[index].kind != Fact::Kind::Output) continue;
      frame.sizes.symbols[index] = valueOf(stored.facts[index], true);
      measured = true;
    }
    if (measured) frame.sizes.evaluate(stored.sizes);
    for (const Result& result : stored.results) {
      frame.results.push_back(
          makeResult(result, frame.fed, frame.outputs, frame.sizes, host_.stream));
    }
    return frame.results;
  }

  Failure mismatchOf(const LoadedVariant& variant) {
    feed(variant);
    if (distance(variant) == 0) {
      if (const Guard* guard = brokenGuard(variant.stored)) {
        return Failure(FERRULE_SIZE_MISMATCH, "expected ", guard->text);
      }
    }
    Mismatch mismatch = variant.main.match(frame_->fed, host_.threads, frame_->programSizes);
    return mismatch.value_or(Failure(FERRULE_SIZE_MISMATCH, "no program fits these inputs"));
  }

  /// Says what the nearest variant expects, since that is most likely what the caller meant.
  [[noreturn]] void refuse() {
    const bool onDevice = !std::ranges::all_of(inputs_, isMainMemory, &DLTensor::device);
    Mismatch nearest;
    size_t least = SIZE_MAX;
    for (const LoadedVariant& variant : runner_.model_->variants()) {
      const Failure mismatch = mismatchOf(variant);
      if (mismatch.status() == FERRULE_STRIDE_MISMATCH) {
        throw Failure(
            FERRULE_STRIDE_MISMATCH, mismatch.what(),
            variant.stored.takesCopies
                ? (onDevice ? "; a tensor on a GPU is not copied, so pass those strides"
                            : "; no copy can have those strides, so pass a tensor that does")
                : "; a copy could change this model's results, so pass those strides");
      }
      if (distance(variant) >= least) continue;
      least = distance(variant);
      nearest = mismatch;
    }
    throw Failure(nearest->status(), nearest->what(),
                  "; a saved model runs only the calls that it was compiled for");
  }

  Runner& runner_;
  Inputs inputs_;
  const ferrule_options& host_;
  ferrule_options options_;
  std::unique_ptr<Frame> frame_;
  const LoadedVariant* running_ = nullptr;
  int64_t seed_ = 0;
};

Runner::Runner(std::shared_ptr<Model> model, int32_t threads)
    : model_(std::move(model)), threads_(threads), seed_(os::randomSeed()) {
  model_->link(threads);
  for (size_t index = 0; index < model_->manifest().state.size(); ++index) {
    state_.push_back(allocateTensor(model_->initialState(index)));
  }
  reset();
}

Runner::~Runner() { delete idle_.load(); }

void Runner::run(Inputs inputs, std::span<DLManagedTensorVersioned*> outputs,
                 const ferrule_options& options) {
  const Manifest& manifest = model_->manifest();
  checkCount(inputs.size(), manifest.inputs, "input");
  checkCount(outputs.size(), manifest.outputs, "output");
  for (size_t index = 0; index < inputs.size(); ++index) {
    checkInput(inputs[index], manifest.inputs[index], gpu::isApi(model_->instructionSet()));
  }
  Invocation invocation(*this, inputs, options);
  std::ranges::transform(invocation.run(), outputs.begin(), &OwnedTensor::release);
}

OwnedTensor Runner::state(size_t index) const {
  if (index >= state_.size()) {
    throw Failure(FERRULE_INVALID_ARGUMENT, "expected the index of one of ", state_.size(),
                  " state tensors, got ", index);
  }
  return shareTensor(state_[index], state_[index]->dl_tensor);
}

void Runner::reset() {
  for (size_t index = 0; index < state_.size(); ++index) {
    copyElements(state_[index]->dl_tensor, model_->initialState(index));
  }
}

/// Each seed is the hash of the last. Kernels add positions to theirs, so a counter would not do.
int64_t Runner::drawSeed() {
  int64_t seed = seed_.load();
  const auto next = [&] {
    return static_cast<int64_t>(checksum({reinterpret_cast<const uint8_t*>(&seed), sizeof(seed)}));
  };
  while (!seed_.compare_exchange_weak(seed, next())) {
  }
  return seed;
}

}  // namespace ferrule::runtime
