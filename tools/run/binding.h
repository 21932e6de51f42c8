// Matches the tensors that the command line names with a model's inputs, weights and state.
#pragma once

#include <string>
#include <vector>

#include "array.h"
#include "ferrule/runtime.hpp"

namespace ferrule::tool {

/// One array for each input, under its name and in memory of its own.
std::vector<Array> gatherInputs(const Model& model, const std::vector<std::string>& operands);

/// Binds each missing weight from the first file that has it. The files may hold other tensors.
void bindWeights(Model& model, const std::vector<std::string>& paths);

/// The file must have all of the state.
void loadState(const Model& model, Runner& runner, const std::string& path);

}  // namespace ferrule::tool
