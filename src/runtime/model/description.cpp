#include "runtime/model/description.h"

#include "runtime/failure.h"

namespace ferrule::runtime {
namespace {

std::string jsonString(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string json = "\"";
  for (const char character : text) {
    const auto code = static_cast<uint8_t>(character);
    if (code < 0x20) {
      json.append("\\u00").append({kDigits[code / 16], kDigits[code % 16]});
      continue;
    }
    if (character == '"' || character == '\\') json += '\\';
    json += character;
  }
  return json + '"';
}

std::string_view jsonBool(bool value) { return value ? "true" : "false"; }

template <typename Item>
std::string jsonList(const std::vector<Item>& items, const auto& toJson) {
  std::string json = "[";
  for (const Item& item : items) json.append(json.size() > 1 ? ", " : "").append(toJson(item));
  return json + ']';
}

std::string placeFields(const Section& section) {
  return toText(R"("offset": )", section.offset, R"(, "bytes": )", section.bytes);
}

std::string tensorFields(std::string_view name, ElementType type, std::span<const int64_t> sizes) {
  return toText(R"("name": )", jsonString(name), R"(, "dtype": )",
                jsonString(typeName(dataType(type))), R"(, "shape": )", sizes);
}

std::string portJson(const Port& port) {
  return toText("{", tensorFields(port.name, port.type, port.sizes), R"(, "written": )",
                jsonBool(port.written), "}");
}

std::string packingJson(const StoredPacking& packing) {
  return toText(R"({"key": )", jsonString(packing.key), ", ", placeFields(packing.data), "}");
}

std::string codeJson(const Code& code) {
  return toText(R"({"isa": )", jsonString(code.isa), ", ", placeFields(code.program), "}");
}

std::string variantJson(const Variant& variant) {
  return toText(R"({"graph": {)", placeFields(variant.graph), R"(}, "code": )",
                jsonList(variant.code, codeJson), R"(, "takes_copies": )",
                jsonBool(variant.takesCopies), "}");
}

}  // namespace

std::string describe(const ModelFile& file) {
  const auto storedJson = [&](const StoredTensor& tensor) {
    return toText("{", tensorFields(tensor.names[0], tensor.type, tensor.sizes), R"(, "names": )",
                  jsonList(tensor.names, jsonString), R"(, "strides": )", tensor.strides, ", ",
                  placeFields(tensor.data), R"(, "reserved": )", jsonBool(tensor.reserved),
                  R"(, "missing": )", jsonBool(file.isMissing(tensor)), "}");
  };
  const auto isaJson = [](const Code& code) { return jsonString(code.isa); };

  std::string json;
  const auto add = [&](std::string_view key, const std::string& value) {
    json += toText(json.empty() ? "{" : ", ", jsonString(key), ": ", value);
  };
  const Manifest& manifest = file.manifest();
  add("format", toText(file.header().version));
  add("producer", jsonString(manifest.producer));
  add("bytes", toText(file.header().fileBytes));
  add("instruction_sets", jsonList(manifest.variants[0].code, isaJson));
  add("inputs", jsonList(manifest.inputs, portJson));
  add("outputs", jsonList(manifest.outputs, portJson));
  add("state", jsonList(manifest.state, storedJson));
  add("weights", jsonList(manifest.weights, storedJson));
  add("packings", jsonList(manifest.packings, packingJson));
  add("variants", jsonList(manifest.variants, variantJson));
  add("python", jsonString(manifest.python));
  return json + '}';
}

}  // namespace ferrule::runtime
