#include "kernel/choices.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <sstream>

#include "support/error.h"

namespace ferrule::kernel {
namespace {

/// A size that varies counts as the power of two next to its hint.
std::string roughType(Value value) {
  std::vector<std::string> sizes;
  for (const Expr& size : value->sizes()) {
    const auto typical = static_cast<uint64_t>(std::max<int64_t>(size.hint(), 1));
    sizes.push_back(size.constant() ? concat(size) : concat('~', std::bit_ceil(typical)));
  }
  return concat(value->dtype(), '[', join(sizes, ","), ']');
}

}  // namespace

std::string siteOf(const Plan& plan, const Kernel& kernel) {
  const Value anchor = kernel.anchor;
  if (anchor == nullptr) {
    const std::string text = describe(plan, kernel);
    return concat(text.substr(0, text.find(' ')), ' ', roughType(kernel.stages.back().value));
  }
  // The other primitives may print names that the user chose.
  std::string site = concat(anchor->primitive);
  if (!anchor->is<prim::Matmul, prim::Convolution, prim::Attention>()) {
    site = site.substr(0, site.find(' '));
  }
  for (const Value operand : anchor->operands) site += concat(' ', roughType(operand));
  return concat(site, " -> ", roughType(anchor));
}

Choices::Choices(std::string_view text) {
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    const size_t first = line.find('\t');
    const size_t last = line.rfind('\t');
    const char* end = line.data() + line.size();
    int64_t value = 0;
    const auto parsed = std::from_chars(line.data() + (last + 1), end, value);
    if (first == last || parsed.ec != std::errc() || parsed.ptr != end) {
      throw InvalidInput(concat("expected a site, a knob and a number, got '", line, "'"));
    }
    given_[{line.substr(0, first), line.substr(first + 1, last - first - 1)}] = value;
  }
}

int64_t Choices::choose(const std::string& site, std::string_view knob, std::vector<int64_t> values,
                        int step) {
  const Key key{site, knob};
  const auto given = given_.find(key);
  const bool overruled = given != given_.end() && std::ranges::count(values, given->second) != 0;
  auto offer = std::ranges::find(offers_, key, &Offer::key);
  if (offer == offers_.end()) offer = offers_.insert(offer, {key, {}, {}});
  for (const int64_t value : values) {
    if (std::ranges::count(offer->values, value) == 0) offer->values.push_back(value);
  }
  offer->steps.insert(step);
  return overruled ? given->second : values.front();
}

std::string Choices::offered() const {
  std::string text;
  for (const auto& [key, values, steps] : offers_) {
    if (values.size() < 2) continue;
    text +=
        concat(key.first, '\t', key.second, '\t', join(values, " "), '\t', join(steps, " "), '\n');
  }
  return text;
}

}  // namespace ferrule::kernel
