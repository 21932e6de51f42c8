// The schedule of Coiterate. The Sparsifier writes the loops; this file shows it the tensors, cut
// down to the piece of one task and with positions that cannot lead it out of the arrays.
#include "graph/coiteration.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "kernel/schedules/elements.h"
#include "kernel/schedules/schedules.h"
#include "kernel/sparsifier.h"

namespace ferrule::kernel {
namespace {

using Format = Layout::Format;

/// Reads and searches the arrays of one tensor. A key is the row-major number of a point of its
/// first levels; it fits, since the number of a tensor's elements does.
class Arrays {
 public:
  Arrays(Writer& writer, Walked tensor, const Shape& extents)
      : writer_(writer),
        code_(writer.code),
        tensor_(std::move(tensor)),
        dense_(leadingDenseLevels(tensor_.layout)) {
    for (const Layout::Level& level : tensor_.layout.levels) sizes_.push_back(extents[level.axis]);
  }

  const std::vector<Layout::Level>& levels() const { return tensor_.layout.levels; }
  int rank() const { return static_cast<int>(sizes_.size()); }
  int dense() const { return dense_; }
  /// The number of points of the levels from `first` up to `end`.
  Reg points(int first, int end) const {
    return writer_.scalar(product({sizes_.begin() + first, sizes_.begin() + end}));
  }

  Reg entries() const {
    Expr least = tensor_.coordinates[0]->size(0);
    for (const Value array : tensor_.coordinates) least = min(least, array->size(0));
    return writer_.scalar(least);
  }

  /// Any row gives a position between 0 and the number of entries.
  Reg position(Reg row) const {
    const Reg last = writer_.scalar(tensor_.positions->size(0) - 1);
    return within(read(tensor_.positions, within(row, last)), entries());
  }

  Reg coordinate(int level, Reg entry) const {
    return read(tensor_.coordinates[level - dense_], entry);
  }

  /// The first entry whose key on the first `depth` levels is at least `key`.
  Reg lowerBound(int depth, Reg key) const {
    if (depth <= dense_) return position(code_.mul(key, points(depth, dense_)));
    const Rest rest = split(depth, key);
    return code_.search(rest.begin, rest.end, [&](Reg entry) {
      return code_.apply(ScalarOp::LessEqual, {rest.key, sparseKey(depth, entry)});
    });
  }

  /// The entry at these coordinates of the loops, or -1.
  Reg find(const Regs& coordinates) const {
    Reg key = code_.integer(0);
    for (int level = 0; level < rank(); ++level) {
      key = code_.add(code_.mul(key, points(level, level + 1)), coordinates[levels()[level].axis]);
    }
    const Rest rest = split(rank(), key);
    const Reg entry = lowerBound(rank(), key);
    const Reg none = code_.integer(-1);
    const auto compare = [&] {
      return Regs{code_.select(code_.equal(sparseKey(rank(), entry), rest.key), entry, none)};
    };
    return code_.choose(code_.less(entry, rest.end), compare, [&] { return Regs{none}; })[0];
  }

 private:
  /// The entries under the dense levels of a key, and its part on the other levels.
  struct Rest {
    Reg begin;
    Reg end;
    Reg key;
  };

  Rest split(int depth, Reg key) const {
    const Reg width = points(dense_, depth);
    const Reg row = dense_ == 0 ? code_.integer(0) : code_.div(key, width);
    return {position(row), position(code_.add(row, code_.integer(1))),
            code_.sub(key, code_.mul(row, width))};
  }

  Reg sparseKey(int depth, Reg entry) const {
    Reg key = code_.integer(0);
    for (int level = dense_; level < depth; ++level) {
      key = code_.add(code_.mul(key, points(level, level + 1)), coordinate(level, entry));
    }
    return key;
  }

  Reg within(Reg value, Reg most) const {
    return code_.max(code_.min(value, most), code_.integer(0));
  }

  Reg read(Value array, Reg index) const {
    if (array->size(0) == 0) return code_.integer(0);
    const Reg element = Elements(writer_).get(array, {writer_.bind(index, array->size(0))});
    return code_.cast(element, DType::I64);
  }

