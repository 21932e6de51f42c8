#include "runtime/gpu/driver.h"

#include "runtime/failure.h"
#include "runtime/os.h"

namespace ferrule::runtime::gpu {

Driver::Driver(std::initializer_list<const char*> names, std::string_view need,
               std::string_view remedy)
    : need_(need), remedy_(remedy) {
  // One that the host has loaded is the one that suits the host's other libraries.
  for (const bool onlyIfLoaded : {true, false}) {
    for (const char* name : names) {
      if (library_ == nullptr) library_ = os::openLibrary(name, onlyIfLoaded);
    }
  }
  if (library_ == nullptr) fail(toText(*names.begin(), " cannot be loaded"));
}

Driver::Symbol Driver::operator[](const char* name) const {
  void* address = os::findSymbol(library_, name);
  if (address == nullptr) fail(toText("this one is too old to have ", name));
  return {address};
}

void Driver::fail(std::string_view cause) const {
  throw Failure(FERRULE_NO_DEVICE, need_, ", but ", cause, "; ", remedy_);
}

}  // namespace ferrule::runtime::gpu
