// Prints the best rate, in bytes per second, at which OpenMP's threads move arrays that are far
// larger than the caches: by reading them, or by reading two and writing a third.

#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { kArrayBytes = 256 << 20, kHugePageBytes = 2 << 20, kTrials = 6 };
enum { kWords = kArrayBytes / sizeof(uint64_t) };

int main(void) {
  const size_t bytes = (size_t)3 * kArrayBytes;
  uint64_t* a = aligned_alloc(kHugePageBytes, bytes);
  if (a == NULL) return 1;
  madvise(a, bytes, MADV_HUGEPAGE);
  uint64_t* b = a + kWords;
  uint64_t* c = b + kWords;
#pragma omp parallel for simd
  for (size_t i = 0; i < kWords; ++i) a[i] = b[i] = c[i] = i;

  double least = 1e9;
  volatile uint64_t sink = 0;
  for (int trial = 0; trial < 2 * kTrials; ++trial) {
    uint64_t sum = 0;
    const double start = omp_get_wtime();
    if (trial % 2 == 0) {
#pragma omp parallel for simd
      for (size_t i = 0; i < kWords; ++i) a[i] = b[i] + c[i];
    } else {
#pragma omp parallel for simd reduction(+ : sum)
      for (size_t i = 0; i < kWords; ++i) sum += a[i] + b[i] + c[i];
    }
    const double seconds = omp_get_wtime() - start;
    if (seconds < least) least = seconds;
    sink += sum;
  }
  printf("%.0f\n", (double)bytes / least);
  free(a);
  return 0;
}
