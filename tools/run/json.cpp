#include "json.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "problem.h"

namespace ferrule::tool {
namespace {

constexpr size_t kMaxDepth = 16;
constexpr size_t kMaxValues = 1'000'000;

/// Takes the events of nlohmann's parser, under the names that it calls.
class TreeBuilder {
 public:
  using Kind = Json::Kind;

  Json finish() { return std::move(open_.front().items.front()); }

  bool null() { return add({}); }
  bool boolean(bool) { return add({}); }
  bool number_integer(int64_t) { return add({}); }
  bool number_float(double, const std::string&) { return add({}); }
  bool binary(nlohmann::json::binary_t&) { return add({}); }
  bool string(std::string& text) { return add({.kind = Kind::Text, .text = std::move(text)}); }
  bool number_unsigned(uint64_t value) {
    return add({.kind = value <= INT64_MAX ? Kind::Count : Kind::Other,
                .count = static_cast<int64_t>(value)});
  }

  bool key(std::string& name) {
    key_ = std::move(name);
    return true;
  }

  bool start_object(size_t) { return open(Kind::Object); }
  bool start_array(size_t) { return open(Kind::List); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(size_t position, const std::string&, const std::exception&) {
    fail(Exit::BadInput, "the header's JSON is malformed at its byte ", position);
  }

 private:
  bool add(Json value) {
    if (++values_ > kMaxValues) {
      fail(Exit::BadInput, "the header has more than ", kMaxValues, " values, which is the limit");
    }
    value.key = std::exchange(key_, {});
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool open(Kind kind) {
    if (open_.size() > kMaxDepth) {
      fail(Exit::BadInput, "the header is nested more than ", kMaxDepth,
           " deep, which is the limit");
    }
    open_.push_back({.kind = kind, .key = std::exchange(key_, {})});
    return true;
  }

  bool close() {
    Json value = std::move(open_.back());
    open_.pop_back();
    key_ = std::move(value.key);
    return add(std::move(value));
  }

  std::vector<Json> open_ = std::vector<Json>(1);
  std::string key_;
  size_t values_ = 0;
};

}  // namespace

const Json& Json::member(std::string_view name, Kind wanted) const {
  const Json* found = nullptr;
  for (const Json& item : items) {
    if (item.key != name) continue;
    if (found != nullptr) fail(Exit::BadInput, "'", key, "' has '", name, "' twice");
    found = &item;
  }
  if (found == nullptr || found->kind != wanted) {
    fail(Exit::BadInput, "'", key, "' has no valid '", name, "'");
  }
  return *found;
}

Json parseJson(std::string_view text) {
  TreeBuilder builder;
  nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &builder);
  return builder.finish();
}

std::string quoteJson(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace ferrule::tool
