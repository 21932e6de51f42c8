#include "runtime/quota.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <string_view>

#include "runtime/os.h"

namespace ferrule::runtime::os {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int32_t>::max();

/// Removes the text up to a separator, and returns it.
std::string_view take(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

/// Each text starts with a number of microseconds. No limit is written "max" or "-1".
int64_t share(std::string_view timeText, std::string_view periodText) {
  int64_t time = 0;
  int64_t period = 0;
  std::from_chars(timeText.begin(), timeText.end(), time);
  std::from_chars(periodText.begin(), periodText.end(), period);
  return time > 0 && period > 0 ? (time - 1) / period + 1 : kUnlimited;
}

int64_t quotaOf(const std::string& folder) {
  const std::string both = readSmallFile(folder + "/cpu.max");
  if (std::string_view rest = both; !rest.empty()) {
    const std::string_view time = take(rest, ' ');
    return share(time, rest);
  }
  return share(readSmallFile(folder + "/cpu.cfs_quota_us"),
               readSmallFile(folder + "/cpu.cfs_period_us"));
}

/// Inside a container, the mount may be the group itself, and the folders below it then absent.
int64_t leastAlong(const std::string& mount, std::string_view path) {
  int64_t least = quotaOf(mount);
  for (; path.size() > 1 && path.front() == '/'; path = path.substr(0, path.rfind('/'))) {
    least = std::min(least, quotaOf(mount + std::string(path)));
  }
  return least;
}

}  // namespace

int32_t processorQuota(const std::string& root) {
  const std::string mount = root + "/sys/fs/cgroup";
  const std::string groups = readSmallFile(root + "/proc/self/cgroup");
  int64_t least = std::min(quotaOf(mount), kUnlimited);
  for (std::string_view rest = groups; !rest.empty();) {
    std::string_view line = take(rest, '\n');
    take(line, ':');
    std::string_view controllers = take(line, ':');
    if (controllers.empty()) least = std::min(least, leastAlong(mount, line));
    while (!controllers.empty()) {
      if (take(controllers, ',') == "cpu")
        least = std::min(least, leastAlong(mount + "/cpu", line));
    }
  }
  return least == kUnlimited ? 0 : static_cast<int32_t>(least);
}

}  // namespace ferrule::runtime::os
