// What the handles of ferrule/runtime.h point to.
#pragma once

#include <memory>

#include "ferrule/runtime.h"
#include "runtime/instance.h"

struct ferrule_program {
  std::shared_ptr<const ferrule::runtime::LoadedProgram> loaded;
};

struct ferrule_store {
  std::shared_ptr<ferrule::runtime::Store> shared;
};

struct ferrule_instance : ferrule::runtime::Instance {
  using Instance::Instance;
};
