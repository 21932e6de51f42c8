#include "kernel/gpu/team.h"
#include "kernel/plan/accesses.h"
#include "kernel/schedules/elements.h"

namespace ferrule::kernel {
namespace {

/// Independent accumulators, enough to hide the latency of an addition.
constexpr int kVectors = 4;
/// An F32 sum of more terms per lane than this is carried on in F64, so that its error does not
/// grow with its length.
constexpr int64_t kLongestRun = 256;
/// Eager folds this many terms from left to right in any layout, so what they cancel to is exact.
constexpr int kOrderedTerms = 4;

class Reduction {
 public:
  Reduction(Writer& writer, const Node& node)
      : writer_(writer),
        code_(writer.code),
        source_(node.operands[0]),
        op_(node.as<prim::Reduce>()->op),
        folded_(source_->sizes().begin() + node.rank(), source_->sizes().end()),
        ownsLanes_(writer.lanes().count == 1) {}

  Reg run(std::vector<Expr> index) {
    const std::vector<Expr> variables = writer_.names.fresh(folded_);
    index.insert(index.end(), variables.begin(), variables.end());
    Domain domain(variables, index, offsetsAlong(variables));
    domain.simplify(writer_.names);
    if (writer_.team != nullptr) return foldTogether(*writer_.team, domain);
    inner_ = domain.loops.back();
    domain.loops.pop_back();
    const Expr& extent = extentOf(inner_);
    lanes_ = ownsLanes_ ? chooseLanes(writer_, extent, contiguous(domain) ? kVectors : 1) : 1;

    const int64_t run = kLongestRun * lanes_;
    const bool widens = op_ == ScalarOp::Add && source_->dtype() == DType::F32 &&
                        !provablyLessEqual(product(folded_), run);
    const auto body = [&](const std::vector<Expr>& at, const Regs& total) {
      return widens ? foldInRuns(at, run, total) : fold(at, Span::whole(extent), total);
    };
    const Reg initial = start(widens ? writer_.wideFloat() : source_->dtype());
    Reg total = writer_.nest(domain.loops, domain.index, {initial}, body).front();
    if (lanes_ > 1) total = foldLanes(total);
    return code_.cast(total, source_->dtype());
  }

 private:
  Reg foldTogether(Team& team, const Domain& domain) {
    const Span terms = Span::whole(product(extentsOf(domain.loops)));
    return team.fold(op_, terms, start(source_->dtype()), [&](const Expr& term, Reg total) {
      const std::vector<Expr> index = atStep(domain.index, domain.loops, term);
      return code_.apply(op_, {total, Elements(writer_).get(source_, index)});
    });
  }

  /// The addresses as they depend on the folded axes, the main one first.
  std::vector<Expr> offsetsAlong(const std::vector<Expr>& variables) {
    std::vector<Expr> index(source_->sizes().size() - variables.size(), 0);
    index.insert(index.end(), variables.begin(), variables.end());
    const Accesses accesses(writer_.plan, writer_.names, source_, index, false);
    return accesses.offsets(accesses.mainOffset());
  }

  bool contiguous(const Domain& domain) const {
    return domain.offsets.front().stride(idOf(inner_)) == Expr(1);
  }

  Reg start(DType dtype) {
    const int lanes = ownsLanes_ ? lanes_ : writer_.lanes().count;
    return code_.constant(identity(op_, dtype), {dtype, lanes});
  }

  Regs fold(const std::vector<Expr>& index, const Span& span, const Regs& initial) {
    return writer_.vectorLoop(span, lanes_, initial, [&](const Expr& i, const Regs& total) {
      const Reg value = Elements(writer_).get(source_, with(index, inner_, i));
      const Reg next = code_.apply(op_, {total[0], value});
      const Reg mask = writer_.lanes().mask;
      return Regs{ownsLanes_ && mask ? code_.select(mask, next, total[0]) : next};
    });
  }

  /// By halves, unless there may be so few terms that their order is eager's.
  Reg foldLanes(Reg vector) {
    const bool rounds = isFloat(source_->dtype()) && (op_ == ScalarOp::Add || op_ == ScalarOp::Mul);
    if (!rounds || provablyLessEqual(kOrderedTerms + 1, product(folded_))) {
      return code_.reduce(op_, vector);
    }
    const Reg few = code_.reduce(op_, vector, kOrderedTerms);
    Reg total = code_.extract(few, 0);
    for (int lane = 1; lane < few.type.lanes; ++lane) {
      total = code_.apply(op_, {total, code_.extract(few, lane)});
    }
    return total;
  }

  Regs foldInRuns(const std::vector<Expr>& index, int64_t run, const Regs& initial) {
    const Expr& extent = extentOf(inner_);
    const Span runs = Span::whole(ceilDiv(extent, run));
    return writer_.loop(runs, initial, [&](const Expr& number, const Regs& total) {
      const Reg part = fold(index, writer_.block(number, run, extent), {start(DType::F32)}).front();
      return Regs{code_.add(total[0], code_.cast(part, writer_.wideFloat()))};
    });
  }

  Writer& writer_;
  Builder& code_;
  Value source_;
  ScalarOp op_;
  Shape folded_;
  bool ownsLanes_;
  Expr inner_;
  int lanes_ = 1;
};

}  // namespace

Reg reduceElement(Writer& writer, const Node& node, const std::vector<Expr>& index) {
  return Reduction(writer, node).run(index);
}

}  // namespace ferrule::kernel
