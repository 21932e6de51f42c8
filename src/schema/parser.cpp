#include <charconv>
#include <utility>

#include "schema/defaults.h"
#include "schema/scanner.h"
#include "schema/schema.h"
#include "support/error.h"

namespace ferrule::schema {
namespace {

// Far above what torch has. They bound the stack, and the time that a comparison takes.
constexpr int kMaxNesting = 16;
constexpr size_t kMaxItems = 1024;
constexpr size_t kMaxAliasSets = 16;
constexpr int kMaxListSize = 256;

/// How many types a generic takes: 0 for any number, and nothing if `name` is no generic.
std::optional<size_t> arityOf(std::string_view name) {
  if (name == "Future" || name == "RRef" || name == "Await") return 1;
  if (name == "Dict") return 2;
  if (name == "Union") return 0;
  return std::nullopt;
}

void wrap(Type& type, Type::Kind kind) {
  Type outer{.kind = kind};
  outer.elements.push_back(std::move(type));
  type = std::move(outer);
}

class Parser {
 public:
  explicit Parser(std::string_view text) : in_(text) {}

  Schema parse() {
    Schema schema;
    schema.name = in_.name("an operator's name");
    if (in_.accept("::")) schema.name += "::" + in_.name("an operator's name");
    if (in_.accept(".")) {
      schema.overload = in_.name("an overload's name");
      if (schema.overload == "default") in_.fail("an overload cannot be named 'default'");
    }
    arguments(schema);
    in_.expect("->");
    results(schema);
    if (!in_.atEnd()) in_.failExpecting("the end");
    return schema;
  }

 private:
  /// `(item, item)`. Nothing may follow an item that returns false.
  template <typename Item>
  void list(const Item& item) {
    in_.expect("(");
    if (in_.accept(")")) return;
    for (size_t count = 1; item() && in_.accept(","); ++count) {
      if (count == kMaxItems) in_.fail(concat("a list has more than ", kMaxItems, " items"));
    }
    in_.expect(")");
  }

  void arguments(Schema& schema) {
    bool keywordOnly = false;
    list([&] {
      if (in_.accept("...")) {
        schema.variadicArguments = true;
      } else if (in_.accept("*")) {
        keywordOnly = true;
      } else {
        Argument& argument = schema.arguments.emplace_back(annotated(0));
        argument.name = in_.name("an argument's name");
        argument.keywordOnly = keywordOnly;
        if (in_.accept("=")) argument.defaultValue = readDefault(in_, argument.type);
      }
      return !schema.variadicArguments;
    });
  }

  void results(Schema& schema) {
    const auto result = [&] {
      schema.variadicResults = in_.accept("...");
      if (schema.variadicResults) return false;
      schema.results.push_back(annotated(0));
      if (in_.atName()) schema.results.back().name = in_.name("a result's name");
      return true;
    };
    if (in_.peek() == '(') {
      list(result);
    } else {
      result();
    }
  }

  /// A type with its alias annotations, as an argument without a name.
  Argument annotated(int depth) {
    Argument argument{.type = base(depth)};
    argument.alias = alias();
    for (; in_.peek() == '?' || in_.peek() == '['; ++depth) {
      checkDepth(depth);
      if (in_.accept("?")) {
        wrap(argument.type, Type::Kind::Optional);
        if (!argument.alias) argument.alias = alias();  // torch prints Tensor?(a)[]
        continue;
      }
      if (argument.type.required().size) in_.fail("only the outermost list may have a size");
      in_.expect("[");
      wrap(argument.type, Type::Kind::List);
      if (in_.peek() != ']') argument.type.size = listSize();
      in_.expect("]");
      if (argument.alias) argument.elementAlias = std::move(argument.alias);
      argument.alias = alias();
    }
    return argument;
  }

  Type base(int depth) {
    checkDepth(depth);
    if (in_.peek() == '(') return {.kind = Type::Kind::Tuple, .elements = elements(depth)};
    Type type{.name = in_.name("a type")};
    while (in_.accept(".")) type.name += "." + in_.name("a class's name");
    if (const auto arity = arityOf(type.name)) {
      type.kind = Type::Kind::Generic;
      type.elements = elements(depth);
      if (*arity != 0 && type.elements.size() != *arity) {
        in_.fail(concat(type.name, " takes ", *arity, " types, not ", type.elements.size()));
      }
    }
    return type;
  }

  /// As in torch, their annotations are dropped.
  std::vector<Type> elements(int depth) {
    std::vector<Type> types;
    list([&] {
      types.push_back(annotated(depth + 1).type);
      return true;
    });
    return types;
  }

  void checkDepth(int depth) const {
    if (depth >= kMaxNesting) in_.fail(concat("types nest more than ", kMaxNesting, " deep"));
  }

  int listSize() {
    const std::string_view digits = in_.number();
    int size = -1;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), size).ptr;
    if (end != digits.data() + digits.size() || size < 0 || size > kMaxListSize) {
      in_.fail(concat("a list's size must be a whole number from 0 to ", kMaxListSize));
    }
    return size;
  }

  /// `Tensor!` is in a set of its own, and torch prints it as `Tensor($0! -> )`.
  std::optional<Alias> alias() {
    if (in_.accept("!")) {
      return Alias{.before = {"$" + std::to_string(unnamedSets_++)}, .written = true};
    }
    if (!in_.accept("(")) return std::nullopt;
    Alias alias{.before = sets()};
    alias.written = in_.accept("!");
    if (!in_.accept("->")) {
      alias.after = alias.before;
    } else if (in_.peek() != ')') {
      alias.after = sets();
    }
    in_.expect(")");
    return alias;
  }

  std::set<std::string> sets() {
    std::set<std::string> names;
    do {
      if (in_.accept("*")) {
        names.insert("*");
      } else if (in_.accept("$")) {
        names.insert("$" + std::string(in_.number()));
      } else {
        names.insert(in_.name("an alias set"));
      }
      if (names.size() > kMaxAliasSets) {
        in_.fail(concat("an annotation has more than ", kMaxAliasSets, " sets"));
      }
    } while (in_.accept("|"));
    return names;
  }

  Scanner in_;
  int unnamedSets_ = 0;
};

}  // namespace

Schema parseSchema(std::string_view text) {
  if (text.size() > kMaxSchemaBytes) {
    throw InvalidInput(
        concat("a schema may have ", kMaxSchemaBytes, " bytes, but this has ", text.size()));
  }
  return Parser(text).parse();
}

}  // namespace ferrule::schema
