// The safetensors format: a length, a JSON header, and the elements of each tensor in C order.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "array.h"

namespace ferrule::tool {

bool isSafetensors(std::span<const std::byte> file);

/// The arrays borrow the file's bytes.
std::vector<Array> parseSafetensors(std::span<std::byte> file);

/// What precedes the elements of these arrays.
std::string safetensorsHeader(std::span<const Array> arrays);

}  // namespace ferrule::tool
