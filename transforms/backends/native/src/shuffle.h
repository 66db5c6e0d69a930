#pragma once

#include <nanobind/nanobind.h>

namespace feedline {

// Adds `shuffle`, which gives the order of NumPy's RandomState.shuffle several times sooner.
void add_shuffle(nanobind::module_& module);

}  // namespace feedline
