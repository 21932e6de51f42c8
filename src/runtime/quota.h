// A container's limit on processor time, from Linux's control groups of either version.
#pragma once

#include <cstdint>
#include <string>

namespace ferrule::runtime::os {

/// The least quota of this process's group and those above it, in processors, rounded up; or 0 if
/// there is none. The files are looked for under `root`.
int32_t processorQuota(const std::string& root = "");

}  // namespace ferrule::runtime::os
