// The decisions of schedules that tuning may overrule. None changes what a kernel reads or writes.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "kernel/plan/plan.h"

namespace ferrule::kernel {

/// Names a kernel by its kind and sizes alone, so that like kernels of any model share a name.
std::string siteOf(const Plan& plan, const Kernel& kernel);

class Choices {
 public:
  /// Each line is a site, a knob and a value, between tabs. Throws InvalidInput.
  explicit Choices(std::string_view text = {});

  /// The value that was given for the knob, if it is among `values`, and otherwise the first.
  int64_t choose(const std::string& site, std::string_view knob, std::vector<int64_t> values,
                 int step);

  /// A line for each knob that was asked for: the site, the knob, its values and the steps of the
  /// main entry that depend on it. Tabs separate the fields, and spaces the numbers.
  std::string offered() const;

 private:
  using Key = std::pair<std::string, std::string>;
  struct Offer {
    Key key;
    std::vector<int64_t> values;
    std::set<int> steps;
  };

  std::map<Key, int64_t> given_;
  std::vector<Offer> offers_;
};

}  // namespace ferrule::kernel
