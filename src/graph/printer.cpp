// The graph IR as text, for dumps and tests, and as the builder's key for identical nodes.
#include <array>
#include <iomanip>
#include <ostream>

#include "graph/graph.h"
#include "graph/recurrence.h"
#include "support/text.h"

namespace ferrule {
namespace {

struct PrimitivePrinter {
  std::ostream& out;

  void operator()(const prim::Input& p) const { out << "input " << p.position; }
  void operator()(const prim::Constant& p) const { out << "constant " << p.value; }
  void operator()(const prim::Undefined&) const { out << "undefined"; }
  void operator()(const prim::Index& p) const { out << "index " << p.value; }
  void operator()(const prim::Map& p) const { out << p.op; }
  void operator()(const prim::Check& p) const { out << "check " << std::quoted(p.message); }
  void operator()(const prim::View& p) const { out << "view [" << join(p.index) << ']'; }
  void operator()(const prim::Gather&) const { out << "gather"; }
  void operator()(const prim::Scatter& p) const {
    out << "scatter" << (p.unique ? " unique" : "");
    if (p.combine) out << ' ' << *p.combine;
  }
  void operator()(const prim::Reduce& p) const { out << "reduce " << p.op << ' ' << p.axes; }
  void operator()(const prim::Scan& p) const { out << "scan " << p.op; }
  void operator()(const prim::Sort& p) const { out << (p.descending ? "sort descending" : "sort"); }
  void operator()(const prim::Sweep& p) const { out << name(p.recurrence); }
  void operator()(const prim::Copy& p) const {
    out << (p.rowsOnly ? "copy rows" : "copy") << (p.orColumns ? " or columns" : "");
  }
  void operator()(const prim::Matmul& p) const { out << "matmul" << (p.packed ? " packed" : ""); }
  void operator()(const prim::Convolution& p) const {
    out << (p.depthwise ? "depthwise" : "convolution") << (p.packed ? " packed" : "") << " taps ["
        << join(p.taps) << "] stride [" << join(p.stride) << "] padding [" << join(p.padding)
        << "] dilation [" << join(p.dilation) << ']';
  }
  void operator()(const prim::Attention& p) const {
    out << "attention" << (p.causal ? " causal " : " ") << Scalar(p.scale)
        << (p.withTotals ? " with totals" : "");
  }
  void operator()(const prim::Owners& p) const { out << "owners " << std::quoted(p.name); }
  void operator()(const prim::SparseMatmul& p) const {
    out << "sparse_matmul " << p.op << ' ' << std::quoted(p.name);
  }
  void operator()(const prim::SampledMatmul& p) const {
    out << "sampled_matmul " << std::quoted(p.name);
  }
  void operator()(const prim::SparseProduct& p) const {
    out << "sparse_product " << static_cast<int>(p.phase) << ' ' << p.columns << ' '
        << std::quoted(p.leftName) << ' ' << std::quoted(p.rightName);
  }
  void operator()(const prim::Byproduct&) const { out << "byproduct"; }
  void operator()(const prim::Coiterate& p) const {
    out << (p.counts ? "sparsifier_count " : "sparsifier ") << (p.unites ? "any " : "all ")
        << join(p.layouts, " ") << " [" << join(p.extents) << ']';
  }
  void operator()(const prim::Assert&) const { out << "assert"; }
  void operator()(const prim::Measure& p) const { out << "measure " << p.symbol; }
  void operator()(const prim::Begin&) const { out << "begin"; }
  void operator()(const prim::End&) const { out << "end"; }
  void operator()(const prim::Assign& p) const { out << "assign " << p.cell; }
  void operator()(const prim::Cell& p) const { out << "cell " << p.cell; }
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  constexpr std::array kFormats = {"dense", "compressed", "singleton"};
  std::vector<std::string> levels;
  for (const auto& [format, axis, block] : layout.levels) {
    levels.push_back(concat(kFormats.at(static_cast<size_t>(format)), ' ', axis));
    if (block != 1) levels.back() += concat(" / ", block);
  }
  return out << '{' << join(levels) << (layout.ordered ? "}" : "} unordered");
}

std::ostream& operator<<(std::ostream& out, const TensorType& type) {
  out << type.dtype << '[' << join(type.sizes) << ']';
  return type.layout.isDense() ? out : out << ' ' << type.layout;
}

std::ostream& prim::operator<<(std::ostream& out, const Primitive& primitive) {
  std::visit(PrimitivePrinter{out}, primitive);
  return out;
}

std::ostream& operator<<(std::ostream& out, const Graph& graph) {
  for (const auto& node : graph.nodes) {
    out << '%' << node->id << " : " << node->type << " = " << node->primitive;
    for (const Value operand : node->operands) out << " %" << operand->id;
    if (!node->source.empty()) out << " @ " << std::quoted(node->source);
    out << '\n';
  }
  for (const Graph::Update& update : graph.updates) {
    out << "update " << update.input << " = %" << update.value->id << '\n';
  }
  for (const Graph::Output& output : graph.outputs) {
    out << "output %" << output.value->id << " strides [" << join(output.strides) << "]\n";
  }
  return out;
}

}  // namespace ferrule
