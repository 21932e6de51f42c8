// What Python may ask about operator schemas.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace ferrule {

/// Each row of the answer ends in a newline, and tabs separate its fields. A flag is "1" or empty.
///
/// | Question | Operands                             | Rows                                       |
/// |----------|--------------------------------------|--------------------------------------------|
/// | read     | schema, `autogen` name or nothing,   | one: the printed schema, its C++ signature |
/// |          | the two flags of `CppStyle`          |                                            |
/// | compare  | two schemas                          | per change: kind, argument, description,   |
/// |          |                                      | the three flags of `Breaks`                |
/// | fields   | schema                               | name, overload, two flags for `...`; then  |
/// |          |                                      | one for each argument and result           |
std::string querySchemas(std::string_view question, std::span<const std::string_view> operands);

}  // namespace ferrule
