// Checks a manifest once, so that loading and running need not doubt an index or a size.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "runtime/model/manifest.h"

namespace ferrule::runtime {

/// Throws Failure if the manifest is past a limit or contradicts itself.
void verifyManifest(const Manifest& manifest);

/// Checks programs against a verified manifest, which must outlive this.
class ProgramVerifier {
 public:
  explicit ProgramVerifier(const Manifest& manifest);

  /// Throws Failure unless the file has all that the program needs, and the variant describes it.
  void verify(const Variant& variant, const Program& program) const;

 private:
  void verifyConstants(const Program& program) const;

  const Manifest& manifest_;
  std::map<std::string_view, const StoredTensor*> weights_;
  std::map<std::string_view, uint64_t> packedBytes_;
};

[[noreturn]] void failDamagedFile(std::string_view cause);
void checkLimit(uint64_t count, uint64_t limit, std::string_view what);

}  // namespace ferrule::runtime
