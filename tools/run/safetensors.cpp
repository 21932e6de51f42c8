#include "safetensors.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "json.h"
#include "problem.h"

namespace ferrule::tool {
namespace {

constexpr size_t kLengthBytes = 8;
/// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

std::vector<int64_t> counts(const Json& entry, std::string_view name) {
  std::vector<int64_t> result;
  for (const Json& item : entry.member(name, Json::Kind::List).items) {
    if (item.kind != Json::Kind::Count) {
      fail(Exit::BadInput, "'", entry.key, "' has no valid '", name, "'");
    }
    result.push_back(item.count);
  }
  return result;
}

/// Adds the tensor's bytes to `extents`.
Array parseEntry(const Json& entry, std::span<std::byte> data,
                 std::multiset<std::pair<int64_t, int64_t>>& extents) {
  const std::vector<int64_t> offsets = counts(entry, "data_offsets");
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    fail(Exit::BadInput, "'", entry.key, "' has no valid 'data_offsets'");
  }
  if (offsets[1] > std::ssize(data)) {
    fail(Exit::BadInput, "it is truncated: '", entry.key, "' ends ", offsets[1],
         " bytes after the header, and ", data.size(), " follow it");
  }
  extents.emplace(offsets[0], offsets[1]);

  const std::string& dtype = entry.member("dtype", Json::Kind::Text).text;
  Array array = {entry.key, findType(&ElementType::inSafetensors, dtype), counts(entry, "shape")};
  if (array.type == nullptr) return array;
  if (array.bytes() != static_cast<size_t>(offsets[1] - offsets[0])) {
    fail(Exit::BadInput, "'", entry.key, "' has ", offsets[1] - offsets[0], " bytes, but ",
         typeText(*array.type, array.shape), " takes ", array.bytes());
  }
  array.strides = denseStrides(array.shape);
  array.data = data.data() + offsets[0];
  return array;
}

}  // namespace

bool isSafetensors(std::span<const std::byte> file) {
  return file.size() > kLengthBytes && file[kLengthBytes] == std::byte{'{'};
}

std::vector<Array> parseSafetensors(std::span<std::byte> file) {
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  file = file.subspan(kLengthBytes);
  if (length > kMaxHeaderBytes) {
    fail(Exit::BadInput, "its header has ", length, " bytes; the limit is ", kMaxHeaderBytes);
  }
  if (length > file.size()) fail(Exit::BadInput, "it is truncated within its safetensors header");
  const Json header = parseJson({reinterpret_cast<const char*>(file.data()), length});
  const std::span<std::byte> data = file.subspan(length);

  std::vector<Array> arrays;
  std::set<std::string_view> names;
  std::multiset<std::pair<int64_t, int64_t>> extents;
  for (const Json& entry : header.items) {
    if (!names.insert(entry.key).second) fail(Exit::BadInput, "it has '", entry.key, "' twice");
    if (entry.key != "__metadata__") arrays.push_back(parseEntry(entry, data, extents));
  }
  extents.emplace(data.size(), data.size());
  int64_t covered = 0;
  for (const auto& [begin, end] : extents) {
    if (begin != covered) {
      fail(Exit::BadInput, "its tensors overlap or leave a gap, ", std::min(begin, covered),
           " bytes after the header");
    }
    covered = end;
  }
  return arrays;
}

std::string safetensorsHeader(std::span<const Array> arrays) {
  std::string text = "{";
  size_t offset = 0;
  for (const Array& array : arrays) {
    std::string sizes;
    for (const int64_t size : array.shape) sizes += toText(sizes.empty() ? "" : ",", size);
    text += toText(text.size() > 1 ? "," : "", quoteJson(array.name), R"(:{"dtype":")",
                   array.type->inSafetensors, R"(","shape":[)", sizes, R"(],"data_offsets":[)",
                   offset, ",", offset + array.bytes(), "]}");
    offset += array.bytes();
  }
  text += '}';
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();
  return text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
}

}  // namespace ferrule::tool
