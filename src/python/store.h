// The class Store: the runtime's store, and the Python objects whose memory it borrows.
#pragma once

#include "ferrule/runtime.h"
#include "python/object.h"

namespace ferrule::python {

struct Store {
  Ref host;
  Ref capsules;  ///< a dict from each weight's name to the owner of its memory
  std::unique_ptr<ferrule_store, Freeing<ferrule_store_free>> handle;
};

}  // namespace ferrule::python
