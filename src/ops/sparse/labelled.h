// Tensors whose axes go by letters, as in `einsum`.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "ops/tensor.h"

namespace ferrule::ops {

struct Labelled {
  Tensor tensor;
  std::string labels;
};

inline bool has(const std::string& labels, char label) { return labels.find(label) != labels.npos; }

/// The labels that are in `others`, once each.
inline std::string among(const std::string& labels, const std::string& others) {
  std::string kept;
  for (const char label : labels) {
    if (has(others, label) && !has(kept, label)) kept += label;
  }
  return kept;
}

/// The labels that are not in `others`, once each.
inline std::string without(const std::string& labels, const std::string& others) {
  std::string kept = among(labels, labels);
  std::erase_if(kept, [&](char label) { return has(others, label); });
  return kept;
}

inline bool repeats(const std::string& labels) { return among(labels, labels) != labels; }

/// The size of each label.
class Extents {
 public:
  /// The first size given for a label counts.
  void add(char label, const Expr& size) { sizes_.emplace(label, size); }
  void replace(char label, const Expr& size) { sizes_.insert_or_assign(label, size); }

  Shape operator()(const std::string& labels) const {
    Shape sizes;
    for (const char label : labels) sizes.push_back(sizes_.at(label));
    return sizes;
  }

  /// With the axes `labels`, which include its own: permuted, broadcast, or along a diagonal.
  Tensor spread(const Labelled& x, const std::string& labels) const {
    const Shape sizes = (*this)(labels);
    const std::vector<Expr> at = axisVariables(sizes);
    std::vector<Expr> index;
    for (const char label : x.labels) index.push_back(at.at(labels.find(label)));
    return x.tensor.view(sizes, index);
  }

  /// With one axis for each group of labels.
  Tensor merge(const Labelled& x, const std::vector<std::string>& groups) const {
    std::string labels;
    Shape sizes;
    for (const std::string& group : groups) {
      labels += group;
      sizes.push_back(product((*this)(group)));
    }
    return spread(x, labels).reshape(sizes);
  }

 private:
  std::map<char, Expr> sizes_;
};

}  // namespace ferrule::ops
