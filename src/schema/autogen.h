// The operators that native_functions.yaml only names, under `autogen:`.
#pragma once

#include <string_view>

#include "schema/schema.h"

namespace ferrule::schema {

/// The out variant of `base` if the overload in `name` is `out` or ends in `_out`, and otherwise
/// its functional variant. Throws InvalidInput if there is none.
Schema generatedVariant(const Schema& base, std::string_view name);

}  // namespace ferrule::schema
