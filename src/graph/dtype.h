// Element types.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string_view>

namespace ferrule {

/// F16 and BF16 are storage types: they are moved, selected and cast, never computed in.
/// A Bool occupies one byte in memory.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

int byteSize(DType dtype);
bool isFloat(DType dtype);
/// True for the signed and unsigned integers; false for Bool.
bool isInteger(DType dtype);
/// True for F16 and BF16.
bool isHalf(DType dtype);

/// The short name that the textual IRs use: "bool", "u8", "i64", "bf16", "f32".
std::string_view name(DType dtype);
std::optional<DType> parseDType(std::string_view text);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace ferrule
