// A libFuzzer target for operator schemas: one on each of two lines. Any exception but InvalidInput
// is a finding, and so is a schema that does not survive printing or that differs from itself.
#include <algorithm>
#include <cstdint>

#include "schema/autogen.h"
#include "schema/changes.h"
#include "schema/cpp_signature.h"
#include "support/error.h"

namespace {

using namespace ferrule;
using namespace ferrule::schema;

std::optional<Schema> tryParse(std::string_view text) {
  try {
    return parseSchema(text);
  } catch (const InvalidInput&) {
    return std::nullopt;
  }
}

void exercise(const Schema& schema) {
  const std::string printed = toString(schema);
  FERRULE_CHECK(std::ranges::all_of(printed, [](char c) { return c >= ' ' && c <= '~'; }), printed);
  if (printed.size() <= kMaxSchemaBytes) {
    const std::optional<Schema> again = tryParse(printed);
    FERRULE_CHECK(again && toString(*again) == printed, printed);
  }
  FERRULE_CHECK(compare(schema, schema).empty(), printed);
  cppSignature(schema);
  for (const char* name : {"f.out", "f_functional"}) {
    try {
      cppSignature(generatedVariant(schema, name));
    } catch (const InvalidInput&) {
      continue;
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const size_t split = std::min(text.find('\n'), size);
  const std::optional<Schema> first = tryParse(text.substr(0, split));
  const std::optional<Schema> second = tryParse(text.substr(split));
  if (first) exercise(*first);
  if (first && second) compare(*first, *second);
  return 0;
}
