// A file's manifest as JSON, for tools and for hosts that need more than the lists of tensors.
#pragma once

#include <string>

#include "runtime/model/file.h"

namespace ferrule::runtime {

std::string describe(const ModelFile& file);

}  // namespace ferrule::runtime
