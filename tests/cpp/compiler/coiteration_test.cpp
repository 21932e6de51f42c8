// Walks over mixes of layouts, against a join of plain lists of points.
#include "graph/coiteration.h"

#include <ferrule/runtime.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <random>
#include <set>

#include "compiler/compile.h"
#include "runner.h"
#include "sketch.h"
#include "support/text.h"

namespace ferrule::test {
namespace {

using Point = std::vector<int64_t>;
using Points = std::vector<Point>;

/// A tensor is spelled by its loops, 'a' being the outermost, with capitals for its dense levels.
int loopOf(char level) { return std::tolower(level) - 'a'; }
bool isDense(char level) { return std::isupper(level) != 0; }

/// One compiled walk. Its numbers of entries are symbolic, and so are its extents unless given.
class Problem {
 public:
  Problem(std::vector<std::string> tensors, bool unites, const Point& fixedExtents = {})
      : tensors_(std::move(tensors)), unites_(unites), symbolic_(fixedExtents.empty()) {
    for (const char level : join(tensors_, "")) loops_ = std::max(loops_, loopOf(level) + 1);
    Shape extents(fixedExtents.begin(), fixedExtents.end());
    while (std::ssize(extents) < loops_) extents.push_back(sketch_.input({size()})->size(0));
    std::vector<Walked> walked;
    for (const std::string& tensor : tensors_) {
      sketch_.dtype = walked.size() % 2 == 0 ? DType::I64 : DType::I32;
      walked.push_back(declare(tensor, extents));
    }
    const Visits visits = coiterate(sketch_.builder, walked, extents, unites);
    for (const Value column : visits.coordinates) sketch_.output(column);
    for (const Value column : visits.entries) sketch_.output(column);
    specs_ = sketch_.graph.inputs;
    const Target target = Target::of(parseIsa(ferrule_instruction_set(0)));
    program_ = compile(std::move(sketch_.graph), {{target}});
  }

  int loops() const { return loops_; }

  /// Up to `count` points of each tensor. Their coordinates are multiples of `step`.
  std::vector<Points> draw(const Point& extents, int count, int64_t step = 1) {
    std::vector<Points> drawn;
    for (const std::string& tensor : tensors_) {
      std::set<Point> points;
      for (int i = 0; i < count; ++i) {
        Point point;
        for (const char level : tensor) {
          const int64_t choices = extents[loopOf(level)] / step;
          if (choices > 0) point.push_back(pick(0, choices - 1) * step);
        }
        if (point.size() == tensor.size()) points.insert(point);
      }
      drawn.emplace_back(points.begin(), points.end());
    }
    return drawn;
  }

  void check(const Point& extents, const std::vector<Points>& points) const {
    SCOPED_TRACE(concat(join(tensors_), unites_ ? " united" : "", " over ", join(extents)));
    const std::vector<Elements> expected = reference(points);
    for (const int threads : {1, 3})
      EXPECT_TRUE(call(arrays(extents, points), threads) == expected);
  }

  /// With wild numbers in the arrays the call has only to end, and to stay inside them.
  void survive(const Point& extents, int count, int faults) {
    std::vector<Elements> inputs = arrays(extents, draw(extents, count));
    for (int i = 0; i < faults; ++i) {
      Elements& array = inputs[pick(loops_, std::ssize(inputs) - 1)];
      const int64_t reach = int64_t{1} << pick(1, 30);
      array[pick(0, std::ssize(array) - 1)] = static_cast<double>(pick(-reach, reach));
    }
    EXPECT_EQ(call(inputs, 2).size(), loops_ + tensors_.size());
  }

