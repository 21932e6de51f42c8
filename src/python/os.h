// Everything that the extension asks of the operating system.
#pragma once

#include <string>

namespace ferrule::python::os {

/// The path of a file in the extension's own folder.
std::string besideExtension(const char* name);

/// Loads a library for the rest of the process. Returns null, and sets `cause`, if that fails.
void* loadLibrary(const std::string& path, std::string& cause);

/// Returns null unless the process has the library loaded already.
void* findLoadedLibrary(const std::string& path);

/// Returns null if the library lacks the symbol.
void* findSymbol(void* library, const char* name);

/// The linker's hash of a library in hexadecimal, read from its file. Empty if there is none.
std::string readBuildId(const std::string& path);

/// Whether this process descends by fork() from the one that first asked.
bool isForkedChild();

}  // namespace ferrule::python::os
