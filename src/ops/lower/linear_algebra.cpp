// Factorizations and solvers.
#include "ops/table.h"

namespace ferrule::ops {

void addLinearAlgebra(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
