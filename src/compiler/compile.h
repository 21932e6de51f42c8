// The whole pipeline, from graph text to a program.
#pragma once

#include <string>
#include <string_view>

#include "codegen/cpu/codegen.h"
#include "graph/graph.h"
#include "runtime/program.h"

namespace ferrule {

struct CompileOptions {
  codegen::CpuOptions cpu;
  /// If not empty, a folder that receives the text of each IR.
  std::string dumpFolder = {};
  /// What tuning has picked, as `kernel::Choices` reads it.
  std::string choices = {};
};

Graph importFor(std::string_view graphText, const Target& target);

runtime::Program compile(Graph graph, const CompileOptions& options);
runtime::Program compile(std::string_view graphText, const CompileOptions& options);

/// What tuning could pick next, as `kernel::Choices::offered` writes it. No code is generated.
std::string offerChoices(Graph graph, const CompileOptions& options);

}  // namespace ferrule
