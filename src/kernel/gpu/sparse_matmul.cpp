// Compressed rows times a dense matrix. Neighbouring threads take neighbouring columns of one row.
// Where there are few columns and the rows are long, as in SpMV, a group shares a row's entries.
#include <cmath>

#include "graph/malformed.h"
#include "kernel/gpu/schedules.h"
#include "kernel/gpu/team.h"
#include "kernel/schedules/elements.h"
#include "kernel/schedules/entry_batches.h"

namespace ferrule::kernel::gpu {
namespace {

constexpr int64_t kFewColumns = 8;
/// A thread adds this many entries up before it adds them to its total, which bounds the rounding.
constexpr int64_t kLongestRun = 512;

class SparseWriter {
 public:
  explicit SparseWriter(Writer& writer)
      : writer_(writer),
        code_(writer.code),
        node_(writer.kernel.anchor),
        how_(*node_->as<prim::SparseMatmul>()),
        entries_(node_->operands[1]->size(0)) {}

  void write() {
    const CompressedRows matrix{node_->operands[0], entries_, how_.name};
    const bool narrow = node_->size(-1).hint() < kFewColumns;
    const int size = narrow ? Team::sizeFor(writer_, std::lround(matrix.meanLength())) : 1;
    size > 1 ? writeInTeams(size) : writeInThreads();
  }

 private:
  void writeInTeams(int size) {
    Team team(writer_, product(node_->sizes()), size);
    const std::vector<Expr> index = unflatten(team.task(), node_->sizes());
    const Reg total = team.fold(how_.op, entriesOf(index[0]), none(),
                                [&](const Expr& entry, Reg sum) { return add(sum, entry, index); });
    team.lead([&] { Elements(writer_).finishAnchor(index, total); });
  }

  void writeInThreads() {
    const int lanes = chooseLanes(writer_, node_->size(-1), 2);
    forEachVector(writer_, node_->sizes(), lanes, [&](const std::vector<Expr>& index) {
      const Span row = entriesOf(index[0]);
      const Reg end = writer_.scalar(row.begin + row.length);
      const Reg length = code_.integer(kLongestRun);
      const auto step = [&](Reg entry, const Regs& sum) {
        return Regs{add(sum[0], writer_.bind(entry, entries_), index)};
      };
      const auto run = [&](Reg first, const Regs& total) {
        const Reg last = code_.min(code_.add(first, length), end);
        const Regs part = code_.loop(first, last, code_.integer(1), {none()}, step);
        return Regs{code_.apply(how_.op, {total[0], part[0]})};
      };
      const Regs total = code_.loop(writer_.scalar(row.begin), end, length, {none()}, run);
      Elements(writer_).finishAnchor(index, total[0]);
    });
  }

  Reg none() {
    return code_.constant(identity(how_.op, node_->dtype()),
                          {node_->dtype(), writer_.lanes().count});
  }

  /// Empty, and the call fails, if the positions are malformed.
  Span entriesOf(const Expr& row) {
    const Reg begin = indexAt(writer_, node_->operands[0], writer_.scalar(row));
    const Reg end = indexAt(writer_, node_->operands[0], writer_.scalar(row + 1));
    const Reg zero = code_.integer(0);
    const Reg all = writer_.scalar(entries_);
    const Reg mostBegin = code_.select(code_.equal(writer_.scalar(row), zero), zero, end);
    const Reg isLast = code_.equal(writer_.scalar(row + 1), writer_.scalar(node_->size(0)));
    const Reg leastEnd = code_.select(isLast, all, begin);
    Reg valid = code_.constant(1, {DType::Bool});
    for (const auto& [low, high] :
         {std::pair(zero, begin), {begin, mostBegin}, {begin, end}, {leastEnd, end}, {end, all}}) {
      valid = code_.apply(ScalarOp::And, {valid, code_.apply(ScalarOp::LessEqual, {low, high})});
    }
    writer_.require(valid, badPositions(how_.name));
    return {writer_.bind(code_.select(valid, begin, zero), entries_ + 1),
            writer_.bind(code_.select(valid, code_.sub(end, begin), zero), entries_ + 1), entries_};
  }

  Reg add(Reg total, const Expr& entry, const std::vector<Expr>& index) {
    const auto value = [&](const Expr& k) {
      return Elements(writer_).get(node_->operands[1], {entry, index[1], index[2], k});
    };
    if (node_->operands.size() == 2) return code_.apply(how_.op, {total, value(0)});
    const Value dense = node_->operands[3];
    const Reg column = indexAt(writer_, node_->operands[2], writer_.scalar(entry));
    const Reg valid =
        code_.apply(ScalarOp::And, {code_.less(code_.integer(-1), column),
                                    code_.less(column, writer_.scalar(dense->size(0)))});
    const auto multiply = [&] {
      const Expr row = writer_.bind(column, dense->size(0));
      return writer_.loop(
          Span::whole(dense->size(2)), {total}, [&](const Expr& k, const Regs& sum) {
            const Reg factor = Elements(writer_).get(dense, {row, index[1], k, index[3]});
            const bool fuses = how_.op == ScalarOp::Add && isFloat(node_->dtype());
            return Regs{fuses ? code_.fma(value(k), factor, sum[0])
                              : code_.apply(how_.op, {sum[0], code_.mul(value(k), factor)})};
          });
    };
    return code_.choose(valid, multiply, [&] {
      writer_.require(code_.constant(0, {DType::Bool}), badCoordinate(how_.name));
      return Regs{total};
    })[0];
  }

  Writer& writer_;
  Builder& code_;
  Value node_;
  const prim::SparseMatmul& how_;
  Expr entries_;
};

}  // namespace

void scheduleSparseMatmul(Writer& writer) { SparseWriter(writer).write(); }

}  // namespace ferrule::kernel::gpu
