// The weights of OpenCV's resize and of the blur, for the CUDA back end. `WeightTable` in taps.h does the
// same for Pillow's resize, and says why.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "opencv_taps.h"

namespace feedline {

struct OpenCvWeightTable {
  // Method, old size, new size, first output, number of outputs, and the other axis's old and new size.
  static constexpr size_t kParameters = 7;

  // A record for each output: its first input, the weight that stands for 1, and its weights. Inputs may
  // lie beyond the edge, where the edge repeats. The records of one axis are equally long.
  std::vector<int32_t> records;
  std::vector<int64_t> starts = {0};  // Of each axis's records, and then the end.

  void add_axis(const double* parameters);

 private:
  OpenCvTaps taps_;
};

// From the centre outwards. It is in kernels_blur.cpp.
std::vector<float> gaussian_weights(double size, double sigma);

struct BlurWeightTable {
  static constexpr size_t kParameters = 2;  // The window's size, and sigma.

  std::vector<float> records;  // What `gaussian_weights` gives for each axis.
  std::vector<int64_t> starts = {0};

  void add_axis(const double* parameters);
};

}  // namespace feedline
