// The operator table: the one list of what Ferrule compiles. Each family's file adds its rows.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ops/call.h"

namespace ferrule::ops {

/// What a lowering returns, in the operator's order. Unused results at the end may be left out.
/// A result declared as a half type may be given in F32; the importer rounds it.
struct Results {
  // NOLINTBEGIN(google-explicit-constructor)
  Results(const Tensor& only) : tensors{only} {}
  Results(std::initializer_list<Tensor> all) : tensors(all) {}
  Results(std::vector<Tensor> all) : tensors(std::move(all)) {}
  // NOLINTEND(google-explicit-constructor)

  std::vector<Tensor> tensors;
};

using Lowering = std::function<Results(Call&)>;

class OperatorTable {
 public:
  using Rows = std::map<std::string, Lowering, std::less<>>;

  /// `names` are separated by spaces. "relu" is short for "aten.relu.default", "add.Tensor" for
  /// "aten.add.Tensor" and "prims.add" for "prims.add.default".
  void add(std::string_view names, const Lowering& lowering);
  const Rows& rows() const { return rows_; }

 private:
  Rows rows_;
};

const OperatorTable& operatorTable();

void addActivations(OperatorTable& table);
void addArithmetic(OperatorTable& table);
void addAssembly(OperatorTable& table);
void addAttention(OperatorTable& table);
void addBackward(OperatorTable& table);
void addBags(OperatorTable& table);
void addControl(OperatorTable& table);
void addConvolutions(OperatorTable& table);
void addFactories(OperatorTable& table);
void addFourier(OperatorTable& table);
void addGathers(OperatorTable& table);
void addLinearAlgebra(OperatorTable& table);
void addLogic(OperatorTable& table);
void addLosses(OperatorTable& table);
void addMatmuls(OperatorTable& table);
void addNormalizations(OperatorTable& table);
void addPools(OperatorTable& table);
void addRandom(OperatorTable& table);
void addReductions(OperatorTable& table);
void addResampling(OperatorTable& table);
void addSampling(OperatorTable& table);
void addScatters(OperatorTable& table);
void addSelections(OperatorTable& table);
void addSorts(OperatorTable& table);
void addSparse(OperatorTable& table);
void addSpecialFunctions(OperatorTable& table);
void addStatistics(OperatorTable& table);
void addUnaryMath(OperatorTable& table);
void addViews(OperatorTable& table);

}  // namespace ferrule::ops
