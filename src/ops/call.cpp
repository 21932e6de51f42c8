#include "ops/call.h"

#include <algorithm>

#include "ops/promotion.h"
#include "ops/scanner.h"

namespace ferrule::ops {

int64_t fixed(const Expr& size, std::string_view what) {
  const auto value = size.constant();
  if (!value) refuse(what, " cannot vary between calls");
  return *value;
}

Call::Call(GraphBuilder& builder, const ParsedGraph& graph, const ParsedGraph::Call& text,
           std::span<const Value> values, SparseTensors* sparse)
    : builder_(builder),
      graph_(graph),
      text_(text),
      values_(values),
      sparse_(sparse),
      read_(text.arguments.size()) {}

TensorId Call::resultId(size_t position) const {
  const auto id = position < resultCount() ? text_.results[position] : std::nullopt;
  if (!id) throw MalformedLine(text_.line, concat(text_.op, ": result ", position, " is missing"));
  return *id;
}

const ParsedGraph::Tensor& Call::result(size_t position) const {
  return graph_[resultId(position)];
}

SparseTensors& Call::sparse() const {
  if (sparse_ == nullptr) refuse("complex sparse tensors are not supported");
  return *sparse_;
}

Tensor Call::valueOf(TensorId id) const {
  if (!graph_[id].layout.isDense()) refuse("a sparse operand is not supported");
  return {builder_, values_[id.position]};
}

DType Call::dtype(size_t position) const {
  const std::string& name = result(position).dtypeName;
  const auto dtype = parseDType(name);
  if (!dtype) refuse("a ", name, " result is not supported");
  return *dtype;
}

const Shape& Call::sizes(size_t position) const { return result(position).sizes; }

bool Call::isUsed(size_t position) const {
  return position < resultCount() && text_.results[position] && result(position).used;
}

bool Call::declares(Name name) const {
  return std::ranges::count(text_.arguments, name, &ParsedGraph::Argument::name) > 0;
}

const Literal& Call::read(Name name) {
  const auto found = std::ranges::find(text_.arguments, name, &ParsedGraph::Argument::name);
  if (found == text_.arguments.end()) require(false, concat("argument ", name, " is missing"));
  read_[found - text_.arguments.begin()] = true;
  return found->value;
}

template <typename T>
const T& Call::expect(const Literal& literal, Name name, std::string_view kind) const {
  const T* value = literal.as<T>();
  if (value == nullptr) refuse("argument ", name, " must be ", kind);
  return *value;
}

std::span<const Literal> Call::items(Name name) {
  const Literal& literal = read(name);
  if (const auto* list = literal.as<Literal::List>()) return *list;
  return {&literal, 1};
}

bool Call::has(Name name) {
  if (!declares(name)) return false;
  // Seeing that a value is there is not reading it.
  const auto found = std::ranges::find(text_.arguments, name, &ParsedGraph::Argument::name);
  if (found->value.as<std::monostate>() == nullptr) return true;
  read(name);
  return false;
}

void Call::ignore(std::initializer_list<Name> names) {
  for (const Name name : names) {
    if (declares(name)) read(name);
  }
}

void Call::readTensorOptions() {
  if (has("device") && text("device") != "cpu" && text("device") != "cpu:0") {
    refuse("device ", text("device"), " is not supported");
  }
  if (has("layout") && text("layout") != "strided") {
    refuse("layout ", text("layout"), " is not supported");
  }
  if (has("pin_memory") && flag("pin_memory")) refuse("pinned memory is not supported");
  if (has("requires_grad") && flag("requires_grad")) refuse("requires_grad is not supported");
  // The declared result has the dtype already.
  ignore({"dtype", "memory_format", "non_blocking"});
}

Tensor Call::tensor(Name name) { return valueOf(expect<TensorId>(read(name), name, "a tensor")); }

std::vector<TensorId> Call::ids(Name name) {
  std::vector<TensorId> list;
  for (const Literal& item : items(name)) list.push_back(expect<TensorId>(item, name, "tensors"));
  return list;
}

std::vector<Tensor> Call::tensors(Name name) {
  std::vector<Tensor> list;
  for (const Literal& item : items(name)) {
    list.push_back(valueOf(expect<TensorId>(item, name, "a list of tensors")));
  }
  return list;
}

std::vector<std::optional<Tensor>> Call::optionalTensors(Name name) {
  std::vector<std::optional<Tensor>> list;
  for (const Literal& item : items(name)) {
    list.emplace_back();
    if (item.as<std::monostate>() != nullptr) continue;
    list.back() = valueOf(expect<TensorId>(item, name, "a list of tensors"));
  }
  return list;
}

Tensor Call::tensor(Name name, DType dtype) {
  if (isTensor(name)) return tensor(name).cast(dtype);
  const auto integer = asSize(name);
  if (!integer) return {builder_, builder_.constant(number(name), dtype, {})};
  if (const auto value = integer->constant())
    return {builder_, builder_.constant(*value, dtype, {})};
  return Tensor(builder_, builder_.index(*integer, {})).cast(dtype);
}

DType Call::promotedType(Name first, Name second) {
  const auto describe = [&](Name name) -> Promotable {
    if (isTensor(name)) {
      const Tensor value = tensor(name);
      return {value.dtype(), value.rank() > 0 ? Priority::Tensor : Priority::RankZero};
    }
    if (read(name).as<bool>() != nullptr) return {DType::Bool, Priority::Number};
    return {asSize(name) ? DType::I64 : DType::F32, Priority::Number};
  };
  return promote(describe(first), describe(second));
}

bool Call::isTensor(Name name) { return read(name).as<TensorId>() != nullptr; }

std::optional<Expr> Call::asSize(Name name) {
  const Expr* value = read(name).as<Expr>();
  return value != nullptr ? std::optional(*value) : std::nullopt;
}

std::optional<double> Call::asNumber(Name name) {
  const Literal& literal = read(name);
  if (const auto* value = literal.as<double>()) return *value;
  if (const auto* value = literal.as<bool>()) return *value ? 1.0 : 0.0;
  const auto* size = literal.as<Expr>();
  const auto value = size != nullptr ? size->constant() : std::nullopt;
  return value ? std::optional(static_cast<double>(*value)) : std::nullopt;
}

double Call::number(Name name) {
  const auto value = asNumber(name);
  if (!value) refuse("argument ", name, " must be a number that is the same in every call");
  return *value;
}

Expr Call::size(Name name) { return expect<Expr>(read(name), name, "an integer"); }

bool Call::flag(Name name) { return number(name) != 0; }

std::string Call::text(Name name) { return expect<std::string>(read(name), name, "a string"); }

Shape Call::sizeList(Name name) {
  Shape list;
  for (const Literal& item : items(name)) list.push_back(expect<Expr>(item, name, "integers"));
  return list;
}

std::vector<int64_t> Call::integers(Name name) {
  std::vector<int64_t> list;
  for (const Expr& item : sizeList(name)) list.push_back(fixed(item, name));
  return list;
}

std::vector<int64_t> Call::perAxis(Name name, int count, int64_t least) {
  std::vector<int64_t> list = integers(name);
  if (list.size() == 1) list = std::vector<int64_t>(count, list.front());
  require(std::ssize(list) == count && std::ranges::min(list) >= least,
          concat(name, " needs ", count, " values of at least ", least));
  return list;
}

std::vector<double> Call::numbers(Name name) {
  std::vector<double> list;
  for (const Literal& item : items(name)) {
    const Expr* size = item.as<Expr>();
    list.push_back(size != nullptr ? static_cast<double>(fixed(*size, name))
                                   : expect<double>(item, name, "numbers"));
  }
  return list;
}

int Call::normalizeAxis(int64_t axis, int rank) const {
  rank = std::max(rank, 1);
  if (axis < -rank || axis >= rank) {
    require(false, concat("dimension ", axis, " is out of range for ", rank, " axes"));
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

int Call::axis(Name name, int rank) { return normalizeAxis(integer(name), rank); }

std::vector<int> Call::axes(Name name, int rank) {
  std::vector<int> list;
  for (const int64_t item : integers(name)) {
    const int axis = normalizeAxis(item, rank);
    require(std::ranges::count(list, axis) == 0, "a dimension is repeated");
    if (rank > 0) list.push_back(axis);
  }
  return list;
}

void Call::require(bool condition, std::string_view problem) const {
  if (!condition) throw MalformedLine(text_.line, concat(text_.op, ": ", problem));
}

void Call::requireLessEqual(const Expr& a, const Expr& b, std::string_view problem) {
  if (provablyLessEqual(a, b)) return;
  require(!provablyLessEqual(b + 1, a), problem);
  builder_.assume(b - a, failure(problem));
}

void Call::requireElements(const Tensor& x, int axes) {
  for (int axis = std::max(x.rank() - axes, 0); axis < x.rank(); ++axis) {
    requireLessEqual(1, x.size(axis), concat("axis ", axis, " of the input is empty"));
  }
}

std::string Call::failure(std::string_view problem) const {
  return concat(problem, " in ", text_.op, text_.source.empty() ? "" : " at ", text_.source);
}

void Call::refuseUnreadArguments() const {
  for (size_t position = 0; position < read_.size(); ++position) {
    const ParsedGraph::Argument& argument = text_.arguments[position];
    if (!read_[position] && !argument.isDefault) {
      refuse("argument ", argument.name, " is supported only at its default");
    }
  }
}

}  // namespace ferrule::ops
