#include "schema/changes.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "schema/cpp_signature.h"
#include "schema/defaults.h"
#include "support/text.h"

namespace ferrule::schema {
namespace {

constexpr Breaks kNothing{};
constexpr Breaks kCallers{.python = true, .savedGraphs = true};
constexpr Breaks kKernels{.cppKernels = true};
constexpr Breaks kEverything{.python = true, .savedGraphs = true, .cppKernels = true};

constexpr auto kKindNames = std::to_array<std::string_view>(
    {"argument_added", "argument_removed", "argument_renamed", "arguments_reordered",
     "made_optional", "made_required", "made_keyword_only", "made_positional", "int_to_symint",
     "symint_to_int", "type_changed", "default_added", "default_removed", "default_changed",
     "aliasing_changed", "result_changed", "result_renamed"});
static_assert(kKindNames.size() == static_cast<size_t>(ChangeKind::ResultRenamed) + 1);

bool isSymbolic(const Type& type) {
  const Type& inner = type.innermost();
  return inner.is("SymInt") || inner.is("SymBool") || inner.is("SymFloat");
}

/// The type with `int` in place of `SymInt`, and so on.
Type concrete(Type type) {
  if (type.is("SymInt")) type.name = "int";
  if (type.is("SymBool")) type.name = "bool";
  if (type.is("SymFloat")) type.name = "float";
  for (Type& element : type.elements) element = concrete(std::move(element));
  return type;
}

/// What stays of a type when it is made optional or symbolic.
std::string coreOf(const Type& type) { return toString(concrete(type.required())); }

/// Whether torch takes every value of the concrete type `from` for a `to`.
bool accepts(const Type& to, const Type& from) {
  if (to.is("Any") || toString(to) == toString(from)) return true;
  if (to.isOptional()) return accepts(to.required(), from.required());
  if (to.isList() && from.isList()) {
    return (!from.size || to.size == from.size) &&
           accepts(to.elements.front(), from.elements.front());
  }
  if (to.isList()) return to.size && from.is("int") && to.elements.front().is("int");
  if (to.is("Scalar")) {
    return from.is("int") || from.is("float") || from.is("bool") || from.is("complex");
  }
  return from.is("int") &&
         (to.is("float") || to.is("ScalarType") || to.is("Layout") || to.is("MemoryFormat"));
}

/// Torch leaves the default of an optional as it is written. This completes it as for other types.
std::string meaningOfDefault(const Argument& argument) {
  const Type& type = argument.type.required();
  std::string value = *argument.defaultValue;
  if (type.is("float") && value.ends_with('.')) value.pop_back();
  const bool isOneForAll = type.size && value != "None" && !value.starts_with('[');
  return isOneForAll ? repeatedList(value, *type.size) : value;
}

/// An argument or a result in both schemas.
struct Pair {
  const Argument* before;
  const Argument* after;
};

/// What an annotation says, with each set replaced by the pairs that are in it.
using AliasMeaning = std::optional<std::tuple<bool, std::set<int>, std::set<int>>>;

class AliasSets {
 public:
  AliasSets(const std::vector<Pair>& pairs, const Argument* Pair::* side) {
    members_["*"] = {-1};
    for (int index = 0; std::cmp_less(index, pairs.size()); ++index) {
      const Argument& argument = *(pairs[index].*side);
      for (const auto* alias : {&argument.alias, &argument.elementAlias}) {
        if (!*alias) continue;
        for (const std::string& name : (*alias)->before) {
          if (name != "*") members_[name].insert(index);
        }
      }
    }
  }

  std::array<AliasMeaning, 2> of(const Argument& argument) const {
    return {meaning(argument.alias), meaning(argument.elementAlias)};
  }

 private:
  AliasMeaning meaning(const std::optional<Alias>& alias) const {
    if (!alias) return std::nullopt;
    const auto& after = alias->after.empty() ? alias->before : alias->after;
    return std::tuple(alias->written, members(alias->before), members(after));
  }

  std::set<int> members(const std::set<std::string>& names) const {
    std::set<int> all;
    for (const std::string& name : names) {
      const auto found = members_.find(name);
      if (found != members_.end()) all.insert(found->second.begin(), found->second.end());
    }
    return all;
  }

  std::map<std::string, std::set<int>> members_;
};

class Comparison {
 public:
  Comparison(const Schema& before, const Schema& after)
      : before_(before),
        after_(after),
        newPlaces_(before.arguments.size()),
        kept_(after.arguments.size(), false) {}

  std::vector<Change> run() {
    matchArguments();
    std::vector<Pair> pairs;
    for (size_t index = 0; index < newPlaces_.size(); ++index) {
      const Argument& old = before_.arguments[index];
      if (newPlaces_[index]) {
        pairs.push_back({&old, &after_.arguments[*newPlaces_[index]]});
        compareArgument(old, *pairs.back().after);
      } else {
        add(ChangeKind::ArgumentRemoved, old, "was removed: " + toString(old), kEverything);
      }
    }
    findAdded(pairs);
    compareOrder(pairs);
    compareResults(pairs);
    compareAliasing(pairs);
    return std::move(changes_);
  }

