#include "shuffle.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <random>
#include <stdexcept>

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline {
namespace {

constexpr size_t kSwapsAtOnce = 256;

// A seed sequence that gives a Mersenne Twister the state of a new RandomState.
struct SavedState {
  using result_type = uint32_t;
  const uint32_t* words;

  template <typename Iterator>
  void generate(Iterator first, Iterator end) const {
    std::copy(words, words + (end - first), first);
  }
};

// Fisher and Yates's shuffle. In a long array each swap misses the cache, so the places are drawn ahead.
void shuffle(nb::ndarray<int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> array,
             nb::ndarray<const uint32_t, nb::shape<624>, nb::c_contig, nb::device::cpu> state) {
  if (array.size() >> 31) throw std::invalid_argument("expected fewer than 2**31 values");
  const nb::gil_scoped_release unlocked;
  SavedState saved{state.data()};
  std::mt19937 generator(saved);
  int32_t* values = array.data();
  for (uint32_t last = std::max<size_t>(array.size(), 1) - 1; last > 0;) {
    const uint32_t top = last;
    uint32_t places[kSwapsAtOnce];
    while (last > 0 && top - last < kSwapsAtOnce) {
      const uint32_t place = generator() & (~0u >> __builtin_clz(last));
      __builtin_prefetch(values + std::min(place, last));
      places[top - last] = place;
      last -= place <= last;  // A draw that is too large is made again.
    }
    for (uint32_t at = top; at > last; --at) std::swap(values[at], values[places[top - at]]);
  }
}

}  // namespace

void add_shuffle(nb::module_& module) { module.def("shuffle", shuffle, "array"_a.noconvert(), "state"_a); }

}  // namespace feedline
