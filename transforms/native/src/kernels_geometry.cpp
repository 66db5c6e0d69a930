// The native side of reference/geometry.py, padding.py and erasing.py.
#include <stdexcept>

#include "border.h"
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

Rect window_in(const double* p) { return {coordinate(p[0]), coordinate(p[1]), side(p[2]), side(p[3])}; }

Colour colour_in(const double* p) {
  const auto level = [](double value) { return uint8_t(value > 0 ? std::min(value, 255.0) : 0); };
  return {level(p[0]), level(p[1]), level(p[2])};
}

bool holds(const Canvas& canvas, Rect window) {
  return window.top >= 0 && window.left >= 0 && window.top + window.height <= canvas.height() &&
         window.left + window.width <= canvas.width();
}

template <size_t kChannels>
void copy_extended(Image in, Rect window, Border border, Image out) {
  const int begin = std::clamp(-window.left, 0, out.width);
  const int end = std::clamp(in.width - window.left, begin, out.width);
  const size_t in_stride = in.row_bytes(), out_stride = out.row_bytes();
  thread_local std::vector<int> columns;
  columns.resize(out.width);
  for (int x = 0; x < out.width; ++x) columns[x] = fold(window.left + x, in.width, border);
  const int* column = columns.data();
  for (int y = 0; y < out.height; ++y) {
    const uint8_t* from = in.data + fold(window.top + y, in.height, border) * in_stride;
    uint8_t* to = out.data + y * out_stride;
    const auto copy = [&](int x, int count) {
      std::memcpy(to + x * kChannels, from + column[x] * kChannels, count * kChannels);
    };
    for (int x = 0; x < begin; ++x) copy(x, 1);
    if (begin < end) copy(begin, end - begin);
    for (int x = end; x < out.width; ++x) copy(x, 1);
  }
}

const Kernel crop("crop", 4, [](Canvas& canvas, const double* p) { canvas.crop(window_in(p)); });

const Kernel crop_padded("crop_padded", 8, [](Canvas& canvas, const double* p) {
  const Rect window = window_in(p);
  const Border border = Border(int(p[4]));
  if (border == Border::kConstant || holds(canvas, window)) return canvas.crop(window, colour_in(p + 5));
  const Image in = canvas.result(), out = canvas.blank(window.height, window.width, in.channels);
  (in.channels == 3 ? copy_extended<3> : copy_extended<1>)(in, window, border, out);
  canvas.adopt(out);
});

const Kernel erase("erase", 7, [](Canvas& canvas, const double* p) {
  const Rect patch = {coordinate(p[0]), coordinate(p[1]), coordinate(p[2], 0), coordinate(p[3], 0)};
  if (!holds(canvas, patch)) throw std::invalid_argument("the patch to erase lies outside the image");
  const Image image = canvas.pixels();
  const Colour fill = colour_in(p + 4);
  for (int y = patch.top; y < patch.top + patch.height; ++y)
    fill_pixels(image.row(y) + size_t(patch.left) * image.channels, patch.width, image.channels, fill);
});

const Kernel resize("resize", 4, [](Canvas& canvas, const double* p) {
  canvas.resize({side(p[0]), side(p[1]), filter_numbered(p[2]), p[3] != 0});
});

const Kernel resize_window("resize_window", 7, [](Canvas& canvas, const double* p) {
  const Filter filter = filter_numbered(p[2]);
  const int height = side(p[0]), width = side(p[1]);
  canvas.resize({height, width, filter, false, span_in(filter, p[3], p[5], canvas.height(), height),
                 span_in(filter, p[4], p[6], canvas.width(), width)});
});

const Kernel resize_from_corner("resize_from_corner", 2, [](Canvas& canvas, const double* p) {
  canvas.resize({side(p[0]), side(p[1]), Filter::kCorner, false});
});

const Kernel upend("upend", 0, [](Canvas& canvas, const double*) {
  const Image in = canvas.result(), out = canvas.blank(in.height, in.width, in.channels);
  for (int y = 0; y < in.height; ++y) std::memcpy(out.row(y), in.row(in.height - 1 - y), in.row_bytes());
  canvas.adopt(out);
});

const Kernel mirror("mirror", 0, [](Canvas& canvas, const double*) { canvas.mirror(); });

}  // namespace
}  // namespace feedline
