#include "ops/table.h"

namespace ferrule::ops {

void addSparse(OperatorTable&) {}

}  // namespace ferrule::ops
