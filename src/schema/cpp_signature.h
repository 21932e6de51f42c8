// The C++ signature that torch's dispatcher expects of an operator's kernels.
#pragma once

#include <string>

#include "schema/schema.h"

namespace ferrule::schema {

/// What native_functions.yaml says beside the schema.
struct CppStyle {
  /// `use_const_ref_for_mutable_tensors`
  bool constMutableTensors = false;
  /// `structured` or `structured_delegate`: lists of tensors are ITensorListRef.
  bool structured = false;
};

std::string cppArgumentType(const Argument& argument, CppStyle style = {});

/// One type for all the results.
std::string cppResultType(const Schema& schema, CppStyle style = {});

/// As RegistrationDeclarations.h spells it, without the semicolon.
std::string cppSignature(const Schema& schema, CppStyle style = {});

}  // namespace ferrule::schema
