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
};

runtime::Program compile(Graph graph, const CompileOptions& options);
runtime::Program compile(std::string_view graphText, const CompileOptions& options);

}  // namespace ferrule
