#include "ops/promotion.h"

namespace ferrule::ops {
namespace {

int kind(DType dtype) {
  if (isFloat(dtype)) return 2;
  return isInteger(dtype) ? 1 : 0;
}

DType promoteWithinKind(DType a, DType b) {
  if (a == b) return a;
  if (byteSize(a) != byteSize(b)) return byteSize(a) > byteSize(b) ? a : b;
  // Neither holds the other: the two half types, or the two bytes.
  return isFloat(a) ? DType::F32 : DType::I16;
}

}  // namespace

DType promote(Promotable a, Promotable b) {
  if (kind(a.dtype) != kind(b.dtype)) return kind(a.dtype) > kind(b.dtype) ? a.dtype : b.dtype;
  if (a.priority != b.priority) return a.priority > b.priority ? a.dtype : b.dtype;
  return promoteWithinKind(a.dtype, b.dtype);
}

}  // namespace ferrule::ops
