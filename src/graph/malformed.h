// What a call reports when the arrays of a sparse tensor break its layout's rules. `name` says
// which tensor, such as "argument 'adjacency'".
#pragma once

#include <string>

namespace ferrule {

inline std::string malformed(const std::string& name, const std::string& problem) {
  return name + " is a malformed sparse tensor: " + problem +
         "; build it with check_invariants=True to find the fault";
}

inline std::string badPositions(const std::string& name) {
  return malformed(name,
                   "its compressed indices must start at 0, never decrease, and end at the number "
                   "of entries");
}

inline std::string badCoordinate(const std::string& name) {
  return malformed(name, "an index is out of range");
}

inline std::string badOrder(const std::string& name) {
  return malformed(name, "its indices must be sorted and distinct");
}

}  // namespace ferrule