  int64_t pick(int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

 private:
  Expr size() {
    const Expr symbol =
        Expr::symbol(static_cast<int>(sketch_.graph.symbols.size()), 0, Expr::kUnbounded, 8);
    sketch_.graph.symbols.push_back({"size", symbol});
    return symbol;
  }

  Walked declare(const std::string& tensor, const Shape& extents) {
    Walked walked{};
    Expr rows = 1;
    const Expr entries = size();
    for (const char level : tensor) {
      using enum Layout::Format;
      const Layout::Format sparse = walked.coordinates.empty() ? Compressed : Singleton;
      walked.layout.levels.push_back({isDense(level) ? Dense : sparse, loopOf(level)});
      if (isDense(level)) {
        rows = rows * extents[loopOf(level)];
      } else {
        walked.coordinates.push_back(sketch_.input({entries}));
      }
    }
    walked.positions = sketch_.input({rows + 1});
    return walked;
  }

  std::vector<Elements> arrays(const Point& extents, const std::vector<Points>& points) const {
    std::vector<Elements> inputs;
    for (int loop = 0; symbolic_ && loop < loops_; ++loop) inputs.emplace_back(extents[loop]);
    for (size_t i = 0; i < tensors_.size(); ++i) {
      Point rowOf(points[i].size(), 0);
      int64_t rows = 1;
      for (size_t level = 0; level < tensors_[i].size(); ++level) {
        const int64_t extent = extents[loopOf(tensors_[i][level])];
        if (isDense(tensors_[i][level])) {
          rows *= extent;
          for (size_t e = 0; e < rowOf.size(); ++e)
            rowOf[e] = rowOf[e] * extent + points[i][e][level];
          continue;
        }
        Elements& coordinates = inputs.emplace_back();
        for (const Point& point : points[i])
          coordinates.push_back(static_cast<double>(point[level]));
      }
      Elements& positions = inputs.emplace_back(rows + 1);
      for (const int64_t row : rowOf) ++positions[row + 1];
      for (int64_t row = 0; row < rows; ++row) positions[row + 1] += positions[row];
    }
    return inputs;
  }

  std::vector<Elements> call(const std::vector<Elements>& inputs, int threads) const {
    std::vector<Graph::Input> specs = specs_;
    for (size_t i = 0; i < specs.size(); ++i) specs[i].type.sizes = {std::ssize(inputs[i])};
    return run(program_, specs, inputs, threads);
  }

  /// Extends each partial visit by the entries of one more tensor that agree with it.
  Points joinWith(const Points& partial, size_t tensor, const Points& points) const {
    const auto shared = [&](const auto& coordinate) {
      Point key;
      for (size_t level = 0; level < tensors_[tensor].size(); ++level) {
        const int loop = loopOf(tensors_[tensor][level]);
        if (partial[0][loop] >= 0) key.push_back(coordinate(level, loop));
      }
      return key;
    };
    std::map<Point, Point> entries;
    for (int64_t e = 0; !partial.empty() && e < std::ssize(points); ++e) {
      entries[shared([&](size_t level, int) { return points[e][level]; })].push_back(e);
    }
    Points joined;
    for (const Point& visit : partial) {
      for (const int64_t e : entries[shared([&](size_t, int loop) { return visit[loop]; })]) {
        Point& next = joined.emplace_back(visit);
        for (size_t level = 0; level < points[e].size(); ++level) {
          next[loopOf(tensors_[tensor][level])] = points[e][level];
        }
        next[loops_ + tensor] = e;
      }
    }
    return joined;
  }

  std::vector<Elements> reference(const std::vector<Points>& points) const {
    Points visits = {Point(loops_ + tensors_.size(), -1)};
    std::map<Point, Point> united;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (!unites_) visits = joinWith(visits, i, points[i]);
      for (int64_t e = 0; unites_ && e < std::ssize(points[i]); ++e) {
        Point& visit = united.try_emplace(points[i][e], visits[0]).first->second;
        std::ranges::copy(points[i][e], visit.begin());
        visit[loops_ + i] = e;
      }
    }
    if (unites_) visits.clear();
    for (const auto& [point, visit] : united) visits.push_back(visit);
    if (tensors_.size() > 1) std::ranges::sort(visits);
    std::vector<Elements> columns(loops_ + tensors_.size());
    for (const Point& visit : visits) {
      for (size_t i = 0; i < visit.size(); ++i) columns[i].push_back(static_cast<double>(visit[i]));
    }
    return columns;
  }

