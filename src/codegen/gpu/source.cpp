// The emitter. A vector is one of OpenCL's own where there is such a type, and otherwise a variable
// for each lane.
#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "codegen/gpu/arithmetic.h"
#include "codegen/gpu/codegen.h"
#include "codegen/gpu/prelude.h"
#include "support/error.h"

namespace ferrule::codegen {
namespace {

using namespace kernel;
using LaneText = std::function<std::string(int lane)>;

constexpr int kWidestVector = 16;

/// Whether it has neither loops nor barriers.
bool isPlain(const Block& body) {
  bool plain = true;
  forEachInstruction(body, [&](const Instruction& instruction) {
    plain &= instruction.opcode != Opcode::Loop && instruction.opcode != Opcode::Barrier;
  });
  return plain;
}

class Emitter {
 public:
  Emitter(std::ostringstream& out, const Gpu& gpu) : out_(out), gpu_(gpu) {}

  void function(const Function& function) {
    const std::vector<Reg>& all = function.body.arguments;
    const bool isKernel = function.threads > 0;
    isAlone_ = function.threads == 1;
    const std::span<const Reg> passed = std::span(all).subspan(isKernel ? kFirstPassed : 0);
    std::vector<std::string> parameters;
    for (const Reg& reg : passed) {
      const bool isBuffer = isKernel && reg.type.pointer;
      parameters.push_back(isBuffer ? concat("BUFFER(", name(reg), ')')
                                    : concat(typeOf(reg), ' ', name(reg)));
    }
    out_ << '\n' << (isKernel ? concat("KERNEL(", function.threads, ") ") : "FUNCTION void ");
    open(function.name, '(', join(parameters), ')');
    if (isKernel) start(function, passed);
    instructions(function.body);
    close();
  }

 private:
  void line(const auto&... parts) { ((out_ << indent_) << ... << parts) << ";\n"; }
  void open(const auto&... parts) {
    ((out_ << indent_) << ... << parts) << " {\n";
    indent_ += "  ";
  }
  void close() {
    indent_.resize(indent_.size() - 2);
    out_ << indent_ << "}\n";
  }

  void start(const Function& function, std::span<const Reg> passed) {
    const std::vector<Reg>& all = function.body.arguments;
    for (const Reg& reg : passed) {
      if (reg.type.pointer) line("OPEN(", name(reg), ')');
    }
    define(all[kGroup], "GROUP");
    define(all[kThread], "THREAD");
    define(all[kItem],
           concat(name(all[kGroup]), " * ", function.threads, " + ", name(all[kThread])));
    if (function.localBytes == 0) return;
    line("SHARED(memory, ", (function.localBytes + 7) / 8, ')');
    local_.insert(all[kLocal].id);
    define(all[kLocal], "(LOCAL uchar*)memory");
  }

  bool isWhole(Type type) const {
    const bool hasType =
        type.dtype == DType::F32 || type.dtype == DType::I32 || type.dtype == DType::Bool;
    return type.lanes == 1 ||
           (gpu_.api == Gpu::Api::OpenCl && hasType && type.lanes <= kWidestVector &&
            std::has_single_bit(static_cast<unsigned>(type.lanes)));
  }

  static std::string name(Reg reg) { return concat('v', reg.id); }
  const char* spaceOf(Reg pointer) const {
    return local_.contains(pointer.id) ? "LOCAL " : "GLOBAL ";
  }
  std::string typeOf(Reg reg) const {
    if (reg.type.pointer) return concat(spaceOf(reg), "uchar*");
    return typeName(reg.type.dtype, isWhole(reg.type) ? reg.type.lanes : 1);
  }

  /// The variables that hold the register.
  std::vector<std::string> variables(Reg reg) const {
    if (isWhole(reg.type)) return {name(reg)};
    std::vector<std::string> names;
    names.reserve(reg.type.lanes);
    for (int i = 0; i < reg.type.lanes; ++i) names.push_back(lane(reg, i));
    return names;
  }

  std::string lane(Reg reg, int number) const {
    if (reg.type.lanes == 1) return name(reg);
    if (!isWhole(reg.type)) return concat(name(reg), '_', number);
    const std::string component = concat(name(reg), ".s", std::hex, number);
    return reg.type.dtype == DType::Bool ? concat('(', component, " != 0)") : component;
  }

  Term term(Reg reg, std::string text, int lanes) const {
    const auto literal = literals_.find(reg.id);
    return {std::move(text), reg.type.dtype, lanes,
            literal != literals_.end() ? literal->second : nullptr};
  }

  void define(Reg reg, const std::string& text) {
    line(typeOf(reg), " const ", name(reg), " = ", text);
  }

  void defineLanes(Reg reg, const LaneText& text) {
    if (reg.type.lanes == 1) return define(reg, text(0));
    std::vector<std::string> parts;
    for (int i = 0; i < reg.type.lanes; ++i) {
      if (!isWhole(reg.type)) line(typeOf(reg), " const ", lane(reg, i), " = ", text(i));
      parts.push_back(concat(reg.type.dtype == DType::Bool ? "-(int)(" : "(", text(i), ')'));
    }
    if (isWhole(reg.type)) define(reg, concat('(', typeOf(reg), ")(", join(parts), ')'));
  }

