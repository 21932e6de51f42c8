// Default values, which torch prints otherwise than they are declared.
#pragma once

#include <string>

#include "schema/scanner.h"
#include "schema/schema.h"

namespace ferrule::schema {

/// Reads what follows `=`, and returns the form that `Argument::defaultValue` holds.
std::string readDefault(Scanner& in, const Type& type);

/// `[item, item]`
std::string repeatedList(const std::string& item, size_t count);

}  // namespace ferrule::schema
