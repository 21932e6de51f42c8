#include "runtime/signature.h"

#include <algorithm>

#include "runtime/checked.h"
#include "runtime/overlap.h"
#include "runtime/tensor.h"
#include "runtime/verify.h"

namespace ferrule::runtime {
namespace {

using Inputs = std::span<const DLTensor>;

Subject subjectOf(const TensorSpec& spec) { return {"argument", spec.name}; }

/// The id of the entry's symbol that `size` is, if it is one alone.
std::optional<size_t> symbolAt(const Entry& entry, SizeRef size) {
  const SizeOp& op = entry.sizes[size];
  if (op.kind != SizeOp::Kind::Symbol || op.a == std::ssize(entry.symbols)) return std::nullopt;
  return op.a;
}

bool inRange(int64_t value, const Symbol& symbol) {
  return value >= symbol.min && value <= symbol.max;
}

std::string rangeText(const Symbol& symbol) {
  if (symbol.max == INT64_MAX) return toText("of at least ", symbol.min);
  return toText("from ", symbol.min, " to ", symbol.max);
}

int64_t floorDivide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return checkedMul(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

int64_t valueOf(const SizeOp& op, const Sizes& sizes) {
  const std::vector<int64_t>& earlier = sizes.values;
  switch (op.kind) {
    case SizeOp::Kind::Constant:
      break;
    case SizeOp::Kind::Symbol:
      return sizes.symbols[op.a];
    case SizeOp::Kind::Add:
      return checkedAdd(earlier[op.a], earlier[op.b]);
    case SizeOp::Kind::Mul:
      return checkedMul(earlier[op.a], earlier[op.b]);
    case SizeOp::Kind::FloorDiv:
      return floorDivide(earlier[op.a], earlier[op.b]);
    case SizeOp::Kind::Min:
      return std::min(earlier[op.a], earlier[op.b]);
    case SizeOp::Kind::Max:
      return std::max(earlier[op.a], earlier[op.b]);
  }
  return op.a;
}

void checkTypes(const Entry& entry, Inputs inputs, bool isForGpu) {
  if (inputs.size() != entry.inputs.size()) {
    throw Failure(FERRULE_INVALID_ARGUMENT, "expected ", entry.inputs.size(),
                  entry.inputs.size() == 1 ? " tensor" : " tensors", ", got ", inputs.size());
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    const TensorSpec& spec = entry.inputs[index];
    checkReadable(inputs[index], subjectOf(spec), isForGpu);
    checkType(inputs[index], spec.type, spec.sizes.size(), subjectOf(spec));
  }
}

Mismatch matchSizes(const Entry& entry, Inputs inputs, const Sizes& sizes) {
  for (size_t index = 0; index < inputs.size(); ++index) {
    const TensorSpec& spec = entry.inputs[index];
    for (size_t axis = 0; axis < spec.sizes.size(); ++axis) {
      if (inputs[index].shape[axis] == sizes[spec.sizes[axis]]) continue;
      const auto symbol = symbolAt(entry, spec.sizes[axis]);
      return Failure(
          FERRULE_SIZE_MISMATCH, subjectOf(spec), ": expected sizes ", sizes[spec.sizes], ", got ",
          sizesOf(inputs[index]),
          symbol ? toText("; axis ", axis, " must equal ", entry.symbols[*symbol].name) : "");
    }
  }
  return std::nullopt;
}

Mismatch matchGuards(const Entry& entry, const Sizes& sizes) {
  for (const Guard& guard : entry.guards) {
    if (sizes[guard.condition] >= 0) continue;
    std::string values;
    for (size_t id = 0; id < entry.symbols.size(); ++id) {
      if (entry.symbols[id].measured) continue;
      values += toText(values.empty() ? ", got " : ", ", entry.symbols[id].name, " = ",
                       sizes.symbols[id]);
    }
    return Failure(FERRULE_SIZE_MISMATCH, "expected ", guard.text, values);
  }
  return std::nullopt;
}

Mismatch matchStrides(const Entry& entry, Inputs inputs, const Sizes& sizes) {
  for (size_t index = 0; index < inputs.size(); ++index) {
    const TensorSpec& spec = entry.inputs[index];
    if (hasStrides(inputs[index], [&](size_t axis) { return sizes[spec.strides[axis]]; })) continue;
    return Failure(FERRULE_STRIDE_MISMATCH, subjectOf(spec), ": expected strides ",
                   sizes[spec.strides], ", got ", stridesOf(inputs[index]));
  }
  return std::nullopt;
}

}  // namespace

std::vector<int64_t> Sizes::operator[](std::span<const SizeRef> sizes) const {
  std::vector<int64_t> result(sizes.size());
  std::ranges::transform(sizes, result.begin(), [&](SizeRef size) { return values[size]; });
  return result;
}

void Sizes::evaluate(std::span<const SizeOp> operations) {
  values.resize(operations.size());
  for (size_t position = 0; position < operations.size(); ++position) {
    values[position] = valueOf(operations[position], *this);
  }
}

Signature::Signature(const Entry& entry, bool isForGpu) : entry_(&entry), isForGpu_(isForGpu) {
  std::vector<bool> found(entry.symbols.size());
  for (size_t id = 0; id < found.size(); ++id) {
    found[id] = entry.symbols[id].measured;
    if (found[id]) measured_.push_back(id);
  }
  findLateSizes();
  const auto collect = [&](std::vector<SizeRef> TensorSpec::* field, std::vector<Source>& sources) {
    for (size_t input = 0; input < entry.inputs.size(); ++input) {
      const std::vector<SizeRef>& numbers = entry.inputs[input].*field;
      for (size_t axis = 0; axis < numbers.size(); ++axis) {
        const auto symbol = symbolAt(entry, numbers[axis]);
        if (!symbol || found[*symbol]) continue;
        found[*symbol] = true;
        sources.push_back({*symbol, input, axis});
      }
    }
  };
  collect(&TensorSpec::sizes, fromSizes_);
  collect(&TensorSpec::strides, fromStrides_);
  // "prepare" may list the model's symbols, so that ids agree, but it cannot depend on them.
  if (entry.name == "prepare") return;
  for (size_t id = 0; id < found.size(); ++id) {
    if (!found[id]) failDamaged(toText("no input gives the value of ", entry.symbols[id].name));
  }
}

void Signature::findLateSizes() {
  std::vector<bool> late;
  for (const SizeOp& op : entry_->sizes) {
    const auto position = static_cast<SizeRef>(late.size());
    const auto symbol = symbolAt(*entry_, position);
    const bool combines = op.kind != SizeOp::Kind::Constant && op.kind != SizeOp::Kind::Symbol;
    late.push_back(combines ? late[op.a] || late[op.b]
                            : symbol && entry_->symbols[*symbol].measured);
    if (late.back()) lateSizes_.push_back(position);
  }
  const auto isLate = [&](SizeRef size) -> bool { return late[size]; };
  for (const TensorSpec& spec : entry_->outputs) {
    lateOutputs_.push_back(std::ranges::any_of(spec.sizes, isLate) ||
                           std::ranges::any_of(spec.strides, isLate));
  }
}

void Signature::measure(size_t symbol, int64_t value, Sizes& sizes) const {
  sizes.symbols[symbol] = value;
  for (const SizeRef size : lateSizes_) sizes.values[size] = valueOf(entry_->sizes[size], sizes);
}

Mismatch Signature::readSymbols(Inputs inputs, int threads, Sizes& sizes) const {
  sizes.symbols.resize(entry_->symbols.size() + 1);
  sizes.symbols.back() = threads;
  for (const size_t id : measured_) sizes.symbols[id] = 0;
  for (const Source& source : fromSizes_) {
    const Symbol& symbol = entry_->symbols[source.symbol];
    const int64_t size = inputs[source.input].shape[source.axis];
    if (!inRange(size, symbol)) {
      return Failure(FERRULE_SIZE_MISMATCH, subjectOf(entry_->inputs[source.input]),
                     ": expected a size ", rangeText(symbol), " on axis ", source.axis,
                     ", got sizes ", sizesOf(inputs[source.input]));
    }
    sizes.symbols[source.symbol] = size;
  }
  // A stride out of range is reported later, since a wrong size takes precedence.
  for (const Source& source : fromStrides_) {
    const Symbol& symbol = entry_->symbols[source.symbol];
    sizes.symbols[source.symbol] =
        std::clamp(strideOf(inputs[source.input], source.axis), symbol.min, symbol.max);
  }
  return std::nullopt;
}

Mismatch Signature::matchStrideSymbols(Inputs inputs) const {
  for (const Source& source : fromStrides_) {
    const Symbol& symbol = entry_->symbols[source.symbol];
    if (inRange(strideOf(inputs[source.input], source.axis), symbol)) continue;
    return Failure(FERRULE_STRIDE_MISMATCH, subjectOf(entry_->inputs[source.input]),
                   ": expected a stride ", rangeText(symbol), " on axis ", source.axis,
                   ", got strides ", stridesOf(inputs[source.input]));
  }
  return std::nullopt;
}

void Signature::checkOverlap(Inputs inputs) const {
  for (size_t index = 0; index < inputs.size(); ++index) {
    const TensorSpec& spec = entry_->inputs[index];
    if (!spec.written) continue;
    if (mayOverlapItself(inputs[index])) {
      throw Failure(FERRULE_OVERLAP, subjectOf(spec),
                    " is written to, but its elements overlap in memory (sizes ",
                    sizesOf(inputs[index]), ", strides ", stridesOf(inputs[index]),
                    "); pass a clone");
    }
    for (size_t other = 0; other < inputs.size(); ++other) {
      if (other == index || !mayOverlap(inputs[index], inputs[other])) continue;
      throw Failure(FERRULE_OVERLAP, subjectOf(spec), " is written to, but overlaps ",
                    subjectOf(entry_->inputs[other]), " in memory; pass a clone of one of them");
    }
  }
}

bool Signature::chooseStrides(Inputs inputs, bool padded, Sizes& sizes) const {
  if (readSymbols(inputs, 1, sizes)) return false;
  sizes.evaluate(entry_->sizes);
  if (matchSizes(*entry_, inputs, sizes)) return false;

  // While a symbol is 0, so are the strides that are multiples of it, and their axes reach nowhere.
  std::vector<Source> open;
  for (const Source& source : fromStrides_) {
    const TensorSpec& spec = entry_->inputs[source.input];
    const auto expected = [&](size_t axis) { return sizes[spec.strides[axis]]; };
    if (!padded && hasStrides(inputs[source.input], expected)) continue;
    sizes.symbols[source.symbol] = 0;
    open.push_back(source);
  }
  for (; !open.empty(); open.pop_back()) {
    sizes.evaluate(entry_->sizes);
    const TensorSpec& spec = entry_->inputs[open.back().input];
    int64_t stride = padded ? 2 : 1;
    for (size_t axis = 0; axis < spec.sizes.size(); ++axis) {
      const int64_t steps = std::max<int64_t>(sizes[spec.sizes[axis]] - 1, 0);
      stride = checkedAdd(stride, checkedMul(steps, sizes[spec.strides[axis]]));
    }
    const Symbol& symbol = entry_->symbols[open.back().symbol];
    sizes.symbols[open.back().symbol] = std::clamp(stride, symbol.min, symbol.max);
  }
  sizes.evaluate(entry_->sizes);
  return true;
}

Mismatch Signature::match(Inputs inputs, int threads, Sizes& sizes) const {
  checkTypes(*entry_, inputs, isForGpu_);
  if (auto mismatch = readSymbols(inputs, threads, sizes)) return mismatch;
  sizes.evaluate(entry_->sizes);
  if (auto mismatch = matchSizes(*entry_, inputs, sizes)) return mismatch;
  if (auto mismatch = matchGuards(*entry_, sizes)) return mismatch;
  if (auto mismatch = matchStrideSymbols(inputs)) return mismatch;
  if (auto mismatch = matchStrides(*entry_, inputs, sizes)) return mismatch;
  checkOverlap(inputs);
  return std::nullopt;
}

}  // namespace ferrule::runtime
