// The CUDA side of reference/colour.py and tensor_colour.py. `torch` says whose rounding to follow.
enum Adjustment {
  kBrightness,
  kContrast,
  kSaturation,
  kHue,
  kSharpness,
  kPosterize,
  kSolarize,
  kAutocontrast,
  kEqualize,
};

__device__ inline int luma(const Pass& pass, int y, int x, bool torch) {
  if (pass.channels == 1) return *pass.in.at(y, x);
  const int r = *pass.in.at(y, x, 0), g = *pass.in.at(y, x, 1), b = *pass.in.at(y, x, 2);
  if (torch) return int(fmaf(float(b), 0.114f, fmaf(float(g), 0.587f, r * 0.2989f)));
  return (r * 19595 + g * 38470 + b * 7471 + 32768) >> 16;
}

__device__ inline u8 blend(float value, float base, double factor, bool torch) {
  const float weight = float(factor);
  return to_level(torch ? fmaf(base, float(1 - factor), value * weight) : base + weight * (value - base));
}

// p: the channels to make.
__device__ inline void make_grey(const Pass& pass, bool torch) {
  each_pixel(pass, [&](int y, int x) {
    const int level = luma(pass, y, x, torch);
    for (int c = 0; c < int(pass.p[0]); ++c) *pass.out.at(y, x, c) = u8(level);
  });
}

// A colour with its channels sorted, and the side of the colour hexagon that says which was which.
struct Ranked {
  int high, middle, low, side;
};

// The hues that Pillow, when they are whole numbers, computes a hair too low and truncates to one less.
__device__ inline bool falls_short(int hue) {
  return (hue >= 1 && hue <= 31) || (hue >= 88 && hue <= 104 && hue % 4 == 0) ||
         (hue >= 129 && hue <= 209 && hue % 4 == 1) || (hue >= 131 && hue <= 147 && hue % 4 == 3) ||
         hue == 176 || hue == 184;
}

// Pillow goes through bytes of hue and saturation. These exact fractions equal its floating point.
__device__ inline Ranked turn_as_pillow(Ranked in, double turn) {
  const int chroma = in.high - in.low;
  const int place = 85 * (in.side * chroma + (in.side % 2 ? in.high - in.middle : in.middle - in.low));
  const int hue = place / (2 * chroma), saturation = chroma * 255 / in.high;
  const int turned = (hue + int(turn * 255) - (place % (2 * chroma) == 0 && falls_short(hue))) & 255;
  const int side = turned * 6 / 255, along = turned * 6 % 255, drop = side % 2 ? along : 255 - along;
  const int product = in.high * saturation;
  return {in.high, in.high - (product * drop + 32512) / 65025, in.high - (product + 127) / 255, side % 6};
}

__device__ inline Ranked turn_as_torch(Ranked in, float turn) {
  const float unit = float(1.0 / 255), high = in.high * unit, chroma = high - in.low * unit;
  const float saturation = chroma / high, gap = (high - in.middle * unit) / chroma;
  const float start = float((in.side + in.side % 2) % 6);
  float hue = (in.side % 2 ? start + gap - 1 : start + 1 - gap) * float(1.0 / 6) + 1;
  hue = hue - int(hue) + turn;
  hue = (hue - floorf(hue)) * 6;
  const int side = int(hue);
  const float fade = saturation * (hue - side), middle = side % 2 ? 1 - fade : fade + (1 - saturation);
  return {in.high, int(middle * high * 255.999f), int((1 - saturation) * high * 255.999f), side % 6};
}

__device__ inline void turn_hue(const Pass& pass, int y, int x, double turn, bool torch) {
  const int r = *pass.in.at(y, x, 0), g = *pass.in.at(y, x, 1), b = *pass.in.at(y, x, 2);
  const int high = max(r, max(g, b)), low = min(r, min(g, b));
  const int side = r == high ? (g < b ? 5 : 0) : g == high ? 2 - (b < r) : 4 - (r < g);
  Ranked colour = {high, r + g + b - high - low, low, side};
  if (high != low) colour = torch ? turn_as_torch(colour, float(turn)) : turn_as_pillow(colour, turn);
  for (int c = 0; c < 3; ++c) {
    const int from_own = (colour.side + 6 - 2 * c) % 6;  // Green and blue lag behind red.
    const int level = from_own % 5 == 0 ? colour.high : from_own % 3 == 1 ? colour.middle : colour.low;
    *pass.out.at(y, x, c) = u8(level);
  }
}

