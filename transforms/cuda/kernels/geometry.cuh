// The CUDA side of reference/geometry.py, padding.py and blur.py.
enum Border { kConstant, kEdge, kReflect, kSymmetric };
enum Filter { kNearest, kBilinear, kBicubic, kCorner };

// The row or column that shows at `index` of an axis that `border` extends without end.
__device__ inline int fold(int index, int size, int border) {
  if (index >= 0 && index < size) return index;
  if (border <= kEdge || size == 1) return clamped(index, 0, size - 1);
  const int repeats_edge = border == kSymmetric, period = 2 * (size - 1 + repeats_edge);
  const int phase = (index % period + period) % period;
  return phase < size ? phase : period - repeats_edge - phase;
}

// p: top, left, border, three levels of fill.
__device__ inline void copy_window(const Pass& pass) {
  const int top = int(pass.p[0]), left = int(pass.p[1]), border = int(pass.p[2]);
  each_pixel(pass, [&](int y, int x) {
    const int row = fold(top + y, int(pass.height), border), column = fold(left + x, int(pass.width), border);
    const bool is_fill = border == kConstant && (row != top + y || column != left + x);
    for (int c = 0; c < pass.channels; ++c)
      *pass.out.at(y, x, c) = is_fill ? to_level(float(pass.p[3 + c])) : *pass.in.at(row, column, c);
  });
}

// Pillow's: with more, a sum of 8-bit pixels could overflow 32 bits.
constexpr int kWeightBits = 22;

__device__ inline double response(int filter, double distance) {
  const double x = fabs(distance);
  if (filter == kBilinear) return x < 1 ? 1 - x : 0;
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// Writes the first input of `output`, how many it has, and their weights.
__device__ inline void find_taps(int* taps, int output, int old_size, int new_size, int filter) {
  const double scale = double(old_size) / new_size;
  if (filter == kNearest || filter == kCorner) {
    // Summed step by step: on a tie, the rounding error picks the pixel that Pillow picks.
    double centre = scale / 2;
    for (int step = 0; filter == kNearest && step < output; ++step) centre += scale;
    taps[0] = clamped(filter == kCorner ? int(float(output) * float(scale)) : int(centre), 0, old_size - 1);
    taps[1] = 1;
    taps[2] = 1 << kWeightBits;
    return;
  }
  const double stretch = scale > 1 ? scale : 1, squeeze = 1 / stretch;
  const double reach = stretch * (filter == kBicubic ? 2 : 1), centre = (output + 0.5) * scale;
  const int first = clamped(int(centre - reach + 0.5), 0, old_size);
  const int count = clamped(int(centre + reach + 0.5), 0, old_size) - first;
  double total = 0;
  for (int tap = 0; tap < count; ++tap) total += response(filter, (first + tap - centre + 0.5) * squeeze);
  for (int tap = 0; tap < count; ++tap) {
    const double weight = response(filter, (first + tap - centre + 0.5) * squeeze) / total;
    taps[2 + tap] = int(weight * (1 << kWeightBits) + (weight < 0 ? -0.5 : 0.5));
  }
  taps[0] = first;
  taps[1] = count;
}

// One axis of a resize. p: whether it is the vertical one, its new size, the filter, ints for each output.
__device__ inline void resample(const Pass& pass) {
  const bool vertical = pass.p[0] != 0;
  const int first = int(vertical ? pass.top : pass.left), old_size = int(vertical ? pass.height : pass.width);
  const i64 pitch = i64(pass.p[3]), step = vertical ? pass.in.down : pass.in.across;
  int* const table = (int*)pass.work;
  each_index(int(vertical ? pass.rows : pass.columns), [&](int index) {
    find_taps(table + index * pitch, first + index, old_size, int(pass.p[1]), int(pass.p[2]));
  });
  __syncthreads();
  each_pixel(pass, [&](int y, int x) {
    const int* taps = table + ((vertical ? y : x) - first) * pitch;
    for (int c = 0; c < pass.channels; ++c) {
      const u8* in = vertical ? pass.in.at(taps[0], x, c) : pass.in.at(y, taps[0], c);
      int sum = 1 << (kWeightBits - 1);
      for (int tap = 0; tap < taps[1]; ++tap) sum += in[tap * step] * taps[2 + tap];
      *pass.out.at(y, x, c) = u8(clamped(sum >> kWeightBits, 0, 255));
    }
  });
}

__device__ inline void find_gaussian(float* weights, int size, double sigma) {
  const auto height = [=](int tap) {
    return exp(-0.5 * ((tap - size / 2) / sigma) * ((tap - size / 2) / sigma));
  };
  each_index(size, [&](int tap) {
    double total = 0;
    for (int other = 0; other < size; ++other) total += height(other);
    weights[tap] = float(height(tap) / total);
  });
}

// p: the window's width and height, sigma. `work` holds both sets of weights and then an image of floats.
__device__ inline void blur(const Pass& pass) {
  const int wide = int(pass.p[0]), tall = int(pass.p[1]), height = int(pass.height), width = int(pass.width);
  float *const across = (float*)pass.work, *const down = across + wide, *const half = down + tall;
  const auto place = [&](int y, int x, int c) { return (i64(y) * width + x) * pass.channels + c; };
  find_gaussian(across, wide, pass.p[2]);
  find_gaussian(down, tall, pass.p[2]);
  __syncthreads();
  each_pixel(pass, [&](int y, int x) {
    for (int c = 0; c < pass.channels; ++c) {
      float sum = 0;
      for (int tap = 0; tap < tall; ++tap)
        sum += down[tap] * *pass.in.at(fold(y + tap - tall / 2, height, kReflect), x, c);
      half[place(y, x, c)] = sum;
    }
  });
  __syncthreads();
  each_pixel(pass, [&](int y, int x) {
    for (int c = 0; c < pass.channels; ++c) {
      float sum = 0;
      for (int tap = 0; tap < wide; ++tap)
        sum += across[tap] * half[place(y, fold(x + tap - wide / 2, width, kReflect), c)];
      *pass.out.at(y, x, c) = to_level(rintf(sum));
    }
  });
}
