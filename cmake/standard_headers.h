// Precompiled for the build and for clang-tidy: reading these is half the cost of a source file.
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <unordered_map>
#include <variant>
#include <vector>

#ifdef FERRULE_FOR_TESTS
#include <gmock/gmock.h>
#endif
