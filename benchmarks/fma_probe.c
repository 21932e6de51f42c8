// Prints the best rate of float32 fused multiply-adds, in FLOP/s, that OpenMP's threads reach.
// With an argument it makes a few trials, and prints their mean rate.

#include <omp.h>
#include <stdio.h>

// Enough independent chains to fill every pipeline, and few enough to stay in registers.
#if defined(__AVX512F__)
enum { kLanes = 16, kChains = 24 };
#elif defined(__AVX__)
enum { kLanes = 8, kChains = 12 };
#elif defined(__aarch64__)
enum { kLanes = 4, kChains = 24 };
#else
enum { kLanes = 4, kChains = 12 };
#endif
enum { kSteps = 4000000, kTrials = 40, kFewTrials = 4 };

typedef float Vector __attribute__((vector_size(kLanes * sizeof(float))));

static void multiplyAndAdd(void) {
  volatile float opaque = 0.5F;
  const Vector factor = (Vector){0} + opaque;
  Vector chains[kChains];
#pragma GCC unroll 24
  for (int chain = 0; chain < kChains; ++chain) chains[chain] = factor + opaque;
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) chains[chain] = chains[chain] * factor + factor;
  }
  Vector sum = {0};
#pragma GCC unroll 24
  for (int chain = 0; chain < kChains; ++chain) sum += chains[chain];
  for (int lane = 0; lane < kLanes; ++lane) opaque = sum[lane];
}

int main(int count, char** arguments) {
  (void)arguments;
  double best = 0;
  double mean = 0;
  // The first of the few starts the threads, and does not count.
  for (int trial = 0; trial < (count > 1 ? 1 + kFewTrials : kTrials); ++trial) {
    int threads = 0;
    const double start = omp_get_wtime();
#pragma omp parallel reduction(+ : threads)
    {
      multiplyAndAdd();
      threads = 1;
    }
    const double rate = 2.0 * kLanes * kChains * kSteps * threads / (omp_get_wtime() - start);
    if (rate > best) best = rate;
    if (trial > 0) mean += rate / kFewTrials;
  }
  printf("%.0f\n", count > 1 ? mean : best);
  return 0;
}
