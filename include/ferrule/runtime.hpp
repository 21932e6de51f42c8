// Models and runners for C++17, with ownership as values and failures as exceptions. All of it is
// compiled into the host, so only runtime.h, which states the rules, reaches the library.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "runtime.h"

namespace ferrule {

class Error : public std::runtime_error {
 public:
  Error(ferrule_status status, const char* text) : std::runtime_error(text), status_(status) {}

  ferrule_status status() const noexcept { return status_; }

 private:
  ferrule_status status_;
};

namespace detail {

template <auto release>
struct Release {
  template <typename T>
  void operator()(T* handle) const noexcept {
    release(handle);
  }
};

template <typename T, auto release>
using Owner = std::unique_ptr<T, Release<release>>;

/// Calls a function of runtime.h, whose last parameter is the message.
template <typename Function, typename... Arguments>
void call(Function function, Arguments... arguments) {
  char* text = nullptr;
  const ferrule_status status = function(arguments..., &text);
  const Owner<char, ferrule_message_free> message(text);
  if (status != FERRULE_OK) throw Error(status, text != nullptr ? text : "out of memory");
}

}  // namespace detail

/// C++17 has no types for float16 and bfloat16: describe those with a DLTensor.
template <typename T>
constexpr DLDataType dtypeOf() {
  constexpr auto bits = static_cast<uint8_t>(8 * sizeof(T));
  if constexpr (std::is_same_v<T, bool>) {
    return {kDLBool, bits, 1};
  } else if constexpr (std::is_integral_v<T>) {
    return {std::is_signed_v<T> ? kDLInt : kDLUInt, bits, 1};
  } else if constexpr (std::is_same_v<T, float> || std::is_same_v<T, double>) {
    return {kDLFloat, bits, 1};
  } else {
    static_assert(std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>,
                  "this type has no dtype");
    return {kDLComplex, bits, 1};
  }
}

/// Owns an output, or a reference to state.
class Tensor {
 public:
  explicit Tensor(DLManagedTensorVersioned* tensor) noexcept : tensor_(tensor) {}

  const DLTensor& get() const noexcept { return tensor_->dl_tensor; }
  /// Hands the tensor to a DLPack consumer.
  DLManagedTensorVersioned* release() noexcept { return tensor_.release(); }

  std::vector<int64_t> shape() const { return {get().shape, get().shape + get().ndim}; }
  /// In elements. They are PyTorch's, so not always those of C order.
  std::vector<int64_t> strides() const { return {get().strides, get().strides + get().ndim}; }

  /// The first element. Throws unless the elements have this type.
  template <typename T>
  T* data() const {
    constexpr DLDataType wanted = dtypeOf<std::remove_const_t<T>>();
    if (get().dtype.code != wanted.code || get().dtype.bits != wanted.bits) {
      throw Error(FERRULE_INVALID_ARGUMENT, "the tensor's elements have another type");
    }
    return reinterpret_cast<T*>(static_cast<char*>(get().data) + get().byte_offset);
  }

  /// A copy of the elements in C order, whatever the strides.
  template <typename T>
  std::vector<T> values() const {
    std::vector<T> result;
    append(result, data<T>(), 0);
    return result;
  }

 private:
  template <typename T>
  void append(std::vector<T>& result, const T* first, int32_t axis) const {
    if (axis == get().ndim) return result.push_back(*first);
    for (int64_t i = 0; i < get().shape[axis]; ++i) {
      append(result, first + i * get().strides[axis], axis + 1);
    }
  }

  detail::Owner<DLManagedTensorVersioned, ferrule_tensor_free> tensor_;
};

/// An argument. It borrows the elements and holds its own shape and strides.
class View {
 public:
  /// Without strides, the elements are in C order. Constant ones are never written.
  template <typename T>
  View(T* data, std::vector<int64_t> shape, std::vector<int64_t> strides = {})
      : shape_(std::move(shape)), strides_(std::move(strides)), constant_(std::is_const_v<T>) {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw Error(FERRULE_INVALID_ARGUMENT, "a view needs one stride for each axis, or none");
    }
    tensor_.data = const_cast<std::remove_const_t<T>*>(data);
    tensor_.ndim = static_cast<int32_t>(shape_.size());
    tensor_.dtype = dtypeOf<std::remove_const_t<T>>();
  }

