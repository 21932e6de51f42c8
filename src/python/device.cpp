#include "python/device.h"

#include "python/module.h"
#include "runtime/private_api.h"

namespace ferrule::python {

PyObject* transfer(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    unsigned char direction = 0;
    unsigned long long to = 0;
    unsigned long long from = 0;
    long long bytes = 0;
    parse(arguments, nullptr, "bKKL:transfer", {"", "", "", "", nullptr}, &direction, &to, &from,
          &bytes);
    // NOLINTBEGIN(performance-no-int-to-ptr)
    ModuleState::of(module).callWithoutGil(ferrule_private_transfer, DLDevice{kDLExtDev, 0},
                                           static_cast<ferrule_private_direction>(direction),
                                           reinterpret_cast<void*>(to),
                                           reinterpret_cast<void*>(from), bytes);
    // NOLINTEND(performance-no-int-to-ptr)
    return none();
  });
}

PyObject* deviceMemory(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    int trims = 0;
    parse(arguments, nullptr, "p:device_memory", {"", nullptr}, &trims);
    int64_t held = 0;
    int64_t spare = 0;
    ModuleState::of(module).call(ferrule_private_memory, trims, &held, &spare);
    return own(Py_BuildValue("LL", static_cast<long long>(held), static_cast<long long>(spare)));
  });
}

PyObject* describeDevice(PyObject* module, PyObject* arguments) {
  return guarded([&] {
    const char* api = nullptr;
    int index = 0;
    parse(arguments, nullptr, "si:device", {"", "", nullptr}, &api, &index);
    char* text = nullptr;
    ModuleState::of(module).callWithoutGil(ferrule_private_device, api, index, &text);
    const std::unique_ptr<char, void (*)(char*)> owned(text, ferrule_message_free);
    return own(PyUnicode_RSplit(toPython(text).get(), toPython("\n").get(), 1));
  });
}

}  // namespace ferrule::python
