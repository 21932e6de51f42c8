// Reads at computed positions: grids and bags.
#include "ops/table.h"

namespace ferrule::ops {

void addSampling(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
