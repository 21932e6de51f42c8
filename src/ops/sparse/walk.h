// Several sparse tensors, walked together by the Sparsifier's loops.
#pragma once

#include <utility>

#include "graph/coiteration.h"
#include "ops/sparse/sparse.h"

namespace ferrule::ops {

/// The tensor's indices, with the loop that runs along each of its levels.
Walked walked(const Sparse& x, const std::vector<int>& loops);

/// Both tensors on the union or the intersection of their patterns, with the blocks and the order
/// of levels of `format`. An entry that one of them lacks is 0 there.
std::pair<Sparse, Sparse> aligned(const Sparse& a, const Sparse& b, const Format& format,
                                  bool unites, const Measurer& measure);

/// The points at which all the tensors have an entry. `labels` names the axes of each; they have no
/// blocks. The result's loops are labelled `loops`, and its entries count in the returned tensors.
Visits meet(std::vector<Sparse>& tensors, const std::vector<std::string>& labels,
            std::string& loops);

}  // namespace ferrule::ops
