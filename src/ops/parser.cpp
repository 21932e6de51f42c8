#include "ops/parser.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "ops/scanner.h"
#include "support/error.h"

namespace ferrule::ops {
namespace {

constexpr int64_t kVersion = 1;

/// Whether constant strides lay constant sizes out without gaps or overlap. True if symbolic.
bool mayBeDense(const Shape& sizes, const Shape& strides) {
  std::multimap<int64_t, int64_t> sizeByStride;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const auto size = sizes[axis].constant();
    const auto stride = strides[axis].constant();
    if (!size || !stride || *size == 0) return true;
    if (*size > 1) sizeByStride.emplace(*stride, *size);
  }
  int64_t next = 1;
  for (const auto& [stride, size] : sizeByStride) {
    if (stride != next || __builtin_mul_overflow(next, size, &next)) return false;
  }
  return true;
}

class Parser {
 public:
  ParsedGraph parse(std::string_view text) {
    bool started = false;
    for (int line = 1; !text.empty(); ++line) {
      const size_t length = std::min(text.find('\n'), text.size());
      in_ = Scanner(text.substr(0, length), line);
      text.remove_prefix(std::min(length + 1, text.size()));
      if (in_.atEnd()) continue;
      onLine(line, [&] { started ? statement() : header(); });
      in_.expectEnd();
      started = true;
    }
    if (!started) throw MalformedLine(1, "expected 'ferrule-graph' but the text is empty");
    if (!unboundSymbols_.empty()) {
      throw MalformedLine(
          unboundSymbols_.begin()->second,
          "the symbol is not a size or a stride of any input, so no call can set it");
    }
    return std::move(graph_);
  }

 private:
  void header() {
    in_.expect("ferrule-graph");
    const int64_t version = in_.integer();
    if (version == kVersion) return;
    in_.fail(concat("the graph has version ", version, " but this Ferrule reads version ", kVersion,
                    "; capture the model again or upgrade Ferrule"));
  }

  void statement() {
    if (in_.acceptWord("symbol")) return symbol(/*measured=*/false);
    if (in_.acceptWord("measured")) return symbol(/*measured=*/true);
    if (in_.acceptWord("guard")) return guard();
    if (in_.acceptWord("input")) return input(/*weight=*/false);
    if (in_.acceptWord("weight")) return input(/*weight=*/true);
    if (in_.acceptWord("schema")) return changedSchema();
    if (in_.acceptWord("precision")) return precision();
    if (in_.acceptWord("update")) return update();
    if (in_.acceptWord("output")) return output();
    call();
  }

  void symbol(bool measured) {
    const std::string name(in_.word("a symbol's name"));
    std::string label = in_.quoted();
    const int64_t low = in_.acceptWord("any") ? std::numeric_limits<int64_t>::min() : in_.integer();
    const int64_t high = in_.acceptWord("inf") ? Expr::kUnbounded : in_.integer();
    const int64_t hint = in_.integer();
    if ((low < 0 && !measured) || high < low || hint < 1) {
      in_.fail(
          concat("a symbol needs ", measured ? "" : "0 <= ", "MIN <= MAX and a positive HINT"));
    }
    const Expr value = Expr::symbol(static_cast<int>(graph_.symbols.size()), low, high, hint);
    if (!symbols_.emplace(name, value).second) in_.fail(concat(name, " is defined twice"));
    if (!measured) unboundSymbols_.emplace(value, in_.line());
    graph_.symbols.push_back({std::move(label), value, measured});
  }

  void guard() {
    Expr condition = size();
    graph_.guards.push_back({std::move(condition), in_.quoted()});
  }

  void input(bool weight) {
    const std::string name = tensorName();
    std::string label = in_.quoted();
    const TensorId id = define(name, typed());
    Shape steps = strides(id);
    for (const Shape* list : {&graph_[id].sizes, &std::as_const(steps)}) {
      for (const Expr& entry : *list) {
        if (weight && !entry.constant()) in_.fail("a weight's sizes and strides must be fixed");
        unboundSymbols_.erase(entry);
      }
    }
    if (!weight) writable_.emplace(id.position, static_cast<int>(graph_.inputs.size()));
    graph_.inputs.push_back({id, std::move(label), std::move(steps), weight});
  }

  void precision() {
    if (graph_.precision != Precision::Model) in_.fail("the precision is given twice");
    if (in_.acceptWord("bf16")) {
      graph_.precision = Precision::BF16;
    } else if (in_.acceptWord("int8")) {
      graph_.precision = Precision::Int8;
    } else {
      in_.fail("the precision must be bf16 or int8");
    }
  }

