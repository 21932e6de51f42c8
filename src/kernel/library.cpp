#include "kernel/library.h"

#include <algorithm>

#include "support/text.h"

namespace ferrule::kernel {

uint32_t Library::add(Function function) {
  const auto position = static_cast<uint32_t>(functions_.size());
  const auto [entry, fresh] = byBody_.try_emplace(
      concat(function.threads, ' ', function.localBytes, function.body), position);
  if (fresh) {
    function.name = concat("kernel_", position);
    functions_.push_back(std::move(function));
  }
  return entry->second;
}

void Library::require(const std::string& name, const std::function<Function()>& write) {
  if (std::ranges::find(functions_, name, &Function::name) == functions_.end()) {
    functions_.push_back(write());
  }
}

int64_t Library::errorCode(const std::string& message) {
  const int64_t position = std::ranges::find(messages_, message) - messages_.begin();
  if (position == std::ssize(messages_)) messages_.push_back(message);
  return position + 1;
}

}  // namespace ferrule::kernel
