#include "npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>

#include "problem.h"

namespace ferrule::tool {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxNpyHeaderBytes = 65535;
constexpr size_t kHeaderAlignment = 64;

struct Header {
  std::string_view descr;
  bool fortranOrder;
  std::vector<int64_t> shape;
};

/// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> fortranOrder;
    std::optional<std::vector<int64_t>> shape;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = string();
      expect(":");
      if (key == "descr" && !descr) {
        if (peek("[")) fail(Exit::BadInput, "it holds records; save each field as an array");
        descr = string();
      } else if (key == "fortran_order" && !fortranOrder) {
        fortranOrder = accept("True");
        if (!*fortranOrder) expect("False");
      } else if (key == "shape" && !shape) {
        shape = sizes();
      } else {
        malformed("descr, fortran_order and shape, once each");
      }
      if (!peek("}")) expect(",");
    }
    skipSpace();
    if (!rest_.empty()) malformed("its end");
    if (!descr || !fortranOrder || !shape) malformed("descr, fortran_order and shape");
    return {*descr, *fortranOrder, std::move(*shape)};
  }

 private:
  [[noreturn]] static void malformed(std::string_view wanted) {
    fail(Exit::BadInput, "the .npy header is malformed: expected ", wanted);
  }

  void skipSpace() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool peek(std::string_view token) {
    skipSpace();
    return rest_.starts_with(token);
  }

  bool accept(std::string_view token) {
    if (!peek(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) malformed(toText("'", token, "'"));
  }

  std::string_view string() {
    if (!peek("'") && !peek("\"")) malformed("a string");
    const size_t end = rest_.find(rest_.front(), 1);
    if (end == std::string_view::npos) malformed("the end of a string");
    const std::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  std::vector<int64_t> sizes() {
    std::vector<int64_t> result;
    expect("(");
    while (!accept(")")) {
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) malformed("a size from 0 to 2^63 - 1");
      rest_.remove_prefix(end - rest_.data());
      accept("L");  // as Python 2 wrote long integers
      result.push_back(size);
      if (!peek(")")) expect(",");
    }
    return result;
  }

  std::string_view rest_;
};

/// Removes the header from `file`.
std::string_view takeHeader(std::span<std::byte>& file) {
  const auto take = [&](size_t bytes) {
    if (file.size() < bytes) fail(Exit::BadInput, "it is truncated within its .npy header");
    const std::string_view taken(reinterpret_cast<const char*>(file.data()), bytes);
    file = file.subspan(bytes);
    return taken;
  };
  take(kMagic.size());
  const int major = static_cast<uint8_t>(take(1)[0]);
  const int minor = static_cast<uint8_t>(take(1)[0]);
  if (major < 1 || major > 3 || minor != 0) {
    fail(Exit::BadInput, "it has .npy version ", major, ".", minor, "; 1.0, 2.0 and 3.0 are known");
  }
  const std::string_view field = take(major == 1 ? 2 : 4);
  uint32_t length = 0;
  std::memcpy(&length, field.data(), field.size());
  if (length > kMaxNpyHeaderBytes) {
    fail(Exit::BadInput, "its .npy header has ", length, " bytes; the limit is ",
         kMaxNpyHeaderBytes);
  }
  return take(length);
}

const ElementType& typeFor(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  if (const ElementType* type = findType(&ElementType::inNpy, code)) return *type;
  if (code == "O")
    fail(Exit::BadInput, "it holds pickled Python objects; save an array of numbers");
  fail(Exit::BadInput, "its dtype '", descr.substr(0, 20), "' is not supported",
       code == "V2" ? "; save bfloat16 as safetensors" : "; save it with the model's dtype");
}

}  // namespace

bool isNpy(std::span<const std::byte> file) {
  return std::string_view(reinterpret_cast<const char*>(file.data()), file.size())
      .starts_with(kMagic);
}

Array parseNpy(std::span<std::byte> file) {
  const Header header = HeaderParser(takeHeader(file)).parse();
  const ElementType& type = typeFor(header.descr);
  const size_t bytes = bytesOf(type, header.shape);
  if (file.size() != bytes) {
    fail(Exit::BadInput, file.size() < bytes ? "it is truncated" : "it holds more than one array",
         ": ", typeText(type, header.shape), " takes ", bytes, " bytes, and ", file.size(),
         " follow the header");
  }
  const size_t width = type.code == kDLComplex ? type.bytes / 2 : type.bytes;
  if (header.descr.starts_with('>')) {
    for (size_t at = 0; at < bytes; at += width) std::ranges::reverse(file.subspan(at, width));
  }
  return {"", &type, header.shape, denseStrides(header.shape, header.fortranOrder), file.data()};
}

std::string npyHeader(const Array& array) {
  std::string sizes;
  for (const int64_t size : array.shape) sizes += toText(sizes.empty() ? "" : ", ", size);
  std::string text = toText("{'descr': '", array.type->bytes == 1 ? "|" : "<", array.type->inNpy,
                            "', 'fortran_order': False, 'shape': (", sizes,
                            array.shape.size() == 1 ? "," : "", "), }");
  const size_t unpadded = kMagic.size() + 4 + text.size() + 1;
  text.append(-unpadded % kHeaderAlignment, ' ').push_back('\n');
  return toText(kMagic, '\1', '\0', static_cast<char>(text.size()),
                static_cast<char>(text.size() >> 8), text);
}

}  // namespace ferrule::tool
