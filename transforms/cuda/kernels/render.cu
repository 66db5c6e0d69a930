// Writes the results, and runs each image's passes. Values are moved as bits, so any type will do.

// SplitMix64's output function, as in randomness.py.
__device__ inline u64 scramble(u64 word) {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return word ^ word >> 31;
}

// Which of the 65,536 quantiles is number `index` of `normal_noise`.
__device__ inline int quantile_of(u64 seed, u64 index) {
  return int(scramble(index / 4 * 0x9E3779B97F4A7C15ull + scramble(seed)) >> index % 4 * 16 & 0xFFFF);
}

// kWrite looks each level up in `work`, kNoise looks up a quantile (p[1] is the seed), kFill writes `words`.
template <typename Item>
__device__ void write_items(const Pass& pass) {
  const Item* table = (const Item*)pass.work;
  const u64 seed = pass.kind == kNoise ? u64(pass.p[1]) : 0;
  each_pixel(pass, [&](int y, int x) {
    for (int c = 0; c < pass.channels; ++c) {
      Item& out = *(Item*)pass.out.at(y, x, c);
      if (pass.kind == kWrite)
        out = table[c * 256 + *pass.in.at(y, x, c)];
      else if (pass.kind == kFill)
        out = Item(pass.words[c]);
      else
        out = table[c * 65536 +
                    quantile_of(seed, (c * pass.rows + y - pass.top) * pass.columns + x - pass.left)];
    }
  });
}

// p[0] is the size of an item.
__device__ inline void write_values(const Pass& pass) {
  switch (int(pass.p[0])) {
    case 1:
      return write_items<u8>(pass);
    case 2:
      return write_items<unsigned short>(pass);
    case 4:
      return write_items<unsigned>(pass);
    default:
      return write_items<u64>(pass);
  }
}

__device__ inline void run_pass(const Pass& pass, Shared& shared) {
  switch (pass.kind) {
    case kWindow:
      return copy_window(pass);
    case kResample:
      return resample(pass);
    case kAdjust:
    case kAdjustTensor:
      return adjust(pass, shared, pass.kind == kAdjustTensor);
    case kGrey:
    case kGreyTensor:
      return make_grey(pass, pass.kind == kGreyTensor);
    case kBlur:
      return blur(pass);
    case kWarp:
      return warp_as_pillow(pass);
    case kWarpTensor:
      return warp_as_torch(pass);
    case kOpenCvResize:
      return opencv_resize(pass);
    case kGluonAdjust:
      return gluon_adjust(pass, shared);
    case kGluonAdd:
      return gluon_add(pass);
    case kWrite:
    case kFill:
    case kNoise:
      return write_values(pass);
  }
}

// `passes` has shape (count, images), and each image has one block. Its threads can then wait for each other,
// so a step that needs the whole image, as contrast does, needs no launch of its own. They all see the same
// pass, and so reach the same barriers.
extern "C" __global__ void __launch_bounds__(512) render(const Pass* passes, i64 count) {
  __shared__ Shared shared;
  __shared__ Pass pass;
  for (i64 number = 0; number < count; ++number) {
    if (threadIdx.x == 0) pass = passes[number * gridDim.x + blockIdx.x];
    __syncthreads();
    run_pass(pass, shared);
    __syncthreads();
  }
}
