#include "runtime/gpu/code.h"

#include "runtime/encoding.h"
#include "runtime/verify.h"

namespace ferrule::runtime::gpu {

void fields(auto& io, Is<Code::Kernel> auto& x) { io(x.name, x.threads, x.localBytes); }
void fields(auto& io, Is<Code> auto& x) { io(x.kernels, x.needsFloat64, x.forms); }

std::vector<uint8_t> encode(const Code& code) {
  Writer writer;
  writer(code);
  return std::move(writer.bytes);
}

Code decode(std::span<const uint8_t> bytes) {
  Reader reader{bytes, failDamaged};
  Code code;
  reader(code);
  if (!reader.rest.empty() || code.forms.empty()) failDamaged("its code for a GPU is malformed");
  return code;
}

}  // namespace ferrule::runtime::gpu
