#include "ops/table.h"

#include <algorithm>
#include <sstream>

namespace ferrule::ops {

void OperatorTable::add(std::string_view names, const Lowering& lowering) {
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    if (!name.starts_with("prims.") && !name.starts_with("ferrule.")) name.insert(0, "aten.");
    if (std::ranges::count(name, '.') == 1) name += ".default";
    FERRULE_CHECK(rows_.emplace(name, lowering).second, name, " is in the table twice");
  }
}

const OperatorTable& operatorTable() {
  static const OperatorTable table = [] {
    OperatorTable all;
    for (const auto addFamily :
         {addActivations,    addArithmetic,    addAssembly,     addAttention,  addBackward,
          addBags,           addControl,       addConvolutions, addFactories,  addFourier,
          addGathers,        addLinearAlgebra, addLogic,        addLosses,     addMatmuls,
          addNormalizations, addPools,         addRandom,       addReductions, addResampling,
          addSampling,       addScatters,      addSelections,   addSorts,      addSpecialFunctions,
          addStatistics,     addUnaryMath,     addViews,        addSparse}) {
      addFamily(all);
    }
    return all;
  }();
  return table;
}

}  // namespace ferrule::ops
