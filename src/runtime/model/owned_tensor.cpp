#include "runtime/model/owned_tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/checked.h"
#include "runtime/gpu/device.h"
#include "runtime/model/limits.h"
#include "runtime/os.h"
#include "runtime/tensor.h"

namespace ferrule::runtime {
namespace {

constexpr int64_t kAlignment = 64;
/// A copy that transposes goes in squares of this side, whose cache lines stay in the cache.
constexpr int64_t kTile = 32;

struct Handle {
  DLManagedTensorVersioned managed;
  Memory memory;
  std::vector<int64_t> layout;  ///< sizes, then strides
};

Memory allocateMemory(int64_t bytes) {
  std::shared_ptr<std::byte[]> block;
  try {
    block = std::make_shared_for_overwrite<std::byte[]>(checkedAdd(bytes, kAlignment));
  } catch (const std::bad_alloc&) {
    throw Failure(FERRULE_OUT_OF_MEMORY, "out of memory: cannot allocate ", bytes, " bytes");
  }
  std::byte* data = block.get() + -reinterpret_cast<uintptr_t>(block.get()) % kAlignment;
  os::preferHugePages(data, bytes);
  return {std::move(block), data};
}

OwnedTensor makeHandle(Memory memory, std::byte* data, const DLTensor& layout) {
  auto handle = std::make_unique<Handle>();
  const size_t rank = layout.ndim;
  handle->memory = std::move(memory);
  // Never empty, since some consumers take null strides for an error.
  handle->layout.resize(2 * rank + 1);
  const std::span<int64_t> numbers = handle->layout;
  std::copy_n(layout.shape, rank, numbers.begin());
  std::copy_n(layout.strides, rank, numbers.subspan(rank).begin());
  handle->managed = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = handle.get(),
      .deleter =
          [](DLManagedTensorVersioned* self) { delete static_cast<Handle*>(self->manager_ctx); },
      .flags = 0,
      .dl_tensor = borrowedTensor(data, layout.dtype, numbers.first(rank), numbers.subspan(rank))};
  handle->managed.dl_tensor.device = layout.device;
  return OwnedTensor(&handle.release()->managed);
}

/// One loop of a copy, with strides in bytes.
struct Loop {
  int64_t size;
  int64_t to;
  int64_t from;
};

template <size_t kBytes>
void copyMatrix(std::byte* to, const std::byte* from, Loop rows, Loop columns) {
  if (columns.to == kBytes && columns.from == kBytes) {
    for (int64_t row = 0; row < rows.size; ++row) {
      std::memcpy(to + row * rows.to, from + row * rows.from, columns.size * kBytes);
    }
    return;
  }
  for (int64_t top = 0; top < rows.size; top += kTile) {
    for (int64_t left = 0; left < columns.size; left += kTile) {
      const int64_t right = std::min(left + kTile, columns.size);
      for (int64_t row = top; row < std::min(top + kTile, rows.size); ++row) {
        for (int64_t column = left; column < right; ++column) {
          std::memcpy(to + (row * rows.to + column * columns.to),
                      from + (row * rows.from + column * columns.from), kBytes);
        }
      }
    }
  }
}

/// `loops` has the innermost first, and at least two.
void copyLoops(std::byte* to, const std::byte* from, std::span<const Loop> loops, int width) {
  if (loops.size() > 2) {
    const Loop outer = loops.back();
    for (int64_t index = 0; index < outer.size; ++index) {
      copyLoops(to + index * outer.to, from + index * outer.from, loops.first(loops.size() - 1),
                width);
    }
    return;
  }
  static constexpr std::array kByWidth = {copyMatrix<1>, copyMatrix<2>, copyMatrix<4>,
                                          copyMatrix<8>, copyMatrix<16>};
  kByWidth[std::countr_zero(static_cast<unsigned>(width))](to, from, loops[1], loops[0]);
}

/// The axes from the least stride to the greatest, and among equals from the last.
std::array<size_t, kMaxAxes> memoryOrder(const DLTensor& tensor) {
  std::array<size_t, kMaxAxes> order = {};
  const auto magnitude = [&](size_t axis) {
    const auto stride = static_cast<uint64_t>(strideOf(tensor, axis));
    return std::min(stride, -stride);
  };
  for (size_t axis = 0; axis < sizesOf(tensor).size(); ++axis) {
    size_t place = axis;
    for (; place > 0 && magnitude(order[place - 1]) >= magnitude(axis); --place) {
      order[place] = order[place - 1];
    }
    order[place] = axis;
  }
  return order;
}

}  // namespace

