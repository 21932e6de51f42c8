#include "codegen/sparse/mlir_sparsifier.h"

#include <mlir/Dialect/SparseTensor/Transforms/Passes.h>
#include <mlir/IR/BuiltinOps.h>
#include <mlir/IR/Diagnostics.h>
#include <mlir/Parser/Parser.h>
#include <mlir/Transforms/GreedyPatternRewriteDriver.h>

// Only the dialects' classes: the headers that declare their operations are slow to compile.
#include <mlir/Dialect/Arith/IR/ArithOpsEnums.h.inc>
#include <mlir/Dialect/Bufferization/IR/BufferizationOpsDialect.h.inc>
#include <mlir/Dialect/Func/IR/FuncOpsDialect.h.inc>
#include <mlir/Dialect/Linalg/IR/LinalgOpsDialect.h.inc>
#include <mlir/Dialect/SCF/IR/SCFOpsDialect.h.inc>
#include <mlir/Dialect/SparseTensor/IR/SparseTensorOpsDialect.h.inc>

#include <map>
#include <string>
#include <string_view>
#include <variant>

#include "codegen/headroom.h"
#include "codegen/sparse/linalg_text.h"
#include "support/error.h"

namespace ferrule::codegen {
namespace {

using kernel::Reg;
using kernel::Regs;

/// A tensor or one of its arrays, by the position of the function's argument.
struct Array {
  enum class Kind : uint8_t { Tensor, Positions, Coordinates, Values, Total };
  Kind kind;
  int tensor;
  int level;
};

/// Elements are never loaded. They, and what is computed from them, stand for the numbers of their
/// entries, until adding them to the total makes the visit.
struct Term {
  std::map<int, Reg> entries;  ///< by tensor
  Regs coordinates = {};
};

using Meaning = std::variant<Reg, Array, Term>;

class Translator {
 public:
  Translator(kernel::Builder& code, const std::vector<Layout>& layouts, kernel::Walk& walk,
             Reg state)
      : code_(code), layouts_(layouts), walk_(walk), state_(state) {}

  Reg run(mlir::Block& body) {
    for (const mlir::BlockArgument argument : body.getArguments()) {
      meanings_[argument] =
          Array{Array::Kind::Tensor, static_cast<int>(argument.getArgNumber()), 0};
    }
    translate(body, {});
    return state_;
  }

 private:
  template <typename T>
  const T& get(mlir::Value value) const {
    return std::get<T>(meanings_.at(value));
  }

  Regs regs(mlir::ValueRange values) const {
    Regs found;
    for (const mlir::Value value : values) found.push_back(get<Reg>(value));
    return found;
  }

  static int64_t attribute(mlir::Operation& op, llvm::StringRef name) {
    const auto value = op.getAttrOfType<mlir::IntegerAttr>(name);
    FERRULE_CHECK(value, op.getName().getStringRef().str(), " has no integer ", name.str());
    return value.getValue().getSExtValue();
  }

  /// Returns the operands of the block's terminator.
  Regs translate(mlir::Block& block, const Regs& arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) meanings_[block.getArgument(i)] = arguments[i];
    for (mlir::Operation& op : block.without_terminator()) {
      const std::string_view name = op.getName().getStringRef();
      if (op.getNumRegions() > 0) {
        const Regs results = controlFlow(op, name);
        for (size_t i = 0; i < results.size(); ++i) meanings_[op.getResult(i)] = results[i];
      } else if (name == "memref.store") {
        state_ = get<Reg>(op.getOperand(0));
      } else if (name == "bufferization.to_tensor") {
        return {};
      } else {
        const Meaning meaning = name.starts_with("arith.") ? compute(op, name) : access(op, name);
        meanings_[op.getResult(0)] = meaning;
      }
    }
    return regs(block.back().getOperands());
  }

  Regs controlFlow(mlir::Operation& op, std::string_view name) {
    const Regs operands = regs(op.getOperands());
    const auto region = [&](unsigned number, const Regs& arguments) {
      mlir::Region& inner = op.getRegion(number);
      return inner.empty() ? Regs{} : translate(inner.front(), arguments);
    };
    if (name == "scf.if") {
      return code_.choose(
          operands[0], [&] { return region(0, {}); }, [&] { return region(1, {}); });
    }
    if (name == "scf.while") return whileLoop(op, operands);
    FERRULE_CHECK(name == "scf.for", "the Sparsifier wrote ", name);
    return code_.loop(operands[0], operands[1], operands[2], {operands.begin() + 3, operands.end()},
                      [&](Reg index, Regs carried) {
                        carried.insert(carried.begin(), index);
                        return region(0, carried);
                      });
  }

  Regs whileLoop(mlir::Operation& op, Regs initial) {
    mlir::Block& test = op.getRegion(0).front();
    FERRULE_CHECK(llvm::equal(test.back().getOperands().drop_front(), test.getArguments()),
                  "the test of a loop changes what the loop carries");
    const Reg limit = walk_.mostTrips();
    const auto own = [&](const Regs& all) {
      return Regs(all.begin(), all.begin() + test.getNumArguments());
    };
    if (limit) initial.push_back(limit);
    const auto goesOn = [&](const Regs& carried) {
      const Reg condition = translate(test, own(carried)).front();
      if (!limit) return condition;
      return code_.apply(ScalarOp::And, {condition, code_.less(code_.integer(0), carried.back())});
    };
    return own(code_.loopWhile(initial, goesOn, [&](const Regs& carried) {
      Regs next = translate(op.getRegion(1).front(), own(carried));
      if (limit) next.push_back(code_.sub(carried.back(), code_.integer(1)));
      return next;
    }));
  }

