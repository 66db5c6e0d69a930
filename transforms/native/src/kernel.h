// Kernels register themselves, under the name of their reference function, from any file here.
#pragma once

#include <map>
#include <string>

#include "canvas.h"

namespace feedline {

struct Kernel {
  using Run = void (*)(Canvas& canvas, const double* parameters);

  Kernel(const char* name, size_t parameter_count, Run run) : parameter_count(parameter_count), run(run) {
    registry()[name] = this;
  }

  static std::map<std::string, const Kernel*>& registry() {
    static std::map<std::string, const Kernel*> kernels;
    return kernels;
  }

  size_t parameter_count;
  Run run;
};

}  // namespace feedline