  Writer& writer_;
  Builder& code_;
  Walked tensor_;
  int dense_;
  Shape sizes_;
};

/// By tensor, how many of its levels are indexed instead of walked: the dense ones, and those that
/// are bisected. A sparse level after a loop that its tensor lacks would be scanned from its start
/// in each trip of that loop, which takes quadratic time. So it is bisected, with the levels ahead
/// of it, if other tensors supply their coordinates.
std::vector<int> chooseIndexedLevels(const std::vector<Arrays>& tensors) {
  std::vector<int> indexed;
  indexed.reserve(tensors.size());
  for (const Arrays& tensor : tensors) indexed.push_back(tensor.dense());
  const auto isSupplied = [&](size_t tensor, int level) {
    const int loop = tensors[tensor].levels()[level].axis;
    for (size_t other = 0; other < tensors.size(); ++other) {
      if (other == tensor || indexed[other] == tensors[other].rank()) continue;
      const auto& levels = tensors[other].levels();
      // A level that is walked must stay so, and a dense one only has to exist.
      const auto first = levels.begin() + (level < tensors[tensor].dense() ? 0 : indexed[other]);
      if (std::ranges::count(first, levels.end(), loop, &Layout::Level::axis) > 0) return true;
    }
    return false;
  };
  for (size_t i = tensors.size(); i-- > 0;) {
    const Arrays& tensor = tensors[i];
    for (int level = tensor.dense(); level < tensor.rank() && isSupplied(i, level); ++level) {
      const int previous = level == 0 ? -1 : tensor.levels()[level - 1].axis;
      if (tensor.levels()[level].axis == previous + 1) continue;
      // A tensor without a level to walk is only looked up, so it supplies no loop at all.
      const auto supplied = [&](int dense) { return isSupplied(i, dense); };
      if (level + 1 < tensor.rank() ||
          std::ranges::all_of(axisRange(0, tensor.dense()), supplied)) {
        indexed[i] = level + 1;
      }
    }
  }
  return indexed;
}

/// The walk of one task. Its outermost loop counts from the start of the piece.
class Piece : public Walk {
 public:
  explicit Piece(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(*writer.kernel.anchor),
        how_(std::get<prim::Coiterate>(node_.primitive)) {
    const std::vector<Walked> walked = walkedBy(node_);
    for (const Walked& tensor : walked) tensors_.emplace_back(writer, tensor, how_.extents);
    indexed_ = chooseIndexedLevels(tensors_);
    const Expr pieces = pieceCount(walked, how_.extents);
    number_ = writer.task(pieces);
    begin_ = cut(number_, pieces);
    end_ = code_.max(begin_, cut(number_ + 1, pieces));
  }

  void run() {
    std::vector<Layout> layouts;
    for (int i = 0; i < std::ssize(tensors_); ++i) {
      if (indexed_[i] == tensors_[i].rank()) continue;
      shown_.push_back(i);
      Layout& layout = layouts.emplace_back(Layout{tensors_[i].levels()});
      for (int level = 0; level <= indexed_[i]; ++level) {
        layout.levels[level].format = level < indexed_[i] ? Format::Dense : Format::Compressed;
      }
    }
    const bool fills = !how_.counts && tensors_.size() > 1;
    const Reg total = writer_.environment.sparsifier.write(code_, layouts, how_.unites, *this,
                                                           fills ? firstVisit() : code_.integer(0));
    if (how_.counts) Elements(writer_).finishAnchor({number_}, total);
  }

  Reg extent(int loop) override {
    return loop == 0 ? code_.sub(end_, begin_) : writer_.scalar(how_.extents[loop]);
  }

  Reg position(int shown, Reg row) override {
    const Arrays& tensor = tensors_[shown_[shown]];
    const int depth = indexed_[shown_[shown]];
    if (!isOutermost(tensor, 0)) {
      return depth == 0 ? tensor.position(row) : tensor.lowerBound(depth, row);
    }
    if (depth == 0) {
      return tensor.lowerBound(1, code_.select(code_.equal(row, code_.integer(0)), begin_, end_));
    }
    return tensor.lowerBound(depth, code_.add(row, code_.mul(begin_, tensor.points(1, depth))));
  }

  Reg coordinate(int shown, int level, Reg entry) override {
    const Arrays& tensor = tensors_[shown_[shown]];
    const Reg value = tensor.coordinate(level, entry);
    return isOutermost(tensor, level) ? code_.sub(value, begin_) : value;
  }

  Reg visit(const Regs& coordinates, const Regs& entries, Reg state) override {
    Regs point = coordinates;
    point[0] = code_.add(point[0], begin_);
    if (tensors_.size() == 1) {
      point.pop_back();
      record(point, entries[0]);
      return state;
    }
    Reg present = code_.constant(1, {DType::Bool});
    auto given = entries.begin();
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const bool isShown = indexed_[i] < tensors_[i].rank();
      point.push_back(isShown ? *given++ : tensors_[i].find(point));
      if (isShown) continue;
      present = code_.apply(ScalarOp::And, {present, code_.less(code_.integer(-1), point.back())});
    }
    if (!how_.counts) {
      // The arrays are the caller's, and might have changed since they were counted.
      const Reg fits = code_.less(state, writer_.scalar(node_.size(1)));
      code_.when(code_.apply(ScalarOp::And, {present, fits}), [&] { record(point, state); });
    }
    return code_.add(state, code_.cast(present, DType::I64));
  }