 private:
  /// By name. Of the rest, one that has another's type and place was renamed.
  void matchArguments() {
    const auto match = [&](size_t index, size_t place) {
      newPlaces_[index] = place;
      kept_[place] = true;
    };
    for (size_t index = 0; index < newPlaces_.size(); ++index) {
      for (size_t place = 0; place < kept_.size() && !newPlaces_[index]; ++place) {
        const bool sameName = before_.arguments[index].name == after_.arguments[place].name;
        if (sameName && !kept_[place]) match(index, place);
      }
    }
    size_t next = 0;  // the place after that of the previous argument
    for (size_t index = 0; index < newPlaces_.size(); ++index) {
      for (const size_t place : {next, index}) {
        if (newPlaces_[index] || place >= kept_.size() || kept_[place]) continue;
        if (coreOf(before_.arguments[index].type) == coreOf(after_.arguments[place].type)) {
          match(index, place);
        }
      }
      if (newPlaces_[index]) next = *newPlaces_[index] + 1;
    }
  }

  void compareArgument(const Argument& old, const Argument& now) {
    if (old.name != now.name) {
      changes_.push_back({ChangeKind::ArgumentRenamed, now.name,
                          concat("argument ", old.name, " was renamed to ", now.name), kCallers});
    }
    compareTypes(old, now);
    if (now.keywordOnly && !old.keywordOnly) {
      add(ChangeKind::MadeKeywordOnly, now, "was made keyword-only", kCallers);
    } else if (old.keywordOnly && !now.keywordOnly) {
      add(ChangeKind::MadePositional, now, "is no longer keyword-only", kNothing);
    }
    if (old.defaultValue && !now.defaultValue) {
      add(ChangeKind::DefaultRemoved, now, "lost its default " + *old.defaultValue, kCallers);
    } else if (now.defaultValue && !old.defaultValue) {
      add(ChangeKind::DefaultAdded, now, "gained the default " + *now.defaultValue, kNothing);
    } else if (old.defaultValue && meaningOfDefault(old) != meaningOfDefault(now)) {
      add(ChangeKind::DefaultChanged, now,
          concat("changed its default: ", *old.defaultValue, " -> ", *now.defaultValue), kCallers);
    }
  }

  void compareTypes(const Argument& old, const Argument& now) {
    const std::string types = ": " + toString(old.type) + " -> " + toString(now.type);
    const auto report = [&](ChangeKind kind, const char* what, Breaks breaks) {
      breaks.cppKernels = cppArgumentType(old) != cppArgumentType(now);
      add(kind, now, what + types, breaks);
    };
    if (now.type.isOptional() && !old.type.isOptional()) {
      report(ChangeKind::MadeOptional, "was made optional", kNothing);
    } else if (old.type.isOptional() && !now.type.isOptional()) {
      report(ChangeKind::MadeRequired, "no longer takes None", kCallers);
    }
    if (coreOf(old.type) != coreOf(now.type)) {
      const bool wider = accepts(concrete(now.type.required()), concrete(old.type.required()));
      report(ChangeKind::TypeChanged, wider ? "has a wider type" : "changed its type",
             wider ? kNothing : kCallers);
    }
    if (toString(concrete(old.type.innermost())) != toString(concrete(now.type.innermost()))) {
      return;
    }
    if (isSymbolic(now.type) && !isSymbolic(old.type)) {
      report(ChangeKind::IntToSymInt, "was made symbolic", kNothing);
    } else if (isSymbolic(old.type) && !isSymbolic(now.type)) {
      report(ChangeKind::SymIntToInt, "is no longer symbolic", {.savedGraphs = true});
    }
  }

  void findAdded(const std::vector<Pair>& pairs) {
    for (size_t place = 0; place < kept_.size(); ++place) {
      if (kept_[place]) continue;
      const Argument& now = after_.arguments[place];
      const bool displaces =
          !now.keywordOnly &&
          (before_.variadicArguments || std::ranges::any_of(pairs, [&](const Pair& pair) {
             return !pair.before->keywordOnly && pair.after > &now;
           }));
      const char* how = displaces          ? "was added ahead of others: "
                        : now.defaultValue ? "was added: "
                                           : "was added without a default: ";
      add(ChangeKind::ArgumentAdded, now, how + toString(now),
          displaces || !now.defaultValue ? kEverything : kKernels);
    }
    if (before_.variadicArguments && !after_.variadicArguments) {
      add(ChangeKind::ArgumentRemoved, {.name = "..."}, "was removed", kEverything);
    } else if (after_.variadicArguments && !before_.variadicArguments) {
      add(ChangeKind::ArgumentAdded, {.name = "..."}, "was added", kKernels);
    }
  }

