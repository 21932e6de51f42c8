// How records become bytes: every field in order, unpadded and little-endian, with a 64-bit count
// before each string and list. An overload of `fields` states a record's layout, once for writing
// and reading.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "runtime/program.h"

namespace ferrule::runtime {

static_assert(std::endian::native == std::endian::little);

template <typename T, typename Record>
concept Is = std::is_same_v<std::remove_const_t<T>, Record>;

// The records that programs and manifests have in common.
void fields(auto& io, Is<SizeOp> auto& x) { io(x.kind, x.a, x.b); }
void fields(auto& io, Is<Guard> auto& x) { io(x.condition, x.text); }
void fields(auto& io, Is<ElementType> auto& x) { io(x.code, x.bits); }

template <typename T>
concept Sequence = requires(T items) { items.size(); };

/// A sequence that is copied as one block.
template <typename T>
concept Block = Sequence<T> && std::is_arithmetic_v<typename T::value_type>;

struct Writer {
  std::vector<uint8_t> bytes;

  void operator()(const auto&... values) { (write(values), ...); }

  void copy(const void* data, size_t size) {
    const auto* first = static_cast<const uint8_t*>(data);
    bytes.insert(bytes.end(), first, first + size);
  }

  template <typename T>
  void write(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      copy(&value, sizeof(T));
    } else if constexpr (Block<T>) {
      write(uint64_t{value.size()});
      copy(value.data(), value.size() * sizeof(typename T::value_type));
    } else if constexpr (Sequence<T>) {
      write(uint64_t{value.size()});
      for (const auto& item : value) write(item);
    } else {
      fields(*this, value);
    }
  }
};

struct Reader {
  std::span<const uint8_t> rest;
  /// Throws, in words that suit what is being read.
  void (*fail)(std::string_view cause);

  void operator()(auto&... values) { (read(values), ...); }

  void expect(uint64_t count, size_t bytesEach) const {
    if (count > rest.size() / bytesEach) fail("it ends too early");
  }

  void copy(void* data, size_t size) {
    expect(size, 1);
    if (size > 0) std::memcpy(data, rest.data(), size);
    rest = rest.subspan(size);
  }

  template <typename T>
  T next() {
    T value{};
    copy(&value, sizeof(T));
    return value;
  }

  template <typename T>
  void read(T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = next<uint8_t>() != 0;
    } else if constexpr (std::is_scalar_v<T>) {
      value = next<T>();
    } else if constexpr (Block<T>) {
      const auto count = next<uint64_t>();
      expect(count, sizeof(typename T::value_type));
      value.resize(count);
      copy(value.data(), count * sizeof(typename T::value_type));
    } else if constexpr (Sequence<T>) {
      for (auto count = next<uint64_t>(); count > 0; --count) read(value.emplace_back());
    } else {
      fields(*this, value);
    }
  }
};

/// XXH3's 64 bits, with no seed.
uint64_t checksum(std::span<const uint8_t> bytes);

}  // namespace ferrule::runtime
