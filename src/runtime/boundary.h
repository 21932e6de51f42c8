// Turns exceptions into a status and a message, where C++ meets a C interface.
#pragma once

#include <cstring>
#include <new>

#include "runtime/failure.h"

namespace ferrule::runtime {

/// The message comes from malloc.
inline ferrule_status report(ferrule_status status, const char* text, char** message) noexcept {
  if (message != nullptr) *message = strdup(text);
  return status;
}

/// Runs `body`, which returns a status, and lets no exception out.
template <typename Body>
ferrule_status guarded(char** message, const Body& body) noexcept {
  if (message != nullptr) *message = nullptr;
  try {
    return body();
  } catch (const Failure& failure) {
    return report(failure.status(), failure.what(), message);
  } catch (const std::bad_alloc&) {
    return report(FERRULE_OUT_OF_MEMORY, "out of memory", message);
  } catch (const std::exception& error) {
    return report(FERRULE_INTERNAL_ERROR, error.what(), message);
  } catch (...) {
    return report(FERRULE_INTERNAL_ERROR, "an exception of unknown type", message);
  }
}

/// Returns a pointer that came from C, unless it is null.
template <typename Pointer>
Pointer required(Pointer pointer, const char* name) {
  if (pointer == nullptr) throw Failure(FERRULE_INVALID_ARGUMENT, "'", name, "' must not be NULL");
  return pointer;
}

}  // namespace ferrule::runtime
