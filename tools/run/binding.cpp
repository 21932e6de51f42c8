#include "binding.h"

#include <algorithm>
#include <cstring>

#include "files.h"
#include "json.h"
#include "options.h"
#include "problem.h"

namespace ferrule::tool {
namespace {

constexpr size_t kListedNames = 12;

template <typename Named>
std::string listOf(const std::vector<Named>& things) {
  std::string text;
  for (size_t i = 0; i < std::min(things.size(), kListedNames); ++i) {
    text += toText(i > 0 ? ", '" : "'", things[i].name, "'");
  }
  if (things.size() > kListedNames) text += toText(" and ", things.size() - kListedNames, " more");
  return things.empty() ? "none" : text;
}

template <typename Named>
const Named* findNamed(const std::vector<Named>& things, std::string_view name) {
  for (const Named& thing : things) {
    if (thing.name == name) return &thing;
  }
  return nullptr;
}

/// FILE, FILE:KEY or INTEGER. A file of that very name comes first. Only FILE gives names.
std::vector<Array> readSource(const std::string& source) {
  if (exists(source)) return readArrays(source);
  if (const std::optional<int64_t> number = parseInteger(source)) {
    const Array array = Array::allocate("", typeOf(dtypeOf<int64_t>()), {});
    std::memcpy(array.data, &*number, sizeof(int64_t));
    return {array};
  }
  const size_t colon = source.rfind(':');
  const std::string path = source.substr(0, colon);
  if (!exists(path)) return readArrays(source);
  const std::string key = source.substr(colon + 1);
  const std::vector<Array> arrays = readArrays(path);
  const Array* found = findNamed(arrays, key);
  if (found == nullptr) fail(Exit::BadInput, path, " has no '", key, "'; it has ", listOf(arrays));
  Array array = usable(*found, path);
  array.name.clear();
  return {array};
}

/// Aligned, and in the same order, which is C's or Fortran's.
Array ownCopy(const Array& array, const char* name) {
  Array copy = Array::allocate(name, *array.type, array.shape);
  copy.strides = array.strides;
  std::memcpy(copy.data, array.data, array.bytes());
  return copy;
}

class InputList {
 public:
  explicit InputList(const Model& model)
      : inputs_(model.tensors(FERRULE_INPUT)), arrays_(inputs_.size()) {}

  void add(const std::string& operand) {
    const size_t equals = operand.find('=');
    const std::string name = operand.substr(0, equals);
    const bool isPath = exists(operand) || exists(operand.substr(0, operand.rfind(':'))) ||
                        name.find('/') != std::string::npos;
    if (equals != std::string::npos && (findNamed(inputs_, name) != nullptr || !isPath)) {
      return addNamed(name, operand.substr(equals + 1));
    }
    const std::vector<Array> arrays = readSource(operand);
    if (arrays.size() == 1 && findNamed(inputs_, arrays[0].name) == nullptr) {
      return positional_.push_back(usable(arrays[0], operand));
    }
    for (const Array& array : arrays) {
      if (findNamed(inputs_, array.name) == nullptr) {
        fail(Exit::BadInput, operand, " has '", array.name, "', and the model's inputs are ",
             listOf(inputs_), "; choose tensors with NAME=", operand, ":KEY");
      }
      assign(*findNamed(inputs_, array.name), usable(array, operand));
    }
  }

  /// Those without a name go to the remaining inputs, in order.
  std::vector<Array> finish() {
    size_t next = 0;
    std::vector<ferrule_tensor_info> missing;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (arrays_[i].type != nullptr) continue;
      if (next < positional_.size()) {
        assign(inputs_[i], positional_[next++]);
      } else {
        missing.push_back(inputs_[i]);
      }
    }
    if (next < positional_.size()) {
      fail(Exit::BadUsage, "too many inputs: the model's are ", listOf(inputs_));
    }
    if (!missing.empty()) {
      fail(Exit::BadUsage, "nothing was given for ", listOf(missing),
           "; --describe lists the inputs");
    }
    return std::move(arrays_);
  }

 private:
  void addNamed(const std::string& name, const std::string& source) {
    const ferrule_tensor_info* input = findNamed(inputs_, name);
    if (input == nullptr) {
      fail(Exit::BadUsage, "the model has no input '", name, "'; it has ", listOf(inputs_));
    }
    const std::vector<Array> arrays = readSource(source);
    const Array* array = arrays.size() == 1 ? arrays.data() : findNamed(arrays, name);
    if (array == nullptr) {
      fail(Exit::BadInput, source, " has no '", name, "'; choose from ", listOf(arrays), " with ",
           name, "=", source, ":KEY");
    }
    assign(*input, usable(*array, source));
  }

  void assign(const ferrule_tensor_info& input, const Array& array) {
    Array& slot = arrays_[&input - inputs_.data()];
    if (slot.type != nullptr) fail(Exit::BadUsage, "input '", input.name, "' is given twice");
    slot = ownCopy(array, input.name);
  }

  std::vector<ferrule_tensor_info> inputs_;
  std::vector<Array> arrays_;
  std::vector<Array> positional_;
};

/// A tied weight has several names, of which a safetensors file keeps any one.
const Array* findStored(const std::vector<Array>& arrays, const Json& stored) {
  for (const Json& name : stored.member("names", Json::Kind::List).items) {
    if (const Array* array = findNamed(arrays, name.text)) return array;
  }
  return nullptr;
}

}  // namespace

std::vector<Array> gatherInputs(const Model& model, const std::vector<std::string>& operands) {
  InputList list(model);
  for (const std::string& operand : operands) list.add(operand);
  return list.finish();
}

void bindWeights(Model& model, const std::vector<std::string>& paths) {
  if (paths.empty()) return;
  const Json description = parseJson(model.description());
  std::vector<const Json*> missing;
  for (const ferrule_role role : {FERRULE_WEIGHT, FERRULE_STATE}) {
    const Json& list =
        description.member(role == FERRULE_STATE ? "state" : "weights", Json::Kind::List);
    const std::vector<ferrule_tensor_info> tensors = model.tensors(role);
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].missing != 0) missing.push_back(&list.items.at(i));
    }
  }
  if (missing.empty()) {
    fail(Exit::BadUsage, "the model has all its weights, and --weights does not replace them");
  }
  for (const std::string& path : paths) {
    const std::vector<Array> arrays = readArrays(path);
    std::erase_if(missing, [&](const Json* stored) {
      const Array* array = findStored(arrays, *stored);
      if (array != nullptr) model.bind(array->name, usable(*array, path).tensor());
      return array != nullptr;
    });
  }
}

void loadState(const Model& model, Runner& runner, const std::string& path) {
  const Json description = parseJson(model.description());
  const std::vector<Json>& states = description.member("state", Json::Kind::List).items;
  if (states.empty()) fail(Exit::BadUsage, "the model has no state to load");
  const std::vector<Array> arrays = readArrays(path);
  for (size_t i = 0; i < states.size(); ++i) {
    const Tensor tensor = runner.state(i);
    const Array state = Array::of(states[i].member("name", Json::Kind::Text).text, tensor.get());
    const Array* found = findStored(arrays, states[i]);
    if (found == nullptr) {
      fail(Exit::BadInput, path, " lacks the state '", state.name,
           "'; --save-state FILE.safetensors writes all of it");
    }
    const Array value = usable(*found, path);
    if (value.type != state.type || value.shape != state.shape) {
      fail(Exit::BadInput, "state '", state.name, "' is ", typeText(*state.type, state.shape),
           ", but ", path, " has ", typeText(*value.type, value.shape));
    }
    copyElements(value, state);
  }
}

}  // namespace ferrule::tool