DLTensor borrowedTensor(const void* data, DLDataType type, std::span<const int64_t> sizes,
                        std::span<const int64_t> strides) {
  return {.data = const_cast<void*>(data),
          .device = {kDLCPU, 0},
          .ndim = static_cast<int32_t>(sizes.size()),
          .dtype = type,
          .shape = const_cast<int64_t*>(sizes.data()),
          .strides = const_cast<int64_t*>(strides.data())};
}

int64_t extentOf(const DLTensor& tensor) {
  if (isEmpty(tensor)) return 0;
  int64_t elements = 1;
  for (size_t axis = 0; axis < sizesOf(tensor).size(); ++axis) {
    elements = checkedAdd(elements, checkedMul(tensor.shape[axis] - 1, strideOf(tensor, axis)));
  }
  return checkedMul(elements, tensor.dtype.bits / 8);
}

OwnedTensor allocateTensor(const DLTensor& layout) {
  Memory memory = isMainMemory(layout.device)
                      ? allocateMemory(extentOf(layout))
                      : gpu::Device::holding(layout.device).allocateTensor(extentOf(layout));
  std::byte* data = memory.get();
  return makeHandle(std::move(memory), data, layout);
}

OwnedTensor shareTensor(const OwnedTensor& owner, const DLTensor& view) {
  return makeHandle(static_cast<const Handle*>(owner->manager_ctx)->memory, dataOf(view), view);
}

OwnedTensor denseCopy(const DLTensor& source) {
  const auto order = memoryOrder(source);
  std::array<int64_t, kMaxAxes> strides = {};
  int64_t stride = 1;
  for (const size_t axis : std::span(order).first(source.ndim)) {
    strides[axis] = stride;
    stride = checkedMul(stride, std::max<int64_t>(source.shape[axis], 1));
  }
  OwnedTensor copy =
      allocateTensor(borrowedTensor(nullptr, source.dtype, sizesOf(source), strides));
  copyElements(copy->dl_tensor, source);
  return copy;
}

void copyElements(const DLTensor& destination, const DLTensor& source) {
  if (isEmpty(destination)) return;
  const int width = destination.dtype.bits / 8;
  const auto order = memoryOrder(destination);
  std::array<Loop, kMaxAxes> loops = {{{1, width, width}, {1, 0, 0}}};
  size_t count = 0;
  for (const size_t axis : std::span(order).first(destination.ndim)) {
    if (destination.shape[axis] == 1) continue;
    const Loop loop{destination.shape[axis], checkedMul(strideOf(destination, axis), width),
                    checkedMul(strideOf(source, axis), width)};
    Loop* inner = count > 0 ? &loops[count - 1] : nullptr;
    if (inner != nullptr && loop.to == checkedMul(inner->to, inner->size) &&
        loop.from == checkedMul(inner->from, inner->size)) {
      inner->size *= loop.size;
    } else {
      loops[count++] = loop;
    }
  }
  // The source's own innermost axis joins the destination's in the tiles.
  for (size_t index = 2; index < count; ++index) {
    if (loops[index].from == width) std::swap(loops[1], loops[index]);
  }
  copyLoops(dataOf(destination), dataOf(source), std::span(loops).first(std::max<size_t>(count, 2)),
            width);
}

}  // namespace ferrule::runtime
