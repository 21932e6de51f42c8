// NumPy's .npy format, versions 1 to 3.
#pragma once

#include <span>
#include <string>

#include "array.h"

namespace ferrule::tool {

bool isNpy(std::span<const std::byte> file);

/// The array has no name, and borrows the file's bytes, which are put in this machine's order.
Array parseNpy(std::span<std::byte> file);

/// What precedes the elements of an array in C order.
std::string npyHeader(const Array& array);

}  // namespace ferrule::tool
