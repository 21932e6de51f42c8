// Discrete Fourier transforms.
#include "ops/table.h"

namespace ferrule::ops {

void addFourier(OperatorTable& /*table*/) {}

}  // namespace ferrule::ops