  void changedSchema() {
    const std::string op(in_.word("an operator's name"));
    ParsedGraph::ChangedSchema schemas{in_.quoted(), in_.quoted()};
    if (!graph_.changedSchemas.emplace(op, std::move(schemas)).second) {
      in_.fail(concat("the schema of ", op, " is given twice"));
    }
  }

  void update() {
    const TensorId target = use();
    in_.expect("=");
    const TensorId value = use();
    const auto input = writable_.extract(target.position);
    if (!input) in_.fail("only an input can be updated, and only once");
    const auto same = [](const Expr& a, const Expr& b) {
      return !a.constant() || !b.constant() || a == b;
    };
    if (graph_[target].dtypeName != graph_[value].dtypeName || !graph_[value].layout.isDense() ||
        !std::ranges::equal(graph_[target].sizes, graph_[value].sizes, same)) {
      in_.fail("an update must keep the input's dtype and sizes");
    }
    graph_.updates.push_back({input.mapped(), value});
  }

  void output() {
    const TensorId id = use();
    Shape steps = strides(id);
    if (!mayBeDense(graph_[id].sizes, steps)) in_.fail("an output's strides must be dense");
    graph_.outputs.push_back({id, std::move(steps)});
  }

  void call() {
    // The results get their names after the arguments are read, which therefore cannot use them.
    std::vector<std::pair<std::string, std::optional<ParsedGraph::Tensor>>> results;
    separated("=", [&] {
      if (in_.acceptWord("none")) {
        results.emplace_back();
        return;
      }
      std::string name = in_.acceptWord("_") ? "" : tensorName();
      results.emplace_back(std::move(name), typed());
    });
    ParsedGraph::Call call;
    call.line = in_.line();
    call.op = in_.word("an operator's name");
    call.arguments = arguments();
    if (in_.accept("@")) call.source = in_.quoted();
    for (auto& [name, tensor] : results) {
      call.results.emplace_back();
      if (tensor) call.results.back() = define(name, std::move(*tensor));
    }
    graph_.calls.push_back(std::move(call));
  }

  std::vector<ParsedGraph::Argument> arguments() {
    std::vector<ParsedGraph::Argument> list;
    std::set<std::string_view> names;
    in_.expect("(");
    separated(")", [&] {
      const std::string_view name = in_.word("an argument's name");
      if (!names.insert(name).second) in_.fail(concat("argument ", name, " is given twice"));
      const bool isDefault = in_.accept("?");
      in_.expect("=");
      list.push_back({std::string(name), isDefault, literal(0)});
    });
    return list;
  }

  Literal literal(int depth) {
    checkNesting(depth);
    if (in_.startsWith("%")) return {use()};
    if (in_.startsWith("\"")) return {in_.quoted()};
    if (in_.acceptWord("none")) return {};
    if (in_.acceptWord("true")) return {true};
    if (in_.acceptWord("false")) return {false};
    if (const auto number = in_.acceptFloat()) return {*number};
    if (!in_.accept("[")) return {size()};
    Literal::List items;
    separated("]", [&] { items.push_back(literal(depth + 1)); });
    return {std::move(items)};
  }

  /// Reads items with commas between them, up to and including `close`.
  template <typename ReadItem>
  void separated(std::string_view close, const ReadItem& readItem) {
    if (in_.accept(close)) return;
    readItem();
    while (in_.accept(",")) readItem();
    in_.expect(close);
  }

  std::string tensorName() {
    in_.expect("%");
    return std::string(in_.word("a tensor's name"));
  }

  TensorId define(const std::string& name, ParsedGraph::Tensor tensor) {
    const TensorId id{graph_.tensors.size()};
    tensor.used = !name.empty();
    if (tensor.used && !tensors_.emplace(name, id).second) {
      in_.fail(concat("%", name, " is defined twice"));
    }
    graph_.tensors.push_back(std::move(tensor));
    return id;
  }

  TensorId use() {
    const std::string name = tensorName();
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) in_.fail(concat("%", name, " is not defined"));
    return found->second;
  }

  ParsedGraph::Tensor typed() {
    in_.expect(":");
    std::string dtypeName(in_.word("a dtype"));
    ParsedGraph::Tensor tensor{std::move(dtypeName), shape()};
    if (in_.accept("{")) sparse(tensor);
    return tensor;
  }

