// The CUDA side of reference/warp.py. p: the matrix's two rows, the filter, three levels of fill.

// A point that far out shows the fill whatever its place, and still fits an int.
__device__ inline int to_index(double place) { return int(clamped(place, -1e9, 1e9)); }

__device__ inline bool is_inside(const Pass& pass, int y, int x) {
  return y >= 0 && y < pass.height && x >= 0 && x < pass.width;
}

// NaN is no fill.
__device__ inline u8 fill_level(const Pass& pass, int c) {
  const double fill = pass.p[7 + c];
  return fill == fill ? to_level(rintf(float(fill))) : 0;
}

__device__ inline void pick(const Pass& pass, int y, int x, int row, int column) {
  for (int c = 0; c < pass.channels; ++c)
    *pass.out.at(y, x, c) = is_inside(pass, row, column) ? *pass.in.at(row, column, c) : fill_level(pass, c);
}

__device__ inline double mapped(const double* row, double x, double y) {
  return row[0] * x + row[1] * y + row[2];
}

// Pillow adds its way from pixel to pixel, and the rounding of those sums decides ties.
__device__ inline int stepped(double start, double step, int count) {
  double place = start + step * 0.5;
  for (int done = 0; done < count; ++done) place += step;
  return to_index(floor(place));
}

__device__ inline unsigned fixed(double value) { return unsigned(i64(floor(value * 65536 + 0.5))); }

// In 16.16 fixed point, which wraps as Pillow's does.
__device__ inline int mapped_in_fixed_point(const double* row, int x, int y) {
  return int(fixed(row[0]) * x + fixed(row[1]) * y + fixed(row[2] + row[0] * 0.5 + row[1] * 0.5)) >> 16;
}

// `work` has an int for each row and column.
__device__ inline void nearest_as_pillow(const Pass& pass) {
  const double *across = pass.p, *down = pass.p + 3;
  if (across[1] == 0 && down[0] == 0) {
    int *const rows = (int*)pass.work, *const columns = rows + pass.rows;
    each_index(int(pass.rows), [&](int y) { rows[y] = stepped(down[2], down[1], y); });
    each_index(int(pass.columns), [&](int x) { columns[x] = stepped(across[2], across[0], x); });
    __syncthreads();
    return each_pixel(pass, [&](int y, int x) { pick(pass, y, x, rows[y], columns[x]); });
  }
  bool fits = true;
  for (int corner = 0; corner < 4; ++corner) {
    const double x = double(corner % 2 * pass.columns), y = double(corner / 2 * pass.rows);
    fits = fits && fabs(mapped(across, x, y)) < 32768 && fabs(mapped(down, x, y)) < 32768;
  }
  each_pixel(pass, [&](int y, int x) {
    const auto index = [&](const double* row) {
      return fits ? mapped_in_fixed_point(row, x, y) : to_index(floor(mapped(row, x + 0.5, y + 0.5)));
    };
    pick(pass, y, x, index(down), index(across));
  });
}

// Pillow's curve through the values at -1, 0, 1 and 2, at `t` between the middle two.
template <typename At>
__device__ double curve(bool is_cubic, double t, At at) {
  const double b = at(0), c = at(1);
  if (!is_cubic) return b + (c - b) * t;
  const double a = at(-1), d = at(2);
  return b + t * (c - a + t * (2 * (a - b) + c - d + t * (b - a - c + d)));
}

// Pillow repeats the edge under a point that is inside, and leaves the fill under any other.
__device__ inline void warp_as_pillow(const Pass& pass) {
  if (int(pass.p[6]) == kNearest) return nearest_as_pillow(pass);
  const bool is_cubic = int(pass.p[6]) == kBicubic;
  each_pixel(pass, [&](int y, int x) {
    const double across = mapped(pass.p, x + 0.5, y + 0.5), down = mapped(pass.p + 3, x + 0.5, y + 0.5);
    if (!is_inside(pass, to_index(floor(down)), to_index(floor(across)))) return pick(pass, y, x, -1, -1);
    const int top = int(floor(down - 0.5)), left = int(floor(across - 0.5));
    for (int c = 0; c < pass.channels; ++c) {
      const double value = curve(is_cubic, down - 0.5 - top, [&](int dy) {
        const int row = clamped(top + dy, 0, int(pass.height) - 1);
        return curve(is_cubic, across - 0.5 - left, [&](int dx) {
          return double(*pass.in.at(row, clamped(left + dx, 0, int(pass.width) - 1), c));
        });
      });
      *pass.out.at(y, x, c) = u8(clamped(value, 0.0, 255.0));
    }
  });
}

// torch's sampling grid, in float: measured from the centres, scaled to [-1, 1] and back.
__device__ inline float grid_place(const Pass& pass, const double* row, i64 size, int y, int x) {
  const float half = size * 0.5f, from_x = x - (pass.columns - 1) * 0.5f, from_y = y - (pass.rows - 1) * 0.5f;
  const float place = float(row[0]) / half * from_x + float(row[1]) / half * from_y + float(row[2]) / half;
  return clamped(fmaf(place + 1, half, -0.5f), -1e9f, 1e9f);
}

// Zeros surround the image. A fill is blended in afterwards, by how much of the patch was inside.
__device__ inline void warp_as_torch(const Pass& pass) {
  each_pixel(pass, [&](int y, int x) {
    const float across = grid_place(pass, pass.p, pass.width, y, x);
    const float down = grid_place(pass, pass.p + 3, pass.height, y, x);
    if (int(pass.p[6]) == kNearest) return pick(pass, y, x, int(rintf(down)), int(rintf(across)));
    const float right = across - floorf(across), lower = down - floorf(down);
    for (int c = 0; c < pass.channels; ++c) {
      float sum = 0, cover = 0;
      for (int tap = 0; tap < 4; ++tap) {
        const int row = int(floorf(down)) + tap / 2, column = int(floorf(across)) + tap % 2;
        if (!is_inside(pass, row, column)) continue;
        const float weight = (tap / 2 ? lower : 1 - lower) * (tap % 2 ? right : 1 - right);
        sum = fmaf(float(*pass.in.at(row, column, c)), weight, sum);
        cover += weight;
      }
      const float fill = float(pass.p[7 + c]);
      *pass.out.at(y, x, c) = to_level(rintf(fill == fill ? (sum - fill) * cover + fill : sum));
    }
  });
}
