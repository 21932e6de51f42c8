// Sorts the columns of one row of a sparse product. Rows are short and their order is random, so a
// bitonic network on vectors beats any sort that branches on the keys.
#pragma once

#include "kernel/schedules/writer.h"

namespace ferrule::kernel {

/// Of a positive I64 below 2^53, read from its exponent as a float.
Reg bitWidth(Builder& code, Reg number);

/// How many keys after the last `sortKeys` overwrites, at most.
int64_t sortPadding(const Target& target);

/// Puts `count` I32 keys in rising order, in place.
void sortKeys(Writer& writer, Reg keys, Reg count);

}  // namespace ferrule::kernel
