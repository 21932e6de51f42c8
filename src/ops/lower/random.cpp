// Random numbers.
#include "ops/table.h"

namespace ferrule::ops {

void addRandom(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