  Reg mostTrips() override {
    const auto [least, most] = std::ranges::minmax(indexed_);
    if (!how_.unites || least == most) return {};
    Reg trips =
        writer_.scalar(dot({how_.extents.begin(), how_.extents.begin() + most}, Shape(most, 1)));
    for (const Arrays& tensor : tensors_) trips = code_.add(trips, tensor.entries());
    return trips;
  }

 private:
  static bool isOutermost(const Arrays& tensor, int level) {
    return tensor.levels()[level].axis == 0;
  }

  /// The entries and the rows that lie ahead of a coordinate of the outermost loop.
  Reg workBefore(Reg coordinate) {
    Reg work = code_.integer(0);
    for (const Arrays& tensor : tensors_) {
      if (!isOutermost(tensor, 0)) continue;
      work = code_.add(work, tensor.lowerBound(1, coordinate));
      if (tensor.dense() == 0) continue;
      work = code_.add(work, code_.mul(coordinate, tensor.points(1, tensor.dense())));
    }
    return work;
  }

  /// The coordinate at which a piece starts, such that all have about the same work.
  Reg cut(const Expr& piece, const Expr& pieces) {
    const Reg zero = code_.integer(0);
    const Reg extent = writer_.scalar(how_.extents[0]);
    const Reg number = writer_.scalar(piece);
    const Reg count = writer_.scalar(pieces);
    const auto inner = [&] {
      const Reg share = code_.div(code_.mul(workBefore(extent), number), count);
      return Regs{code_.search(zero, extent, [&](Reg coordinate) {
        return code_.apply(ScalarOp::LessEqual, {share, workBefore(coordinate)});
      })};
    };
    const Reg isFirst = code_.equal(number, zero);
    const Reg isOuter = code_.apply(ScalarOp::Or, {isFirst, code_.equal(number, count)});
    return code_.choose(
        isOuter, [&] { return Regs{code_.select(isFirst, zero, extent)}; }, inner)[0];
  }

  Reg firstVisit() {
    const Reg before = Elements(writer_).get(node_.operands.back(), {max(number_ - 1, 0)});
    const Reg zero = code_.integer(0);
    return code_.select(code_.equal(writer_.scalar(number_), zero), zero, code_.max(before, zero));
  }

  void record(const Regs& values, Reg visit) {
    if (node_.size(1) == 0) return;
    const Expr column = writer_.bind(visit, node_.size(1));
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      Elements(writer_).finishAnchor({i, column}, values[i]);
    }
  }

  Writer& writer_;
  Builder& code_;
  const Node& node_;
  const prim::Coiterate& how_;
  std::vector<Arrays> tensors_;
  std::vector<int> indexed_;
  std::vector<int> shown_;  ///< the tensors that the Sparsifier walks; the others are looked up
  Expr number_;
  Reg begin_;
  Reg end_;
};

}  // namespace

void scheduleCoiteration(Writer& writer) { Piece(writer).run(); }

}  // namespace ferrule::kernel
