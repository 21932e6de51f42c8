#pragma once

namespace ferrule::ops {

/// Graph text numbers its cells below this. Those from here on are for lowerings.
inline constexpr int kMostCells = 1 << 24;

}  // namespace ferrule::ops