// Blends with a 3x3 mean in which the centre counts five times. The border stays as it is.
__device__ inline u8 sharpened(const Pass& pass, int y, int x, int c, double factor, bool torch) {
  const int value = *pass.in.at(y, x, c);
  if (y == 0 || x == 0 || y == pass.height - 1 || x == pass.width - 1) return u8(value);
  int sum = 4 * value + 6;
  for (int near = 0; near < 9; ++near) sum += *pass.in.at(y + near / 3 - 1, x + near % 3 - 1, c);
  const float smooth = float(sum / 13);
  if (torch) return to_level(fmaf(smooth - value, float(1 - factor), float(value)));
  return blend(float(value), smooth, factor, false);
}

// Leaves a histogram for each channel, of its own values or of the pixels' grey.
__device__ inline void count_levels(const Pass& pass, Shared& shared, bool of_grey, bool torch) {
  each_index(3 * 256, [&](int index) { shared.counts[index / 256][index % 256] = 0; });
  __syncthreads();
  each_pixel(pass, [&](int y, int x) {
    for (int c = 0; c < (of_grey ? 1 : pass.channels); ++c)
      atomicAdd(&shared.counts[c][of_grey ? luma(pass, y, x, torch) : *pass.in.at(y, x, c)], 1u);
  });
  __syncthreads();
}

__device__ inline u64 sum_of_levels(const unsigned* counts) {
  u64 sum = 0;
  for (int level = 0; level < 256; ++level) sum += u64(counts[level]) * level;
  return sum;
}

// For the adjustments that treat all of a channel's equal values alike.
__device__ inline u8 adjusted_level(int value, int adjustment, double amount, const unsigned* counts,
                                    i64 pixels, bool torch) {
  if (adjustment == kBrightness) return to_level(float(amount) * value);
  if (adjustment == kPosterize) return u8(value & (0xFF00 >> clamped(int(amount), 0, 8)));
  if (adjustment == kSolarize)
    return u8(value < (torch ? double(float(amount)) : amount) ? value : 255 - value);
  if (adjustment == kContrast) {
    const u64 sum = sum_of_levels(counts);
    const float mean = torch ? float(double(sum) / pixels) : float(int(double(sum) / pixels + 0.5));
    return blend(float(value), mean, amount, torch);
  }
  int low = 0, high = 255;
  while (!counts[low]) ++low;
  while (!counts[high]) --high;
  if (low == high) return u8(value);
  if (adjustment == kAutocontrast) {
    if (torch) return to_level(float(value - low) / (float(high - low) * float(1.0 / 255)));
    const double scale = 255.0 / (high - low);
    return u8(clamped(value * scale - low * scale, 0.0, 255.0));
  }
  const i64 step = (pixels - counts[high]) / 255;
  i64 darker = step / 2;
  for (int level = 0; level < value; ++level) darker += counts[level];
  return u8(step ? clamped<i64>(darker / step, 0, 255) : value);
}

// p: the adjustment, its amount.
__device__ inline void adjust(const Pass& pass, Shared& shared, bool torch) {
  const int adjustment = int(pass.p[0]), channels = int(pass.channels);
  const double amount = clamped(pass.p[1], -1e6, 1e6);  // Any difference saturates long before this.
  if (adjustment == kSaturation || adjustment == kHue || adjustment == kSharpness) {
    each_pixel(pass, [&](int y, int x) {
      if (adjustment == kHue && channels == 3) return turn_hue(pass, y, x, amount, torch);
      const float grey = float(luma(pass, y, x, torch));
      for (int c = 0; c < channels; ++c) {
        const u8 value = *pass.in.at(y, x, c);
        *pass.out.at(y, x, c) = adjustment == kSharpness ? sharpened(pass, y, x, c, amount, torch)
                                : channels == 1          ? value
                                                         : blend(value, grey, amount, torch);
      }
    });
    return;
  }
  const bool of_grey = adjustment == kContrast;
  if (of_grey || adjustment >= kAutocontrast) count_levels(pass, shared, of_grey, torch);
  each_index(channels * 256, [&](int index) {
    const int c = index / 256, value = index % 256;
    shared.tables[c][value] = adjusted_level(value, adjustment, amount, shared.counts[of_grey ? 0 : c],
                                             pass.height * pass.width, torch);
  });
  __syncthreads();
  each_pixel(pass, [&](int y, int x) {
    for (int c = 0; c < channels; ++c) *pass.out.at(y, x, c) = shared.tables[c][*pass.in.at(y, x, c)];
  });
}
