// The CUDA side of reference/opencv_resize.py and gluon_colour.py.
enum Method { kOpenCvNearest, kOpenCvBilinear, kOpenCvBicubic, kOpenCvArea, kOpenCvLanczos };
enum Change { kGluonBrightness, kGluonContrast, kGluonSaturation, kGluonHue };

// On uint8, OpenCV's weights are whole multiples of one part in this.
constexpr int kOpenCvUnit = 2048;

__device__ inline double sinc(double x) {
  const double angle = x * 3.141592653589793;
  return x == 0 ? 1 : sin(angle) / angle;
}

__device__ inline double opencv_response(int method, double x) {
  if (method == kOpenCvLanczos) return sinc(x) * sinc(x / 4);
  if (method != kOpenCvBicubic) return float(1 - x);
  return x <= 1 ? (1.25 * x - 2.25) * x * x + 1 : ((-0.75 * x + 3.75) * x - 6) * x + 3;
}

// Writes the first input of `output`, which may lie beyond the edge, and then `count` whole weights.
__device__ inline void find_opencv_taps(int* taps, int count, int output, int old_size, int new_size,
                                        int method) {
  const double scale = 1 / (double(new_size) / old_size);  // Not old / new, which can round the other way.
  const float centre = float((output + 0.5) * scale - 0.5);
  int first = int(floorf(centre));
  float past = centre - first;
  if (method == kOpenCvNearest || method == kOpenCvArea) {
    first = int(output * scale);
    past = float(fmax(output + 1 - (first + 1) * (double(new_size) / old_size), 0.0));
    past = method == kOpenCvNearest ? 0 : past - floorf(past);
  }
  const auto weight = [=](int tap) {
    return opencv_response(method, fabs(tap + 1 - count / 2 - double(past)));
  };
  double total = 0;
  for (int tap = 0; tap < count; ++tap) total += weight(tap);
  for (int tap = 0; tap < count; ++tap)
    taps[1 + tap] = int(rint(weight(tap) / (method == kOpenCvLanczos ? total : 1) * kOpenCvUnit));
  taps[0] = first + 1 - count / 2;
}

// The mean of the inputs under an output, each weighted by how much of it they make up.
__device__ inline u8 area_mean(const Pass& pass, i64 y, i64 x, int c) {
  const auto overlap = [](i64 input, i64 output, i64 old_size, i64 new_size) {
    return min((input + 1) * new_size, (output + 1) * old_size) - max(input * new_size, output * old_size);
  };
  const i64 height = i64(pass.p[0]), width = i64(pass.p[1]);
  i64 sum = 0;
  for (i64 row = y * pass.height / height; row * height < (y + 1) * pass.height; ++row)
    for (i64 column = x * pass.width / width; column * width < (x + 1) * pass.width; ++column)
      sum += overlap(row, y, pass.height, height) * overlap(column, x, pass.width, width) *
             *pass.in.at(int(row), int(column), c);
  return u8(rint(double(sum) / (pass.height * pass.width)));
}

// p: the resized height and width, the method, and the top and left of the part that is kept.
// `work` has nine ints for each row and column.
__device__ inline void opencv_resize(const Pass& pass) {
  const int old_height = int(pass.height), old_width = int(pass.width), height = int(pass.p[0]);
  const int width = int(pass.p[1]), top = int(pass.p[3]), left = int(pass.p[4]);
  const bool halves = int(pass.p[2]) == kOpenCvArea && old_height == 2 * height && old_width == 2 * width;
  const int method = halves ? int(kOpenCvBilinear) : int(pass.p[2]);
  if (method == kOpenCvArea && old_height >= height && old_width >= width)
    return each_pixel(pass, [&](int y, int x) {
      for (int c = 0; c < pass.channels; ++c) *pass.out.at(y, x, c) = area_mean(pass, top + y, left + x, c);
    });

  const int count = method == kOpenCvLanczos ? 8 : method == kOpenCvBicubic ? 4 : 2;
  int *const rows = (int*)pass.work, *const columns = rows + 9 * pass.rows;
  each_index(int(pass.rows),
             [&](int y) { find_opencv_taps(rows + 9 * y, count, top + y, old_height, height, method); });
  each_index(int(pass.columns),
             [&](int x) { find_opencv_taps(columns + 9 * x, count, left + x, old_width, width, method); });
  __syncthreads();
  each_pixel(pass, [&](int y, int x) {
    const int *down = rows + 9 * y, *across = columns + 9 * x;
    for (int c = 0; c < pass.channels; ++c) {
      i64 sum = 0;
      for (int dy = 0; dy < count; ++dy) {
        const int row = clamped(down[0] + dy, 0, old_height - 1);
        i64 narrow = 0;
        for (int dx = 0; dx < count; ++dx)
          narrow += across[1 + dx] * *pass.in.at(row, clamped(across[0] + dx, 0, old_width - 1), c);
        sum += count == 2 ? (narrow >> 4) * down[1 + dy] >> 16 : narrow * down[1 + dy];
      }
      const float level =
          count == 2 ? float((sum + 2) >> 2) : float(rint(double(sum) / kOpenCvUnit / kOpenCvUnit));
      *pass.out.at(y, x, c) = to_level(level);
    }
  });
}