  Meaning compute(mlir::Operation& op, std::string_view name) {
    if (name == "arith.constant") {
      const bool isBool = op.getResult(0).getType().isInteger(1);
      return code_.constant(attribute(op, "value"), {isBool ? DType::Bool : DType::I64});
    }
    if (op.getResult(0).getType().isInteger(64)) return combine(op, name);
    const Regs operands = regs(op.getOperands());
    if (name == "arith.addi") return code_.apply(ScalarOp::Add, operands);
    if (name == "arith.muli") return code_.apply(ScalarOp::Mul, operands);
    if (name == "arith.andi") return code_.apply(ScalarOp::And, operands);
    if (name == "arith.select") return code_.apply(ScalarOp::Select, operands);
    FERRULE_CHECK(name == "arith.cmpi", "the Sparsifier wrote ", name);
    const auto predicate = static_cast<mlir::arith::CmpIPredicate>(attribute(op, "predicate"));
    if (predicate == mlir::arith::CmpIPredicate::eq) return code_.apply(ScalarOp::Equal, operands);
    FERRULE_CHECK(predicate == mlir::arith::CmpIPredicate::ult, "an unknown comparison");
    // Positions are never negative, and for malformed coordinates any order will do.
    return code_.apply(ScalarOp::Less, operands);
  }

  Meaning combine(mlir::Operation& op, std::string_view name) {
    Term term = get<Term>(op.getOperand(1));
    if (name != "arith.addi") {
      const Term& other = get<Term>(op.getOperand(0));
      term.entries.insert(other.entries.begin(), other.entries.end());
      return term;
    }
    Regs entries(layouts_.size(), code_.integer(-1));
    for (const auto& [tensor, entry] : term.entries) entries[tensor] = entry;
    return walk_.visit(term.coordinates, entries, get<Reg>(op.getOperand(0)));
  }

  Meaning access(mlir::Operation& op, std::string_view name) {
    if (name == "func.call") {
      return Term{get<Term>(op.getOperands().back()).entries, regs(op.getOperands().drop_back())};
    }
    const Array source = get<Array>(op.getOperand(0));
    if (name == "memref.load") return load(source, regs(op.getOperands().drop_front()));
    if (name == "bufferization.to_buffer") return Array{Array::Kind::Total, source.tensor, 0};
    if (name == "sparse_tensor.values") return Array{Array::Kind::Values, source.tensor, 0};
    if (name == "sparse_tensor.positions") return Array{Array::Kind::Positions, source.tensor, 0};
    if (name == "sparse_tensor.coordinates") {
      return Array{Array::Kind::Coordinates, source.tensor,
                   static_cast<int>(attribute(op, "level"))};
    }
    FERRULE_CHECK(name == "sparse_tensor.lvl", "the Sparsifier wrote ", name);
    const int64_t level = code_.known(get<Reg>(op.getOperand(1))).value_or(-1);
    return walk_.extent(layouts_[source.tensor].levels.at(level).axis);
  }

  Meaning load(const Array& array, const Regs& index) {
    switch (array.kind) {
      case Array::Kind::Positions:
        return walk_.position(array.tensor, index.at(0));
      case Array::Kind::Coordinates:
        return walk_.coordinate(array.tensor, array.level, index.at(0));
      case Array::Kind::Values:
        return Term{{{array.tensor, index.at(0)}}};
      default:
        return state_;
    }
  }

  kernel::Builder& code_;
  const std::vector<Layout>& layouts_;
  kernel::Walk& walk_;
  Reg state_;
  llvm::DenseMap<mlir::Value, Meaning> meanings_;
};

class MlirSparsifier : public kernel::Sparsifier {
 public:
  Reg write(kernel::Builder& code, const std::vector<Layout>& layouts, bool unites,
            kernel::Walk& walk, Reg state) override {
    const std::string text = toLinalg(layouts, unites);
    mlir::OwningOpRef<mlir::ModuleOp>& module = solved_[text];
    if (!module) module = sparsify(text);
    mlir::Operation& function = module->getBody()->back();
    return Translator(code, layouts, walk, state).run(function.getRegion(0).front());
  }

 private:
  void start() {
    context_ = std::make_unique<mlir::MLIRContext>(mlir::MLIRContext::Threading::DISABLED);
    context_->loadDialect<mlir::bufferization::BufferizationDialect, mlir::func::FuncDialect,
                          mlir::linalg::LinalgDialect, mlir::scf::SCFDialect,
                          mlir::sparse_tensor::SparseTensorDialect>();
    context_->getDiagEngine().registerHandler([this](mlir::Diagnostic& diagnostic) {
      llvm::raw_string_ostream(diagnostics_) << "\n" << diagnostic;
    });
  }

  mlir::OwningOpRef<mlir::ModuleOp> sparsify(const std::string& text) {
    requireHeadroom();
    if (!context_) start();
    auto module = mlir::parseSourceString<mlir::ModuleOp>(text, mlir::ParserConfig(context_.get()));
    FERRULE_CHECK(module, "the generated MLIR is invalid:", diagnostics_);
    mlir::RewritePatternSet patterns(context_.get());
    mlir::populateSparsificationPatterns(patterns, {mlir::SparseParallelizationStrategy::kNone,
                                                    /*enableRT=*/false});
    FERRULE_CHECK(mlir::succeeded(mlir::applyPatternsGreedily(*module, std::move(patterns))),
                  "the Sparsifier failed:", diagnostics_);
    return module;
  }

  std::string diagnostics_;
  std::unique_ptr<mlir::MLIRContext> context_;
  std::map<std::string, mlir::OwningOpRef<mlir::ModuleOp>> solved_;
};

}  // namespace

std::unique_ptr<kernel::Sparsifier> makeSparsifier() { return std::make_unique<MlirSparsifier>(); }

}  // namespace ferrule::codegen
