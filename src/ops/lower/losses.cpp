// Losses and distances.
#include "ops/table.h"

namespace ferrule::ops {

void addLosses(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
