#include "graph/analysis.h"

#include <xxhash.h>

#include <algorithm>

#include "support/text.h"

namespace ferrule {
namespace {

bool hasSymbols(const std::vector<Expr>& exprs) {
  bool found = false;
  for (const Expr& expr : exprs) {
    expr.forEachAtom([&](const Atom& atom) { found = found || atom.kind == Atom::Kind::Symbol; });
  }
  return found;
}

}  // namespace

std::vector<Expr> positionExprs(Value value) {
  if (const auto* view = value->as<prim::View>()) return view->index;
  if (const auto* index = value->as<prim::Index>()) return {index->value};
  if (const auto* walk = value->as<prim::Coiterate>()) return walk->extents;
  if (const auto* product = value->as<prim::SparseProduct>()) return {product->columns};
  return {};
}

std::vector<Known> whenKnown(const Graph& graph) {
  const std::vector<int> region = regions(graph);
  std::vector<Known> known;
  known.reserve(graph.nodes.size());
  for (const auto& node : graph.nodes) {
    Known time = Known::AtCompile;
    if (const auto* input = node->as<prim::Input>()) {
      time = graph.inputs[input->position].weight ? Known::WithWeights : Known::AtCall;
    }
    if (hasSymbols(node->sizes()) || hasSymbols(positionExprs(node.get()))) time = Known::AtCall;
    // A check must not fail for a region that never runs.
    if (node->is<prim::Check>() && region[node->id] >= 0) time = Known::AtCall;
    if (isEffect(node.get()) || node->is<prim::Cell>()) time = Known::AtCall;
    for (const Value operand : node->operands) time = std::max(time, known[operand->id]);
    known.push_back(time);
  }
  return known;
}

std::vector<std::string> fingerprints(const Graph& graph) {
  std::vector<std::string> prints;
  prints.reserve(graph.nodes.size());
  for (const auto& node : graph.nodes) {
    const auto* input = node->as<prim::Input>();
    std::string text = input != nullptr
                           ? concat(node->type, '"', graph.inputs[input->position].name)
                           : concat(node->type, node->primitive);
    for (const Value operand : node->operands) text += prints[operand->id];
    const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
    prints.push_back(concat(std::hex, '#', hash.high64, '.', hash.low64));
  }
  return prints;
}

bool variesAlong(Value value, int axis) {
  if (!value->is<prim::View, prim::Index, prim::Constant, prim::Undefined>()) return true;
  return std::ranges::any_of(positionExprs(value), [&](const Expr& e) { return e.uses(axis); });
}

std::optional<Expr> asIndex(Value value) {
  if (const auto* index = value->as<prim::Index>()) return index->value;
  const auto* literal = value->as<prim::Constant>();
  if (literal == nullptr || value->dtype() != DType::I64) return std::nullopt;
  return Expr(std::get<int64_t>(literal->value));
}

bool isContraction(Value value) {
  return value->is<prim::Matmul, prim::Convolution, prim::Attention, prim::SparseMatmul,
                   prim::SampledMatmul>();
}

bool isSparse(Value value) {
  return value->is<prim::Owners, prim::SparseMatmul, prim::SampledMatmul, prim::SparseProduct,
                   prim::Byproduct, prim::Coiterate>();
}

bool isEffect(Value value) {
  return value->is<prim::Assert, prim::Measure, prim::Begin, prim::End, prim::Assign>();
}

std::vector<int> measuredSymbols(const Signature& signature, const Expr& expr) {
  std::vector<int> ids;
  expr.forEachAtom([&](const Atom& atom) {
    const bool declared =
        atom.kind == Atom::Kind::Symbol && atom.id < std::ssize(signature.symbols);
    if (declared && signature.symbols[atom.id].measured) ids.push_back(atom.id);
  });
  return ids;
}

std::vector<int> regions(const Graph& graph) {
  std::vector<int> region;
  region.reserve(graph.nodes.size());
  int open = -1;
  for (const auto& node : graph.nodes) {
    region.push_back(open);
    if (node->is<prim::Begin>()) open = node->id;
    if (node->is<prim::End>() && open >= 0) open = region[open];
  }
  return region;
}

}  // namespace ferrule