  /// Callers notice only if something now comes ahead of what they pass by position.
  void compareOrder(const std::vector<Pair>& pairs) {
    std::vector<Pair> sorted = pairs;
    std::ranges::sort(sorted, {}, &Pair::after);
    std::vector<std::string> oldOrder;
    std::vector<std::string> newOrder;
    bool positional = false;
    for (size_t index = 0; index < pairs.size(); ++index) {
      if (pairs[index].after == sorted[index].after) continue;
      oldOrder.push_back(pairs[index].before->name);
      newOrder.push_back(sorted[index].after->name);
      positional = positional || !pairs[index].before->keywordOnly;
    }
    if (oldOrder.empty()) return;
    changes_.push_back(
        {ChangeKind::ArgumentsReordered, "",
         concat("arguments were reordered: ", join(oldOrder), " -> ", join(newOrder)),
         positional ? kEverything : kKernels});
  }

  /// Adds the results that correspond to `pairs`.
  void compareResults(std::vector<Pair>& pairs) {
    const auto report = [&](ChangeKind kind, const char* what, Breaks breaks) {
      changes_.push_back(
          {kind, "", concat(what, ": ", resultsOf(before_), " -> ", resultsOf(after_)), breaks});
    };
    if (before_.results.size() != after_.results.size() ||
        before_.variadicResults != after_.variadicResults) {
      return report(ChangeKind::ResultChanged, "the number of results changed", kEverything);
    }
    bool retyped = false;
    bool reachesCallers = false;
    bool renamed = false;
    bool lostField = false;  // of the named tuple that Python gets for several results
    for (size_t index = 0; index < before_.results.size(); ++index) {
      const Argument& old = before_.results[index];
      const Argument& now = after_.results[index];
      pairs.push_back({&old, &now});
      retyped = retyped || toString(old.type) != toString(now.type);
      reachesCallers =
          reachesCallers || toString(concrete(old.type)) != toString(concrete(now.type));
      renamed = renamed || old.name != now.name;
      lostField = lostField || (old.name != now.name && !old.name.empty());
    }
    if (retyped) {
      report(ChangeKind::ResultChanged, "the result changed its type",
             reachesCallers ? kEverything : kKernels);
    }
    if (renamed) {
      report(ChangeKind::ResultRenamed, "the result was renamed",
             {.python = lostField && before_.results.size() > 1});
    }
  }

  void compareAliasing(const std::vector<Pair>& pairs) {
    const AliasSets oldSets(pairs, &Pair::before);
    const AliasSets newSets(pairs, &Pair::after);
    const auto argumentCount = static_cast<size_t>(std::ranges::count(kept_, true));
    for (size_t index = 0; index < pairs.size(); ++index) {
      const Argument& old = *pairs[index].before;
      const Argument& now = *pairs[index].after;
      if (oldSets.of(old) == newSets.of(now)) continue;
      const std::string oldType = annotatedType(old);
      const std::string newType = annotatedType(now);
      const std::string what = oldType == newType
                                   ? "aliases other values than before: " + newType
                                   : concat("changed its aliasing: ", oldType, " -> ", newType);
      const bool writeChanged = old.isWritten() != now.isWritten();
      // A written tensor is passed and returned by mutable reference, but a list is not.
      const Breaks breaks{.python = writeChanged,
                          .savedGraphs = true,
                          .cppKernels = writeChanged && now.type.required().is("Tensor")};
      if (index < argumentCount) {
        add(ChangeKind::AliasingChanged, now, what, breaks);
      } else {
        changes_.push_back({ChangeKind::AliasingChanged, "",
                            concat("result ", index - argumentCount, " ", what), breaks});
      }
    }
  }

  static std::string resultsOf(const Schema& schema) {
    std::vector<std::string> items;
    items.reserve(schema.results.size() + 1);
    for (const Argument& result : schema.results) items.push_back(toString(result));
    if (schema.variadicResults) items.emplace_back("...");
    return items.size() == 1 ? items.front() : "(" + join(items) + ")";
  }

  void add(ChangeKind kind, const Argument& argument, const std::string& what, Breaks breaks) {
    changes_.push_back({kind, argument.name, "argument " + argument.name + " " + what, breaks});
  }

  const Schema& before_;
  const Schema& after_;
  /// For each old argument, its index in the new schema.
  std::vector<std::optional<size_t>> newPlaces_;
  /// For each new argument, whether the old schema has it.
  std::vector<bool> kept_;
  std::vector<Change> changes_;
};

}  // namespace

std::string_view toString(ChangeKind kind) { return kKindNames[static_cast<size_t>(kind)]; }

std::vector<Change> compare(const Schema& before, const Schema& after) {
  return Comparison(before, after).run();
}

}  // namespace ferrule::schema
