/* Fails the build if the public header is not plain C99. */
#pragma GCC diagnostic error "-Wpedantic"
#include "ferrule/runtime.h"