  void defineEqualLanes(Reg reg, const std::string& text) {
    if (reg.type.lanes == 1 || !isWhole(reg.type))
      return defineLanes(reg, [&](int) { return text; });
    define(reg, concat('(', typeOf(reg), ")(", reg.type.dtype == DType::Bool ? "-(int)" : "", text,
                       ')'));
  }

  void inheritSpace(Reg to, Reg from) {
    if (local_.contains(from.id)) local_.insert(to.id);
  }

  /// With `declares`, the targets are new. Without sources, they are only declared.
  void assign(std::span<const Reg> targets, std::span<const Reg> sources, bool declares) {
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!sources.empty()) {
        if (declares) inheritSpace(targets[i], sources[i]);
        FERRULE_CHECK(spaceOf(targets[i]) == spaceOf(sources[i]), "a pointer changes its memory");
      }
      const std::vector<std::string> names = variables(targets[i]);
      for (size_t j = 0; j < names.size(); ++j) {
        line(declares ? typeOf(targets[i]) + " " : "", names[j],
             sources.empty() ? "" : " = " + variables(sources[i])[j]);
      }
    }
  }

  void apply(ScalarOp op, const std::vector<Reg>& operands, Reg result) {
    inheritSpace(result, operands.back());
    std::vector<Term> terms;
    terms.reserve(operands.size());
    for (const Reg& operand : operands)
      terms.push_back(term(operand, name(operand), operand.type.lanes));
    const bool whole = isWhole(result.type) &&
                       std::ranges::all_of(operands, [&](Reg x) { return isWhole(x.type); });
    if (whole && hasVectorForm(op, terms, result.type.dtype)) {
      return define(result, applyText(op, terms, result.type.dtype));
    }
    defineLanes(result, [&](int i) {
      for (size_t j = 0; j < operands.size(); ++j)
        terms[j] = term(operands[j], lane(operands[j], i), 1);
      return applyText(op, terms, result.type.dtype);
    });
  }

  std::string typed(Reg pointer, DType dtype) const {
    return concat("((", spaceOf(pointer), typeName(dtype == DType::Bool ? DType::U8 : dtype), "*)",
                  name(pointer), ')');
  }

  bool movesWhole(Type type) const {
    return type.lanes > 1 && isWhole(type) && type.dtype != DType::Bool;
  }

  /// Whether both languages have a type for it, which an aligned access moves at once.
  static bool hasBundle(Type type) {
    const int bytes = byteSize(type.dtype);
    return (type.lanes == 2 || type.lanes == 4) && (bytes == 2 || bytes == 4);
  }

  std::string bundleAt(Reg pointer, Type type) const {
    return concat("*(", spaceOf(pointer), typeName(type.dtype, type.lanes), "*)", name(pointer));
  }

  void loadBundle(Reg pointer, Reg result) {
    const Type type = result.type;
    line(typeName(type.dtype, type.lanes), " const ", name(result), " = ", bundleAt(pointer, type));
    if (isWhole(type)) return;
    defineLanes(result, [&](int i) { return concat(name(result), '.', "xyzw"[i]); });
  }

  void storeBundle(Reg value, Reg pointer) {
    if (isWhole(value.type)) return line(bundleAt(pointer, value.type), " = ", name(value));
    line(bundleAt(pointer, value.type), " = BUNDLE(", typeName(value.type.dtype, value.type.lanes),
         ")(", join(variables(value)), ')');
  }

  void load(const std::vector<Reg>& operands, Reg result) {
    const std::string pointer = typed(operands[0], result.type.dtype);
    if (operands.size() == 1 && movesWhole(result.type)) {
      return define(result, concat("vload", result.type.lanes, "(0, ", pointer, ')'));
    }
    defineLanes(result, [&](int i) {
      const std::string element =
          concat(pointer, '[', i, result.type.dtype == DType::Bool ? "] != 0" : "]");
      return operands.size() == 1 ? element : concat(lane(operands[1], i), " ? ", element, " : 0");
    });
  }

  void store(const std::vector<Reg>& operands) {
    const Reg value = operands[0];
    const std::string pointer = typed(operands[1], value.type.dtype);
    if (operands.size() == 2 && movesWhole(value.type)) {
      return line("vstore", value.type.lanes, '(', name(value), ", 0, ", pointer, ')');
    }
    for (int i = 0; i < value.type.lanes; ++i) {
      const std::string test =
          operands.size() > 2 ? concat("if (", lane(operands[2], i), ") ") : "";
      line(test, pointer, '[', i, "] = ", lane(value, i));
    }
  }

