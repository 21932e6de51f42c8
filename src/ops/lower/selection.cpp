// Results whose sizes depend on data.
#include "ops/table.h"

namespace ferrule::ops {

void addSelections(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