  std::vector<std::string> tensors_;
  bool unites_;
  bool symbolic_;
  int loops_ = 0;
  Sketch sketch_;
  std::vector<Graph::Input> specs_;
  runtime::Program program_;
  std::mt19937 random_{static_cast<unsigned>(GTEST_FLAG_GET(random_seed))};
};

void checkSmall(const std::vector<std::string>& tensors, bool unites) {
  Problem problem(tensors, unites);
  for (int round = 0; round < 12; ++round) {
    Point extents(problem.loops());
    for (int64_t& extent : extents) extent = problem.pick(round < 3 ? 0 : 2, round < 3 ? 2 : 7);
    std::vector<Points> points = problem.draw(extents, static_cast<int>(problem.pick(1, 40)));
    if (round % 5 == 4) points[round % points.size()].clear();
    problem.check(extents, points);
    problem.survive(Point(problem.loops(), 5), 20, 1 + round);
  }
}

TEST(Coiteration, ListsTheEntriesOfOneTensor) {
  for (const char* tensor : {"a", "Ab", "abc", "Abc", "ABc"}) checkSmall({tensor}, false);
  Problem({"Ab"}, false).check({3, 4}, {{{0, 3}, {0, 1}, {0, 1}, {2, 2}, {2, 0}}});
}

TEST(Coiteration, UnitesAndIntersectsAnyLayouts) {
  const std::vector<std::vector<std::string>> mixes = {
      {"a", "a"},     {"Ab", "Ab"},   {"ab", "ab"},   {"ab", "Ab"},      {"abc", "abc"},
      {"ABc", "abc"}, {"Abc", "ABc"}, {"Abc", "abc"}, {"Ab", "ab", "Ab"}};
  for (const auto& mix : mixes) {
    for (const bool unites : {false, true}) checkSmall(mix, unites);
  }
}

TEST(Coiteration, JoinsTensorsOverDifferentLoops) {
  const std::vector<std::vector<std::string>> mixes = {
      {"Ab", "Bc"},       {"ab", "bc"},       {"bc", "Ab"},
      {"ab", "Bc"},       {"a", "b"},         {"Ab", "b"},
      {"ab", "a"},        {"Ac", "Bc"},       {"ac", "bc"},
      {"ABc", "ACd"},     {"abc", "acd"},     {"Abc", "Acd"},
      {"Ab", "Bc", "Ac"}, {"ab", "bc", "ac"}, {"ab", "bc", "cd", "d"}};
  for (const auto& mix : mixes) checkSmall(mix, false);
}

TEST(Coiteration, SharesLongWalksInPieces) {
  const auto check = [](const std::vector<std::string>& mix, bool unites, const Point& extents) {
    Problem problem(mix, unites);
    const int count = unites || mix.size() == 1 ? 2000 : 4500;
    problem.check(extents, problem.draw(extents, count));
    problem.survive(extents, count, 6);
  };
  // Rows count as work too.
  check({"ABc"}, false, {50, 1000, 900});
  check({"Ab", "ab"}, true, {50000, 2});
  check({"ab", "bc"}, false, {200, 9000, 100});
  check({"Abc", "Acd"}, false, {20, 20, 900, 50});
}

TEST(Coiteration, TakesNoTimeForExtentsWithoutDenseLevels) {
  constexpr int64_t kHuge = 1'000'000'000;
  for (const bool unites : {false, true}) {
    const Point extents(unites ? 2 : 3, kHuge);
    Problem problem({"ab", unites ? "ab" : "bc"}, unites, extents);
    problem.check(extents, problem.draw(extents, 4500, kHuge / 9000));
  }
}

}  // namespace
}  // namespace ferrule::test
