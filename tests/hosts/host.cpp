// Uses runtime.hpp on the model of test_hosts.py, and prints what it sees.
#include <cstdio>
#include <ferrule/runtime.hpp>

namespace {

void print(const char* label, const ferrule::Tensor& tensor) {
  std::printf("%s:", label);
  for (const float value : tensor.values<float>()) std::printf(" %g", value);
  std::printf("\n");
}

template <typename Body>
void printFailure(const char* label, const Body& body) {
  try {
    body();
  } catch (const ferrule::Error& error) {
    std::printf("%s: %d %s\n", label, error.status(), error.what());
  }
}

}  // namespace

int main(int, char** argv) {
  std::printf("abi: %d\n", _GLIBCXX_USE_CXX11_ABI);
  printFailure("absent", [&] { ferrule::Model(std::string(argv[1]) + ".absent"); });
  printFailure("damaged", [] { ferrule::Model::fromBytes("not a model", 11); });

  ferrule::Runner runner(ferrule::Model(argv[1]), 2);
  const std::vector<float> x = {1, 2, 3, 4, 5, 6};
  std::vector<float> sums = {0, 0};
  const ferrule::View written(sums.data(), {2});

  const std::vector<ferrule::Tensor> first = runner.run({{x.data(), {2, 3}}, written});
  print("first", first[0]);
  print("strided", runner.run({{x.data(), {2, 3}, {1, 2}}, written})[0]);
  std::printf("written: %g %g\n", sums[0], sums[1]);
  print("state", runner.state(0));
  runner.resetState();
  print("reset", runner.state(0));

  printFailure("rank", [&] { runner.run({{x.data(), {6}}, written}); });
  printFailure("const", [&] { runner.run({{x.data(), {2, 3}}, {x.data(), {2}}}); });
  printFailure("dtype", [&] { first[0].data<double>(); });
}
