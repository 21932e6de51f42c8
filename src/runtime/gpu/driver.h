// A vendor's library, loaded at run time so that everything else works without it.
#pragma once

#include <initializer_list>
#include <string_view>

namespace ferrule::runtime::gpu {

class Driver {
 public:
  /// Converts to a pointer to a function of any type.
  struct Symbol {
    void* address;

    template <typename Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  /// Loads the first that there is, for good. The texts are static, and go into each Failure.
  Driver(std::initializer_list<const char*> names, std::string_view need, std::string_view remedy);

  /// Throws Failure if the library lacks it.
  Symbol operator[](const char* name) const;

  [[noreturn]] void fail(std::string_view cause) const;

 private:
  void* library_ = nullptr;
  std::string_view need_;
  std::string_view remedy_;
};

}  // namespace ferrule::runtime::gpu
