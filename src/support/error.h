// The compiler's exceptions. The C boundary turns each kind into a status and a message.
#pragma once

#include <stdexcept>

#include "support/text.h"

namespace ferrule {

/// The caller's input is malformed: a graph that does not parse, an unknown option.
class InvalidInput : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The input is valid PyTorch that Ferrule cannot compile exactly.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A defect in Ferrule itself.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace ferrule

/// Reports a defect in Ferrule. The arguments are streamed into the message.
#define FERRULE_FAIL(...) \
  throw ::ferrule::InternalError(::ferrule::concat(__FILE_NAME__, ":", __LINE__, ": ", __VA_ARGS__))

/// States an invariant. Stays on in release builds.
#define FERRULE_CHECK(condition, ...)            \
  do {                                           \
    if (!(condition)) FERRULE_FAIL(__VA_ARGS__); \
  } while (false)
