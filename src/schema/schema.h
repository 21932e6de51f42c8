// An operator's schema, such as `aten::add.Tensor(Tensor self, Tensor other) -> Tensor`.
#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::schema {

/// Longer text is refused.
constexpr size_t kMaxSchemaBytes = 65536;

struct Type {
  enum class Kind {
    Named,     ///< `Tensor`, `SymInt`, a class, or a variable such as `t`
    Optional,  ///< `T?`
    List,      ///< `T[]`, `T[2]`
    Tuple,     ///< `(A, B)`
    Generic,   ///< `Dict(K, V)`, `Future(T)` and the like
  };

  Kind kind = Kind::Named;
  /// As it was declared, so possibly `Dimname`, which torch registers as `str`.
  std::string name;
  std::vector<Type> elements;
  /// The N of `T[N]`, which lets a caller pass one value for all.
  std::optional<int> size;

  bool is(std::string_view wanted) const { return kind == Kind::Named && name == wanted; }
  bool isOptional() const { return kind == Kind::Optional; }
  bool isList() const { return kind == Kind::List; }
  /// `T` of `T?`, and any other type itself.
  const Type& required() const { return isOptional() ? elements.front() : *this; }
  /// What lies inside all lists and optionals.
  const Type& innermost() const {
    return isOptional() || isList() ? elements.front().innermost() : *this;
  }
};

/// `(a! -> b)`: the sets that a value is in before and after the call. "*" stands for any.
struct Alias {
  std::set<std::string> before;
  std::set<std::string> after;
  bool written = false;
};

/// An argument or a result.
struct Argument {
  /// May be empty for a result.
  std::string name;
  Type type;
  /// As torch prints the value: `1` for `Mean`, and `[1, 1]` for `int[2] stride=1`.
  std::optional<std::string> defaultValue;
  bool keywordOnly = false;
  /// Of the value itself: `Tensor(a)`, `Tensor[](a)`.
  std::optional<Alias> alias;
  /// Of a list's elements: `Tensor(a)[]`.
  std::optional<Alias> elementAlias;

  bool isWritten() const {
    return (alias && alias->written) || (elementAlias && elementAlias->written);
  }
};

struct Schema {
  /// With its namespace, if the text has one: "aten::add".
  std::string name;
  /// Empty for the default overload.
  std::string overload;
  std::vector<Argument> arguments;
  std::vector<Argument> results;
  /// Whether the list ends in `...`.
  bool variadicArguments = false;
  bool variadicResults = false;

  /// "aten::add.Tensor"
  std::string fullName() const { return overload.empty() ? name : name + "." + overload; }
};

/// Reads a schema as torch declares or prints it, or throws InvalidInput. Unlike torch, it keeps
/// the names of types and constants that it does not know, so that it can read later releases.
Schema parseSchema(std::string_view text);

/// These print as torch does, except that the names in an alias set are sorted.
std::string toString(const Type& type);
std::string toString(const Argument& argument);
std::string toString(const Schema& schema);

/// The type with its alias annotations: `Tensor(a!)[]`.
std::string annotatedType(const Argument& argument);

}  // namespace ferrule::schema
