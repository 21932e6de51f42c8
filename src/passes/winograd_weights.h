// The weights of a 3x3 convolution, as kernel/schedules/winograd.cpp multiplies by them.
#pragma once

#include "graph/builder.h"

namespace ferrule::passes {

/// Whether the method applies to this convolution, which is not packed yet, and is likely to gain.
/// Weights that are not `frozen` are transformed at each call.
bool suitsWinograd(const Node& convolution, bool frozen);

/// [1, 3, 3, C, O] as [16, C, O].
Value winogradWeights(GraphBuilder& builder, Value weight);

}  // namespace ferrule::passes