  void sparse(ParsedGraph::Tensor& tensor) {
    std::vector<Layout::Level>& levels = tensor.layout.levels;
    separated("}", [&] {
      if (levels.size() == kMaxRank + 2) in_.fail("a layout has too many levels");
      levels.push_back(level(std::ssize(tensor.sizes)));
    });
    if (levels.empty()) in_.fail("a layout needs a level");
    tensor.layout.ordered = !in_.acceptWord("unordered");
    in_.expectWord("entries");
    tensor.entries = size();
  }

  Layout::Level level(int64_t rank) {
    using enum Layout::Format;
    Layout::Format format = Singleton;
    if (in_.acceptWord("dense")) {
      format = Dense;
    } else if (in_.acceptWord("compressed")) {
      format = Compressed;
    } else {
      in_.expectWord("singleton");
    }
    const int64_t axis = in_.integer();
    const int64_t block = in_.accept("/") ? in_.integer() : 1;
    if (axis < 0 || axis >= rank || block < 1) in_.fail("a level's axis or block is out of range");
    return {format, static_cast<int>(axis), block};
  }

  Shape strides(TensorId id) {
    in_.expectWord("strides");
    if (!graph_[id].layout.isDense())
      in_.fail("a sparse tensor crosses the boundary as its arrays");
    Shape steps = shape();
    const size_t rank = graph_[id].sizes.size();
    if (steps.size() != rank) in_.fail(concat(steps.size(), " strides for ", rank, " axes"));
    return steps;
  }

  Shape shape() {
    Shape sizes;
    in_.expect("[");
    separated("]", [&] {
      if (sizes.size() == kMaxRank) in_.fail(concat("a tensor has at most ", kMaxRank, " axes"));
      sizes.push_back(size());
      if (sizes.back().constant().value_or(0) < 0) in_.fail("a size or a stride is negative");
    });
    return sizes;
  }

  Expr size() { return sum(0); }

  Expr sum(int depth) {
    Expr total = term(depth);
    while (true) {
      if (in_.accept("+")) {
        total = bounded(total + term(depth));
      } else if (in_.accept("-")) {
        total = bounded(total - term(depth));
      } else {
        return total;
      }
    }
  }

  Expr term(int depth) {
    Expr total = factor(depth);
    while (true) {
      if (in_.accept("*")) {
        total = bounded(total * factor(depth));
      } else if (in_.accept("//")) {
        total = bounded(floorDiv(total, divisor(depth)));
      } else if (in_.accept("%")) {
        total = bounded(mod(total, divisor(depth)));
      } else {
        return total;
      }
    }
  }

  Expr divisor(int depth) {
    Expr value = factor(depth);
    if (provablyLessEqual(value, 0)) in_.fail("a divisor must be positive");
    return value;
  }

  Expr factor(int depth) {
    checkNesting(depth);
    if (in_.atInteger()) return in_.integer();
    if (in_.accept("-")) return -factor(depth + 1);
    if (in_.accept("(")) return enclosed(depth, ")");
    const std::string name(in_.word("a value"));
    if (name == "min" || name == "max") {
      in_.expect("(");
      const Expr a = enclosed(depth, ",");
      const Expr b = enclosed(depth, ")");
      return bounded(name == "min" ? min(a, b) : max(a, b));
    }
    const auto found = symbols_.find(name);
    if (found == symbols_.end()) in_.fail(concat("symbol ", name, " is not defined"));
    return found->second;
  }

  Expr enclosed(int depth, std::string_view close) {
    Expr value = sum(depth + 1);
    in_.expect(close);
    return value;
  }

  /// Products and remainders can grow exponentially with the length of the text.
  Expr bounded(Expr value) const {
    int atoms = 0;
    value.forEachAtom([&](const Atom&) {
      if (++atoms > kMaxSizeAtoms) {
        in_.fail(concat("a size has more than ", kMaxSizeAtoms, " symbols and operations"));
      }
    });
    return value;
  }

  void checkNesting(int depth) const {
    if (depth > kMaxNesting) in_.fail(concat("nesting is deeper than ", kMaxNesting, " levels"));
  }

  Scanner in_{"", 0};
  ParsedGraph graph_;
  std::unordered_map<std::string, Expr> symbols_;
  std::unordered_map<std::string, TensorId> tensors_;
  std::map<Expr, int> unboundSymbols_;        ///< with the line that defines each
  std::unordered_map<size_t, int> writable_;  ///< inputs not yet updated, by tensor
};

}  // namespace

ParsedGraph parseGraph(std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw InvalidInput(
        concat("the graph text has ", text.size(), " bytes; the limit is ", kMaxTextBytes));
  }
  return Parser().parse(text);
}

}  // namespace ferrule::ops
