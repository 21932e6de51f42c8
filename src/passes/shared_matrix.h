// The right operand of a batch of products, where it is the same for all of them.
#pragma once

#include "graph/builder.h"

namespace ferrule::passes {

/// The one matrix that the whole batch shares, or null.
Value sharedMatrix(GraphBuilder& builder, Value batch);

}  // namespace ferrule::passes
