// What a Sweep can compute: algorithms whose steps depend on each other, and whose number of steps
// grows with a size, so that the other primitives could only unroll them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ferrule::prim {

/// Each is described for one matrix `x` of the batch, and `y`, that of the second operand.
enum class Recurrence : uint8_t {
  /// All rows but the last become their LU factors, with partial pivoting. Element k of the last
  /// row becomes the row that step k exchanged with row k.
  Lu,
  /// All rows but the last become R, with Householder's vectors under it. Element k of the last
  /// row becomes the scale of reflector k.
  Qr,
  /// The upper triangle becomes U, where `x = U' U`. A step that fails leaves 0 or NaN on the
  /// diagonal.
  Cholesky,
  /// Solves `y result = x`, reading only the lower triangle of y.
  Substitute,
  /// Exchanges row k with row `y[0, k]`, clamped, for each k in turn.
  Exchange,
  /// Squares x `y[0, 0]` times.
  Square,
  /// Row i becomes the logarithm of the sum of the exponentials of rows 0 to i.
  LogSum,
  /// To `x[i, j]` it adds the logarithm of the sum of the exponentials of three results in the row
  /// above: those at j, at j - 1 and, plus `y[0, j]`, at j - 2. This is CTC's forward pass.
  Align,
};

std::string_view name(Recurrence recurrence);
size_t operandCount(Recurrence recurrence);

}  // namespace ferrule::prim
