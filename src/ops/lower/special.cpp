// The functions of `torch.special`.
#include "ops/table.h"

namespace ferrule::ops {

void addSpecialFunctions(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
