// The functions of OpenCL 1.2 that the runtime calls, from the system's loader of drivers.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "runtime/gpu/driver.h"

namespace ferrule::runtime::gpu {

struct OpenCl {
  Driver library{
      {"libOpenCL.so.1", "libOpenCL.so"},
      "the target 'opencl' needs an OpenCL driver",
      "install the GPU vendor's driver and ocl-icd-libopencl1, or pocl-opencl-icd to run "
      "on the CPU"};

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FERRULE_LOAD(name) decltype(&cl##name) name = library["cl" #name]
  FERRULE_LOAD(GetPlatformIDs);
  FERRULE_LOAD(GetDeviceIDs);
  FERRULE_LOAD(GetDeviceInfo);
  FERRULE_LOAD(CreateContext);
  FERRULE_LOAD(ReleaseContext);
  FERRULE_LOAD(CreateCommandQueue);
  FERRULE_LOAD(CreateBuffer);
  FERRULE_LOAD(ReleaseMemObject);
  FERRULE_LOAD(EnqueueWriteBuffer);
  FERRULE_LOAD(EnqueueFillBuffer);
  FERRULE_LOAD(EnqueueReadBuffer);
  FERRULE_LOAD(EnqueueCopyBuffer);
  FERRULE_LOAD(CreateProgramWithSource);
  FERRULE_LOAD(BuildProgram);
  FERRULE_LOAD(GetProgramBuildInfo);
  FERRULE_LOAD(ReleaseProgram);
  FERRULE_LOAD(CreateKernel);
  FERRULE_LOAD(ReleaseKernel);
  FERRULE_LOAD(SetKernelArg);
  FERRULE_LOAD(EnqueueNDRangeKernel);
  FERRULE_LOAD(Flush);
  FERRULE_LOAD(Finish);
#undef FERRULE_LOAD
};

}  // namespace ferrule::runtime::gpu
