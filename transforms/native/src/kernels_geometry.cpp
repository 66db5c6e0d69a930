// The native side of reference/geometry.py.
#include <stdexcept>

#include "kernel.h"

namespace feedline {
namespace {

// Keeps byte offsets within a row, and sums of coordinates, inside 32 bits.
constexpr double kLongestSide = 1 << 28;

int coordinate(double value, double least = -kLongestSide) {
  if (!(value >= least && value <= kLongestSide))
    throw std::invalid_argument("an image side is out of range");
  return int(value);
}

int side(double value) { return coordinate(value, 1); }

const Kernel crop("crop", 4, [](Canvas& canvas, const double* p) {
  canvas.crop({coordinate(p[0]), coordinate(p[1]), side(p[2]), side(p[3])});
});

const Kernel resize("resize", 4, [](Canvas& canvas, const double* p) {
  canvas.resize({side(p[0]), side(p[1]), Filter(int(p[2])), p[3] != 0});
});

const Kernel mirror("mirror", 0, [](Canvas& canvas, const double*) { canvas.mirror(); });

}  // namespace
}  // namespace feedline
