// Tensors as files hold them, and the names of their types.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::tool {

/// NumPy's own limit.
constexpr size_t kMaxRank = 64;

struct ElementType {
  DLDataTypeCode code;
  int bytes;
  std::string_view name;
  std::string_view inNpy;          ///< without the byte order; empty if the format lacks the type
  std::string_view inSafetensors;  ///< the same
};

/// The type whose `field` is `spelling`, or null.
const ElementType* findType(std::string_view ElementType::* field, std::string_view spelling);
const ElementType& typeOf(DLDataType dtype);

struct Array {
  std::string name;
  const ElementType* type = nullptr;  ///< null for one that Ferrule does not know
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  ///< in elements
  std::byte* data = nullptr;
  std::shared_ptr<void> owner;

  /// Borrows the data.
  static Array of(std::string name, const DLTensor& tensor);
  /// In C order, with unspecified contents.
  static Array allocate(std::string name, const ElementType& type, std::vector<int64_t> shape);

  DLTensor tensor() const;
  size_t bytes() const;
  /// This array if it is in C order, or else such a copy.
  Array inCOrder() const;
};

/// Throws if the rank or the size is beyond the limits.
size_t bytesOf(const ElementType& type, std::span<const int64_t> shape);

/// Of a dense array, whose shape has passed `bytesOf`.
std::vector<int64_t> denseStrides(std::span<const int64_t> shape, bool fortranOrder = false);

/// The arrays have one type and shape.
void copyElements(const Array& from, const Array& to);

/// Such as "float32[?, 3]".
std::string typeText(const ElementType& type, std::span<const int64_t> shape);

/// The first few elements.
std::string previewOf(const Array& array);

}  // namespace ferrule::tool