// Through HLS and back, rounding as Gluon does, since truncation shows it.
__device__ inline void gluon_turn_hue(const Pass& pass, int y, int x, float turns) {
  const float r = *pass.in.at(y, x, 0) / 255.f, g = *pass.in.at(y, x, 1) / 255.f,
              b = *pass.in.at(y, x, 2) / 255.f;
  const float most = fmaxf(r, fmaxf(g, b)), least = fminf(r, fminf(g, b));
  const float spread = most - least, light = (most + least) / 2, slope = 60 / (spread > 0 ? spread : 1);
  const float saturation = spread > 0 ? spread / (light < 0.5f ? most + least : 2 - most - least) : 0;
  const float degrees = most == r   ? (g - b) * slope
                        : most == g ? (b - r) * slope + 120
                                    : (r - g) * slope + 240;
  float sixths = ((degrees < 0 ? degrees + 360 : degrees) + turns * 360) * (1.f / 60);
  sixths -= 6 * floorf(sixths / 6);
  const float along = sixths - floorf(sixths);
  const float high = light <= 0.5f ? light * (1 + saturation) : light + saturation - light * saturation;
  const float low = 2 * light - high;
  for (int c = 0; c < 3; ++c) {
    const int sector = (int(floorf(sixths)) + 12 - 2 * c) % 6;  // Green and blue lag behind red.
    const float value = sector % 5 == 0   ? high
                        : sector % 3 == 1 ? low + (high - low) * (sector == 1 ? 1 - along : along)
                                          : low;
    *pass.out.at(y, x, c) = to_level(value * 255);
  }
}

// p: the change, its amount.
__device__ inline void gluon_adjust(const Pass& pass, Shared& shared) {
  const int change = int(pass.p[0]);
  const float factor = float(pass.p[1]), weights[3] = {0.299f, 0.587f, 0.114f};
  double mean = 0;
  if (change == kGluonContrast) {
    count_levels(pass, shared, false, false);
    for (int c = 0; c < pass.channels; ++c)
      mean += double(sum_of_levels(shared.counts[c])) / (pass.height * pass.width) *
              (pass.channels == 1 ? 1 : weights[c]);
  }
  each_pixel(pass, [&](int y, int x) {
    if (change == kGluonHue && pass.channels == 3) return gluon_turn_hue(pass, y, x, factor);
    const auto level = [&](int c) { return float(*pass.in.at(y, x, c % int(pass.channels))); };
    // About green and as a step from the pixel, so that a grey pixel stays exactly as it is.
    const float grey = level(1) + ((level(0) - level(1)) * weights[0] + (level(2) - level(1)) * weights[2]);
    for (int c = 0; c < pass.channels; ++c)
      *pass.out.at(y, x, c) =
          to_level(change <= kGluonContrast ? level(c) * factor + (1 - factor) * float(mean)
                                            : level(c) + (grey - level(c)) * (1 - factor));
  });
}

// p: what to add to each channel. A grey image is left alone.
__device__ inline void gluon_add(const Pass& pass) {
  each_pixel(pass, [&](int y, int x) {
    for (int c = 0; c < pass.channels; ++c)
      *pass.out.at(y, x, c) = to_level(*pass.in.at(y, x, c) + (pass.channels == 1 ? 0 : float(pass.p[c])));
  });
}