  View(const DLTensor& tensor) : tensor_(tensor) {
    if (tensor.ndim <= 0) return;
    if (tensor.shape != nullptr) shape_.assign(tensor.shape, tensor.shape + tensor.ndim);
    if (tensor.strides != nullptr) strides_.assign(tensor.strides, tensor.strides + tensor.ndim);
  }

  View(const Tensor& tensor) : View(tensor.get()) {}

  bool isConstant() const noexcept { return constant_; }

  /// Valid while this view is.
  DLTensor get() const noexcept {
    DLTensor tensor = tensor_;
    tensor.shape = shape_.empty() ? nullptr : const_cast<int64_t*>(shape_.data());
    tensor.strides = strides_.empty() ? nullptr : const_cast<int64_t*>(strides_.data());
    return tensor;
  }

 private:
  DLTensor tensor_ = {nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0};
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  bool constant_ = false;
};

class Model {
 public:
  explicit Model(const std::string& path, uint32_t flags = 0) {
    ferrule_model* model = nullptr;
    detail::call(ferrule_model_open, path.c_str(), flags, &model);
    model_.reset(model);
  }

  static Model fromBytes(const void* bytes, size_t size, uint32_t flags = 0) {
    Model result;
    ferrule_model* model = nullptr;
    detail::call(ferrule_model_load, bytes, size, flags, &model);
    result.model_.reset(model);
    return result;
  }

  ferrule_model* get() const noexcept { return model_.get(); }

  /// Their names and shapes live as long as the model.
  std::vector<ferrule_tensor_info> tensors(ferrule_role role) const {
    std::vector<ferrule_tensor_info> result(ferrule_model_count(get(), role));
    for (size_t i = 0; i < result.size(); ++i) result[i] = *ferrule_model_info(get(), role, i);
    return result;
  }

  const char* instructionSet() const noexcept { return ferrule_model_instruction_set(get()); }
  const char* description() const noexcept { return ferrule_model_description(get()); }

  void bind(const std::string& name, const View& value) {
    const DLTensor tensor = value.get();
    detail::call(ferrule_model_bind, get(), name.c_str(), &tensor);
  }

 private:
  Model() = default;

  detail::Owner<ferrule_model, ferrule_model_free> model_;
};

/// It may outlive its model.
class Runner {
 public:
  explicit Runner(const Model& model, int32_t threads = 0)
      : outputCount_(ferrule_model_count(model.get(), FERRULE_OUTPUT)) {
    for (const ferrule_tensor_info& input : model.tensors(FERRULE_INPUT)) {
      inputs_.push_back({input.name, input.written != 0});
    }
    ferrule_runner* runner = nullptr;
    detail::call(ferrule_runner_create, model.get(), threads, &runner);
    runner_.reset(runner);
  }

  ferrule_runner* get() const noexcept { return runner_.get(); }

  /// The callbacks of `options` must not throw.
  std::vector<Tensor> run(const std::vector<View>& inputs,
                          const ferrule_options* options = nullptr) {
    std::vector<DLTensor> tensors(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs.size() == inputs_.size() && inputs_[i].written && inputs[i].isConstant()) {
        const std::string text = "the model writes to '" + inputs_[i].name + "', which is const";
        throw Error(FERRULE_INVALID_ARGUMENT, text.c_str());
      }
      tensors[i] = inputs[i].get();
    }
    std::vector<DLManagedTensorVersioned*> results(outputCount_);
    std::vector<Tensor> outputs;
    outputs.reserve(outputCount_);  // so that nothing can fail while the results have no owner
    detail::call(ferrule_runner_run, get(), tensors.data(), tensors.size(), results.data(),
                 results.size(), options);
    for (DLManagedTensorVersioned* result : results) outputs.emplace_back(result);
    return outputs;
  }

  Tensor state(size_t index) {
    DLManagedTensorVersioned* tensor = nullptr;
    detail::call(ferrule_runner_state, get(), index, &tensor);
    return Tensor(tensor);
  }

  void resetState() noexcept { ferrule_runner_reset(get()); }
  void seed(int64_t value) noexcept { ferrule_runner_seed(get(), value); }

 private:
  struct Input {
    std::string name;
    bool written;
  };

  detail::Owner<ferrule_runner, ferrule_runner_free> runner_;
  std::vector<Input> inputs_;
  size_t outputCount_;
};

}  // namespace ferrule
