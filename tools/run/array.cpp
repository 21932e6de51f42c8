#include "array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <new>

#include "problem.h"

namespace ferrule::tool {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::align_val_t kAlignment{64};
constexpr int64_t kPreviewElements = 8;

constexpr auto kTypes = std::to_array<ElementType>({
    {kDLBool, 1, "bool", "b1", "BOOL"},
    {kDLInt, 1, "int8", "i1", "I8"},
    {kDLInt, 2, "int16", "i2", "I16"},
    {kDLInt, 4, "int32", "i4", "I32"},
    {kDLInt, 8, "int64", "i8", "I64"},
    {kDLUInt, 1, "uint8", "u1", "U8"},
    {kDLUInt, 2, "uint16", "u2", "U16"},
    {kDLUInt, 4, "uint32", "u4", "U32"},
    {kDLUInt, 8, "uint64", "u8", "U64"},
    {kDLFloat, 2, "float16", "f2", "F16"},
    {kDLBfloat, 2, "bfloat16", "", "BF16"},
    {kDLFloat, 4, "float32", "f4", "F32"},
    {kDLFloat, 8, "float64", "f8", "F64"},
    {kDLComplex, 4, "complex32", "", ""},
    {kDLComplex, 8, "complex64", "c8", "C64"},
    {kDLComplex, 16, "complex128", "c16", ""},
});

void copyAxis(const Array& from, const Array& to, size_t axis, int64_t source, int64_t target) {
  const int64_t bytes = from.type->bytes;
  const size_t axes = from.shape.size() - axis;
  if (axes == 0 || (axes == 1 && from.strides[axis] == 1 && to.strides[axis] == 1)) {
    const int64_t count = axes == 0 ? 1 : from.shape[axis];
    std::memcpy(to.data + target * bytes, from.data + source * bytes, count * bytes);
    return;
  }
  for (int64_t i = 0; i < from.shape[axis]; ++i) {
    copyAxis(from, to, axis + 1, source + i * from.strides[axis], target + i * to.strides[axis]);
  }
}

uint64_t bitsAt(const std::byte* element, int bytes) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, bytes);
  return bits;
}

float widenFloat16(uint64_t bits) {
  const auto exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<float>(bits & 1023);
  float value = std::ldexp(exponent == 0 ? fraction : fraction + 1024, std::max(exponent, 1) - 25);
  if (exponent == 31) value = fraction == 0 ? INFINITY : NAN;
  return (bits >> 15) != 0 ? -value : value;
}

/// With the fewest digits that read back as the same number.
template <typename Float>
std::string shortest(Float value) {
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

std::string elementText(const std::byte* element, DLDataTypeCode code, int bytes) {
  if (code == kDLComplex) {
    const std::string imaginary = elementText(element + bytes / 2, kDLFloat, bytes / 2);
    return toText(elementText(element, kDLFloat, bytes / 2), imaginary[0] == '-' ? "" : "+",
                  imaginary, "j");
  }
  const uint64_t bits = bitsAt(element, bytes);
  const int unused = 64 - 8 * bytes;
  switch (code) {
    case kDLBool:
      return bits != 0 ? "true" : "false";
    case kDLInt:
      return std::to_string(static_cast<int64_t>(bits << unused) >> unused);
    case kDLUInt:
      return std::to_string(bits);
    case kDLBfloat:
      return shortest(std::bit_cast<float>(static_cast<uint32_t>(bits << 16)));
    default:
      if (bytes == 8) return shortest(std::bit_cast<double>(bits));
      return shortest(bytes == 2 ? widenFloat16(bits)
                                 : std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
}

}  // namespace

const ElementType* findType(std::string_view ElementType::* field, std::string_view spelling) {
  for (const ElementType& type : kTypes) {
    if (!spelling.empty() && type.*field == spelling) return &type;
  }
  return nullptr;
}

const ElementType& typeOf(DLDataType dtype) {
  for (const ElementType& type : kTypes) {
    if (type.code == dtype.code && 8 * type.bytes == dtype.bits) return type;
  }
  fail(Exit::BadModel, "the model has elements of DLPack type ", int{dtype.code}, " and ",
       int{dtype.bits}, " bits, which this version of ferrule-run does not know");
}

Array Array::of(std::string name, const DLTensor& tensor) {
  return {std::move(name),
          &typeOf(tensor.dtype),
          {tensor.shape, tensor.shape + tensor.ndim},
          {tensor.strides, tensor.strides + tensor.ndim},
          static_cast<std::byte*>(tensor.data) + tensor.byte_offset};
}

Array Array::allocate(std::string name, const ElementType& type, std::vector<int64_t> shape) {
  void* data = operator new(bytesOf(type, shape), kAlignment);
  std::shared_ptr<void> owner(data, [](void* memory) { operator delete(memory, kAlignment); });
  std::vector<int64_t> strides = denseStrides(shape);
  return {
      std::move(name), &type, std::move(shape), std::move(strides), static_cast<std::byte*>(data),
      std::move(owner)};
}

DLTensor Array::tensor() const {
  return {.data = data,
          .device = {kDLCPU, 0},
          .ndim = static_cast<int32_t>(shape.size()),
          .dtype = {static_cast<uint8_t>(type->code), static_cast<uint8_t>(8 * type->bytes), 1},
          .shape = const_cast<int64_t*>(shape.data()),
          .strides = const_cast<int64_t*>(strides.data())};
}

size_t Array::bytes() const { return bytesOf(*type, shape); }

Array Array::inCOrder() const {
  if (strides == denseStrides(shape)) return *this;
  Array copy = allocate(name, *type, shape);
  copyElements(*this, copy);
  return copy;
}

size_t bytesOf(const ElementType& type, std::span<const int64_t> shape) {
  if (shape.size() > kMaxRank) {
    fail(Exit::BadInput, "a tensor has ", shape.size(), " axes; the limit is ", kMaxRank);
  }
  // Sizes of 0 are left out, as they are from strides.
  int64_t bytes = type.bytes;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      fail(Exit::BadInput, "a tensor of ", typeText(type, shape), " is beyond 2^63 bytes");
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

std::vector<int64_t> denseStrides(std::span<const int64_t> shape, bool fortranOrder) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t step = 0; step < shape.size(); ++step) {
    const size_t axis = fortranOrder ? step : shape.size() - 1 - step;
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

void copyElements(const Array& from, const Array& to) {
  if (from.bytes() > 0) copyAxis(from, to, 0, 0, 0);
}

std::string typeText(const ElementType& type, std::span<const int64_t> shape) {
  std::string text = toText(type.name, "[");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (axis > 0) text += ", ";
    text += shape[axis] < 0 ? "?" : std::to_string(shape[axis]);
  }
  return text + "]";
}

std::string previewOf(const Array& array) {
  const auto count = static_cast<int64_t>(array.bytes()) / array.type->bytes;
  std::string text;
  for (int64_t position = 0; position < std::min(count, kPreviewElements); ++position) {
    int64_t offset = 0;
    int64_t rest = position;
    for (size_t axis = array.shape.size(); axis-- > 0; rest /= array.shape[axis]) {
      offset += rest % array.shape[axis] * array.strides[axis];
    }
    if (position > 0) text += ' ';
    const ElementType& type = *array.type;
    text += elementText(array.data + offset * type.bytes, type.code, type.bytes);
  }
  return count > kPreviewElements ? text + " ..." : text;
}

}  // namespace ferrule::tool
