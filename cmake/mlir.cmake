# Defines `ferrule_mlir`: the headers and static archives of MLIR and LLVM. Their own CMake targets
# are not used, because on Debian those link the shared libLLVM.

set(ferrule_llvm_version 22)
string(CONCAT ferrule_mlir_remedy
  "On Debian or Ubuntu, install it with:\n"
  "  sudo apt-get install libmlir-${ferrule_llvm_version}-dev llvm-${ferrule_llvm_version}-dev "
  "lld-${ferrule_llvm_version} zlib1g-dev libzstd-dev\n"
  "For another installation, set FERRULE_LLVM_CONFIG to its llvm-config.")

find_program(FERRULE_LLVM_CONFIG
  NAMES llvm-config-${ferrule_llvm_version} llvm-config
  HINTS /usr/lib/llvm-${ferrule_llvm_version}/bin
  DOC "The llvm-config of an LLVM ${ferrule_llvm_version} that includes MLIR")

function(ferrule_stop_for_missing what)
  # Forget the program, so that the next run finds what was installed in between.
  unset(FERRULE_LLVM_CONFIG CACHE)
  message(FATAL_ERROR "Ferrule needs ${what}, which was not found. ${ferrule_mlir_remedy}")
endfunction()

function(ferrule_ask_llvm_config result)
  execute_process(COMMAND "${FERRULE_LLVM_CONFIG}" ${ARGN}
    OUTPUT_VARIABLE answer RESULT_VARIABLE status OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT status EQUAL 0)
    ferrule_stop_for_missing("MLIR ${ferrule_llvm_version} with LLVM's static libraries")
  endif()
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()

function(ferrule_define_mlir_target)
  ferrule_ask_llvm_config(version --version)
  ferrule_ask_llvm_config(include_dir --includedir)
  ferrule_ask_llvm_config(library_dir --libdir)
  if(NOT version MATCHES "^${ferrule_llvm_version}\\."
     OR NOT EXISTS "${include_dir}/mlir/IR/MLIRContext.h"
     OR NOT EXISTS "${library_dir}/libMLIRIR.a")
    ferrule_stop_for_missing("MLIR ${ferrule_llvm_version}")
  endif()

  # The linker takes only the members that are used, so naming too many archives costs little.
  file(GLOB archives "${library_dir}/libMLIR*.a")
  list(FILTER archives EXCLUDE REGEX "libMLIR[^/]*(CAPI|Test|Lsp|Main|SPIRV|Tosa)[^/]*$")
  ferrule_ask_llvm_config(names --link-static --libnames x86codegen aarch64codegen passes)
  separate_arguments(names)
  list(TRANSFORM names PREPEND "${library_dir}/")
  list(APPEND archives ${names})

  # LLVM's support library refers to these, although Ferrule compresses nothing.
  ferrule_ask_llvm_config(system_libraries --link-static --system-libs)
  foreach(name z zstd)
    if(system_libraries MATCHES "(-l|/lib)${name}( |\\.|$)")
      find_library(FERRULE_STATIC_${name} lib${name}.a)
      if(NOT FERRULE_STATIC_${name})
        ferrule_stop_for_missing("the static library lib${name}.a")
      endif()
      list(APPEND archives "${FERRULE_STATIC_${name}}")
    endif()
  endforeach()

  add_library(ferrule_mlir INTERFACE)
  target_include_directories(ferrule_mlir SYSTEM INTERFACE "${include_dir}")
  list(JOIN archives "," group)
  target_link_libraries(ferrule_mlir INTERFACE "$<LINK_GROUP:RESCAN,${group}>")
endfunction()

ferrule_define_mlir_target()
