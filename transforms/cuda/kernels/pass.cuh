// One pass of one block of threads over one image. `passes.py` has the same layout and numbers.
//
// There are no includes: NVRTC has no standard library, and `source.py` joins these files in order.
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned char u8;

enum Kind {
  kNothing,
  kWindow,
  kResample,
  kAdjust,
  kAdjustTensor,
  kGrey,
  kGreyTensor,
  kBlur,
  kWarp,
  kWarpTensor,
  kOpenCvResize,
  kGluonAdjust,
  kGluonAdd,
  kWrite,
  kFill,
  kNoise,
};

// Steps are in bytes, and negative after a flip. Only the part that is needed exists, so `origin` itself
// may lie outside any allocation.
struct View {
  i64 origin, down, across, channel;

  __device__ u8* at(int y, int x, int c = 0) const {
    return (u8*)(origin + y * down + x * across + c * channel);
  }
};

struct Pass {
  i64 kind;
  View in, out;
  i64 height, width, channels;   // Of `in`.
  i64 top, left, rows, columns;  // The part of `out` to make.
  i64 work;                      // The address of a table to read, or of memory to use.
  i64 words[3];
  double p[11];
};

struct Shared {
  unsigned counts[3][256];
  u8 tables[3][256];
};

template <typename T>
__device__ T clamped(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

// Truncates.
__device__ inline u8 to_level(float value) { return u8(clamped(value, 0.f, 255.f)); }

// Neighbouring threads take neighbouring pixels.
template <typename Function>
__device__ void each_pixel(const Pass& pass, Function function) {
  const int columns = int(pass.columns), rows = int(pass.rows);
  const int down = blockDim.x / columns, across = blockDim.x % columns;
  for (int y = threadIdx.x / columns, x = threadIdx.x % columns; y < rows;) {
    function(int(pass.top) + y, int(pass.left) + x);
    y += down;
    x += across;
    if (x >= columns) x -= columns, ++y;
  }
}

template <typename Function>
__device__ void each_index(int count, Function function) {
  for (int index = threadIdx.x; index < count; index += blockDim.x) function(index);
}
