// Operators that total elements by bin.
#pragma once

#include "ops/table.h"

namespace ferrule::ops {

void addHistograms(OperatorTable& table);

}  // namespace ferrule::ops