  // The results of a loop are the variables that it carries.
  void loop(const Instruction& instruction) {
    const std::vector<Reg>& operands = instruction.operands;
    const Block& body = instruction.blocks[0];
    const std::string index = name(body.arguments[0]);
    assign(instruction.results, std::span(operands).subspan(3), true);
    // A driver for CPUs runs a group's threads in a loop. PoCL moves that inside any loop whose
    // bounds it knows to be the same for all, which puts the sums in memory. This 0 hides them.
    const bool hides = gpu_.lanes > 1 && !local_.empty() && isPlain(body);
    open("for (long ", index, " = ", name(operands[0]), "; ", index, " < ", name(operands[1]),
         hides ? " + (long)(THREAD >> 30)" : "", "; ", index, " += ", name(operands[2]), ')');
    assign(std::span(body.arguments).subspan(1), instruction.results, true);
    finishBlock(body, instruction.results);
  }

  void loopWhile(const Instruction& instruction) {
    const Block& test = instruction.blocks[0];
    assign(instruction.results, instruction.operands, true);
    open("for (;;)");
    assign(test.arguments, instruction.results, true);
    instructions(test);
    line("if (!", name(test.yields[0]), ") break");
    assign(instruction.blocks[1].arguments, instruction.results, true);
    finishBlock(instruction.blocks[1], instruction.results);
  }

  void branch(const Instruction& instruction) {
    assign(instruction.results, {}, true);
    open("if (", name(instruction.operands[0]), ')');
    finishBlock(instruction.blocks[0], instruction.results);
    if (instruction.blocks[1].instructions.empty() && instruction.results.empty()) return;
    open("else");
    finishBlock(instruction.blocks[1], instruction.results);
  }

  void finishBlock(const Block& block, const std::vector<Reg>& results) {
    instructions(block);
    assign(results, block.yields, false);
    close();
  }

  void instructions(const Block& block) {
    for (const Instruction& instruction : block.instructions) {
      const std::vector<Reg>& operands = instruction.operands;
      switch (instruction.opcode) {
        case Opcode::Store:
        case Opcode::Stream:
          if (operands.empty()) break;
          !instruction.immediates.empty() && hasBundle(operands[0].type)
              ? storeBundle(operands[0], operands[1])
              : store(operands);
          break;
        case Opcode::Prefetch:
          break;
        case Opcode::Loop:
          loop(instruction);
          break;
        case Opcode::While:
          loopWhile(instruction);
          break;
        case Opcode::Branch:
          branch(instruction);
          break;
        case Opcode::Call: {
          std::vector<std::string> arguments(operands.size());
          std::ranges::transform(operands, arguments.begin(), name);
          line(instruction.callee, '(', join(arguments), ')');
          break;
        }
        case Opcode::Barrier:
          if (isAlone_) break;  // it would be harmless, but PoCL aborts on some
          line(instruction.immediates[0] != 0 ? "GLOBAL_BARRIER" : "LOCAL_BARRIER");
          break;
        case Opcode::Leave:
          line("if (", name(operands[0]), ") return");
          break;
        case Opcode::Report:
          line("REPORT(", name(operands[0]), ", ", instruction.immediates[0], ')');
          break;
        default:
          compute(instruction, instruction.results.at(0));
      }
    }
  }

  void compute(const Instruction& instruction, Reg result) {
    const std::vector<Reg>& operands = instruction.operands;
    const std::vector<int64_t>& immediates = instruction.immediates;
    switch (instruction.opcode) {
      case Opcode::Constant:
        literals_[result.id] = &instruction.literal;
        return defineEqualLanes(result, literalText(instruction.literal, result.type.dtype));
      case Opcode::Apply:
        return apply(instruction.op, operands, result);
      case Opcode::Bitcast:
        return apply(ScalarOp::Bitcast, operands, result);
      case Opcode::Splat:
        return defineEqualLanes(result, name(operands[0]));
      case Opcode::Iota:
        return defineLanes(result, [](int i) { return concat(i); });
      case Opcode::Extract:
        return define(result, lane(operands[0], static_cast<int>(immediates[0])));
      case Opcode::Pack:
        return defineLanes(result, [&](int i) { return name(operands[i]); });
      case Opcode::Shuffle:
        return defineLanes(result, [&](int i) {
          const int width = operands[0].type.lanes;
          return lane(operands[immediates[i] / width], static_cast<int>(immediates[i] % width));
        });
      case Opcode::Offset:
        inheritSpace(result, operands[0]);
        return define(result,
                      concat(name(operands[0]), " + ", name(operands[1]), " * ", immediates[0]));
      case Opcode::Load:
        if (immediates.size() > 1 && hasBundle(result.type)) return loadBundle(operands[0], result);
        return load(operands, result);
      default:
        FERRULE_FAIL("a GPU has no code for opcode ", static_cast<int>(instruction.opcode));
    }
  }

  std::ostringstream& out_;
  const Gpu& gpu_;
  std::string indent_;
  bool isAlone_ = false;  ///< whether a group has one thread
  std::set<int> local_;   ///< the pointers to local memory
  std::map<int, const Scalar*> literals_;
};

}  // namespace

std::string writeGpuSource(const std::vector<Function>& functions, const Gpu& gpu) {
  std::ostringstream out;
  out << preludeFor(gpu, std::ranges::any_of(functions, usesFloat64, &Function::body));
  for (const Function& function : functions) Emitter(out, gpu).function(function);
  return out.str();
}

}  // namespace ferrule::codegen
