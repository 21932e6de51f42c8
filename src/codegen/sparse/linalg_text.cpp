#include "codegen/sparse/linalg_text.h"

#include <algorithm>
#include <sstream>

#include "support/text.h"

namespace ferrule::codegen {
namespace {

/// What `item` gives for each number below `count`, with commas between.
template <typename Item>
std::string list(size_t count, const Item& item) {
  std::vector<std::string> items;
  items.reserve(count);
  for (size_t i = 0; i < count; ++i) items.push_back(item(i));
  return join(items);
}

std::string dimension(size_t number) { return concat('d', number); }

/// In a list of coordinates, only those of the last level tell all the entries apart.
std::string_view levelType(Layout::Format format, bool last) {
  if (format == Layout::Format::Dense) return "dense";
  if (format == Layout::Format::Compressed) return last ? "compressed" : "compressed(nonunique)";
  return last ? "singleton(soa)" : "singleton(nonunique, soa)";
}

std::string tensorType(const Layout& layout) {
  const size_t rank = layout.levels.size();
  const auto level = [&](size_t i) {
    return concat(dimension(i), " : ", levelType(layout.levels[i].format, i + 1 == rank));
  };
  std::string sizes;
  for (size_t i = 0; i < rank; ++i) sizes += "?x";
  return concat("tensor<", sizes, "i64, #sparse_tensor.encoding<{map = (", list(rank, dimension),
                ") -> (", list(rank, level), ")}>>");
}

}  // namespace

std::string toLinalg(const std::vector<Layout>& layouts, bool unites) {
  const size_t tensors = layouts.size();
  size_t loops = 0;
  for (const Layout& layout : layouts)
    loops = std::max<size_t>(loops, layout.levels.back().axis + 1);

  const auto map = [&](const Layout& layout) {
    const auto loop = [&](size_t level) { return dimension(layout.levels[level].axis); };
    return concat("affine_map<(", list(loops, dimension), ") -> (",
                  list(layout.levels.size(), loop), ")>");
  };
  const auto type = [&](size_t i) { return tensorType(layouts[i]); };
  const std::string visitType =
      concat('(', list(loops, [](size_t) { return "index"; }), ", i64) -> i64");

  std::ostringstream out;
  out << "func.func private @visit" << visitType << '\n'
      << "func.func @walk("
      << list(tensors, [&](size_t i) { return concat("%t", i, ": ", type(i)); })
      << ", %start: tensor<i64>) -> tensor<i64> {\n"
      << "%total = linalg.generic {indexing_maps = ["
      << list(tensors, [&](size_t i) { return map(layouts[i]); }) << ", " << map({})
      << "], iterator_types = [" << list(loops, [](size_t) { return "\"reduction\""; }) << "]}\n"
      << "ins(" << list(tensors, [](size_t i) { return concat("%t", i); }) << " : "
      << list(tensors, type)
      << ") outs(%start : tensor<i64>)\n"
      // The order of the loops is settled.
      << "attrs = {sorted = true} {\n"
      << "^body(" << list(tensors, [](size_t i) { return concat("%e", i, ": i64"); })
      << ", %sum: i64):\n";
  for (size_t i = 0; i < loops; ++i) out << "%i" << i << " = linalg.index " << i << " : index\n";
  std::string entries = "%e0";
  for (size_t i = 1; i < tensors; ++i) {
    out << "%m" << i << (unites ? " = arith.ori " : " = arith.andi ") << entries << ", %e" << i
        << " : i64\n";
    entries = concat("%m", i);
  }
  out << "%term = sparse_tensor.unary " << entries << " : i64 to i64 present = {\n"
      << "^present(%entries: i64):\n"
      << "%visited = func.call @visit(" << list(loops, [](size_t i) { return concat("%i", i); })
      << ", %entries) : " << visitType << '\n'
      << "sparse_tensor.yield %visited : i64\n"
      << "} absent = {}\n"
      << "%next = arith.addi %sum, %term : i64\n"
      << "linalg.yield %next : i64\n"
      << "} -> tensor<i64>\n"
      << "return %total : tensor<i64>\n"
      << "}\n";
  return out.str();
}

}  // namespace ferrule::codegen
