// Gradients that have no exact or fast decomposition.
#include "ops/table.h"

namespace ferrule::ops {

void addBackward(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
