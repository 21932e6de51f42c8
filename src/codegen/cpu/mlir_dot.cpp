#include "codegen/cpu/mlir_dot.h"

#include "support/text.h"

namespace ferrule::codegen {
namespace {

using kernel::Type;
using Values = std::span<const MlirValue>;

/// The same bits, in lanes of another width.
MlirValue recut(MlirWriter& out, MlirValue x, DType dtype) {
  const Type type = {dtype, x.type.lanes * byteSize(x.type.dtype) / byteSize(dtype)};
  return out.define(type, "llvm.bitcast ", x, " : ", x.type, " to ", type);
}

MlirValue intrinsic(MlirWriter& out, std::string_view name, Type type,
                    const std::vector<MlirValue>& arguments) {
  const MlirValue result = out.fresh(type);
  out.write(result, " = llvm.call_intrinsic \"llvm.", name, "\"(");
  for (size_t i = 0; i < arguments.size(); ++i) out.write(i == 0 ? "" : ", ", arguments[i]);
  out.write(") : (");
  for (size_t i = 0; i < arguments.size(); ++i) out.write(i == 0 ? "" : ", ", arguments[i].type);
  out.write(") -> ", type, "\n");
  return result;
}

/// One instruction for each step.
MlirValue dotBytes(MlirWriter& out, std::string_view name, MlirValue sums, Values words) {
  for (size_t i = 0; i < words.size(); i += 2) {
    sums = intrinsic(out, name, sums.type,
                     {sums, recut(out, words[i], DType::I8), recut(out, words[i + 1], DType::I8)});
  }
  return sums;
}

/// Both steps are added in 16 bits before they are widened, which the rule of the weights allows.
MlirValue dotBytesOnX86(MlirWriter& out, MlirValue sums, Values words, bool wide) {
  const Type halves = {DType::I16, 2 * sums.type.lanes};
  const auto pairs = [&](size_t i) {
    return intrinsic(out, wide ? "x86.avx512.pmaddubs.w.512" : "x86.avx2.pmadd.ub.sw", halves,
                     {recut(out, words[i], DType::I8), recut(out, words[i + 1], DType::I8)});
  };
  const MlirValue first = pairs(0);
  const MlirValue both = out.binary("arith.addi", first, pairs(2));
  const MlirValue widened = intrinsic(out, wide ? "x86.avx512.pmaddw.d.512" : "x86.avx2.pmadd.wd",
                                      sums.type, {both, out.constant(int64_t{1}, halves)});
  return out.binary("arith.addi", sums, widened);
}

MlirValue dotBytesOnNeon(MlirWriter& out, MlirValue sums, Values words) {
  const auto half = [&](size_t i, std::string_view lanes) {
    const MlirValue bytes = recut(out, words[i], DType::I8);
    const MlirValue part = out.define({DType::I8, 8}, "vector.shuffle ", bytes, ", ", bytes, " [",
                                      lanes, "] : ", bytes.type, ", ", bytes.type);
    return out.convert("arith.extsi", part, DType::I16);
  };
  std::vector<MlirValue> halves;
  for (const char* lanes : {"0, 1, 2, 3, 4, 5, 6, 7", "8, 9, 10, 11, 12, 13, 14, 15"}) {
    const auto product = [&](size_t i) {
      const MlirValue left = half(i, lanes);
      return out.binary("arith.muli", left, half(i + 1, lanes));
    };
    const MlirValue first = product(0);
    halves.push_back(out.binary("arith.addi", first, product(2)));
  }
  const MlirValue pairs = intrinsic(out, "aarch64.neon.addp", halves[0].type, halves);
  return out.binary("arith.addi", sums, intrinsic(out, "aarch64.neon.saddlp", sums.type, {pairs}));
}

MlirValue dotBF16OnX86(MlirWriter& out, MlirValue sums, Values words) {
  constexpr std::string_view kPairs = "vector<32xbf16>";
  const auto pairs = [&](MlirValue x) {
    return out.define(x.type, "llvm.bitcast ", x, " : ", x.type, " to ", kPairs);
  };
  const MlirValue left = pairs(words[0]);
  const MlirValue right = pairs(words[1]);
  return out.define(sums.type, "llvm.call_intrinsic \"llvm.x86.avx512bf16.dpbf16ps.512\"(", sums,
                    ", ", left, ", ", right, ") : (", sums.type, ", ", kPairs, ", ", kPairs,
                    ") -> ", sums.type);
}

/// For any number of lanes on any processor.
MlirValue dotByShifts(MlirWriter& out, MlirValue sums, Values words, DType left) {
  const int64_t bits = int64_t{8} * byteSize(left);
  for (size_t i = 0; i < words.size(); i += 2) {
    for (int64_t above = 32 - bits; above >= 0; above -= bits) {
      const auto element = [&](MlirValue word, bool isUnsigned) {
        const MlirValue top = out.binary("arith.shli", word, above);
        if (left != DType::BF16) {
          return out.binary(isUnsigned ? "arith.shrui" : "arith.shrsi", top, 32 - bits);
        }
        return out.convert("arith.bitcast", out.binary("arith.andi", top, -0x10000), DType::F32);
      };
      const MlirValue a = element(words[i], left == DType::U8);
      const MlirValue b = element(words[i + 1], false);
      sums = left == DType::BF16
                 ? out.define(sums.type, "math.fma ", a, ", ", b, ", ", sums, " : ", sums.type)
                 : out.binary("arith.addi", sums, out.binary("arith.muli", a, b));
    }
  }
  return sums;
}

}  // namespace

MlirValue writeDot(MlirWriter& out, MlirValue sums, Values words, DType left,
                   const Target& target) {
  const Extension extension = target.nativeExtension();
  const bool wide = target.isa == Isa::Avx512;
  if (sums.type.lanes == Target::of(target.isa).lanes(DType::I32)) {
    if (left == DType::BF16 && extension == Extension::BF16) return dotBF16OnX86(out, sums, words);
    if (left == DType::U8 && target.isa != Isa::Neon) {
      if (extension == Extension::Int8) {
        return dotBytes(out, concat("x86.avx512.vpdpbusd.", wide ? 512 : 256), sums, words);
      }
      if (words.size() == 4) return dotBytesOnX86(out, sums, words, wide);
    }
    if (left == DType::I8 && target.isa == Isa::Neon) {
      if (extension == Extension::Int8) return dotBytes(out, "aarch64.neon.sdot", sums, words);
      if (words.size() == 4) return dotBytesOnNeon(out, sums, words);
    }
  }
  return dotByShifts(out, sums, words, left);
}

}  // namespace ferrule::codegen
