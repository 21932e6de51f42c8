// Order statistics, counts and searches.
#include "ops/table.h"

namespace ferrule::ops {

void addStatistics(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
