// Reading and writing files of tensors, in either format.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "array.h"
#include "ferrule/runtime.h"

namespace ferrule::tool {

bool exists(const std::string& path);

/// Goes by the contents, not the file's name. The one array of a .npy file has no name. Writes to
/// the arrays do not reach the file.
std::vector<Array> readArrays(const std::string& path);

/// Throws unless the type is known, and makes each bool 0 or 1. Until then no element is read.
Array usable(Array array, const std::string& path);

/// Throws unless `writeArrays` can store such tensors there. Returns the files that it would write.
std::vector<std::string> checkDestination(const std::string& path,
                                          std::span<const ferrule_tensor_info> tensors);

/// A path that ends in .safetensors takes all the arrays, and one that ends in .npy takes one. Any
/// other is a folder for NAME.npy, or NAME.safetensors if NumPy lacks the type. Each file is
/// replaced whole or not at all.
void writeArrays(const std::string& path, std::vector<Array> arrays);

}  // namespace ferrule::tool
