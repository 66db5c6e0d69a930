// Just enough of CUDA for the kernels' own source to run on the host.
//
// Each thread of a block is a fibre, which runs until it reaches a barrier or a warp-wide function. The
// next fibre is then chosen at random, and so is the order of the blocks. A missing barrier therefore gives
// wrong data, and a barrier that only some threads reach ends the process with a message.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Shared memory holds anything when a block starts, so it is kept in one section that can be overwritten.
// The sanitizer checks no bounds in such a section.
#ifdef __SANITIZE_ADDRESS__
#define __shared__ static
#else
#define __shared__ static __attribute__((section("shared_memory")))
#endif
extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

struct Index {
  unsigned x;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace host {

constexpr unsigned kWarp = 32, kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

// A block or a warp, whose threads can wait for each other.
struct Group {
  unsigned alive;
  int line;  // Where its first thread began to wait.
  std::vector<unsigned> waiting;
  uint64_t given[kMostThreads], seen[kMostThreads];  // A value from each thread, before and after the wait.
};

static void* places[kMostThreads + 1][5];  // Where each fibre goes on. The last is the scheduler's.
static Group block, warps[kMostThreads / kWarp];
static std::vector<unsigned> runnable;
static unsigned fibres;
static void (*body)(const uint64_t*);
static const uint64_t* arguments;

[[noreturn]] static void fail(const char* what, int line) {
  std::fprintf(stderr, "%s, at line %d of the kernel's source\n", what, line);
  std::abort();
}

// These built-ins switch stacks without the system call that swapcontext makes.
__attribute__((noipa, no_sanitize("address", "undefined"))) static void jump(void** place) {
  __builtin_longjmp(place, 1);
}
__attribute__((noipa, no_sanitize("address", "undefined"))) static void switch_to(unsigned from, unsigned to) {
  if (!__builtin_setjmp(places[from])) jump(places[to]);
}

static void release_if_complete(Group& group, unsigned size) {
  if (group.waiting.empty() || group.waiting.size() < group.alive) return;
  std::copy_n(group.given, size, group.seen);
  std::fill_n(group.given, size, 0);
  runnable.insert(runnable.end(), group.waiting.begin(), group.waiting.end());
  group.waiting.clear();
}

// Waits for the group's other threads, and returns the value that each of them gave.
static const uint64_t* meet(Group& group, unsigned size, uint64_t value, int line) {
  if (group.waiting.empty()) group.line = line;
  if (group.line != line) fail("Threads wait for each other in different places", line);
  group.given[threadIdx.x % size] = value;
  group.waiting.push_back(threadIdx.x);
  release_if_complete(group, size);
  switch_to(threadIdx.x, kMostThreads);
  return group.seen;
}

static const uint64_t* meet_warp(unsigned mask, uint64_t value, int line) {
  if (mask != ~0u) fail("Only whole warps are emulated", line);
  return meet(warps[threadIdx.x / kWarp], kWarp, value, line);
}

template <typename Value>
static Value from_lane(unsigned mask, Value value, unsigned lane, int line) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, meet_warp(mask, bits, line) + lane, sizeof value);
  return value;
}

static void run_fibre() {
  for (const unsigned index = fibres;;) {
    switch_to(index, kMostThreads);
    body(arguments);
    --block.alive, --warps[index / kWarp].alive;
    release_if_complete(block, blockDim.x);
    release_if_complete(warps[index / kWarp], kWarp);
  }
}

__attribute__((noipa, no_sanitize("address", "undefined"))) static void add_fibre() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  mprotect(context.uc_stack.ss_sp, 4096, PROT_NONE);
  makecontext(&context, run_fibre, 0);
  if (!__builtin_setjmp(places[kMostThreads])) setcontext(&context);
  ++fibres;
}

static void run_block(std::minstd_rand& random) {
  std::fill(__start_shared_memory, __stop_shared_memory, char(random() >> 8));
  block.alive = blockDim.x;
  for (unsigned first = 0; first < blockDim.x; first += kWarp)
    warps[first / kWarp].alive = std::min(kWarp, blockDim.x - first);
  runnable.resize(blockDim.x);
  std::iota(runnable.begin(), runnable.end(), 0);
  while (!runnable.empty()) {
    std::swap(runnable[unsigned(random()) % unsigned(runnable.size())], runnable.back());
    threadIdx.x = runnable.back();
    runnable.pop_back();
    switch_to(kMostThreads, threadIdx.x);
  }
  if (block.alive) fail("Some threads wait for others that never come", block.line);
}

template <typename... Parameters, size_t... Numbers>
static void call(void (*kernel)(Parameters...), const uint64_t* words, std::index_sequence<Numbers...>) {
  static_assert(((sizeof(Parameters) == 8) && ...), "A kernel takes pointers and 64-bit integers");
  kernel((Parameters)words[Numbers]...);
}

template <typename... Parameters>
static constexpr size_t arity(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

// CuPy compiles with -ftz=true, so a GPU takes denormal floats as zero. So does an x86 host while this lasts.
struct FlushingDenormals {
#ifdef __SSE__
  static constexpr unsigned kInResults = 0x8000, kInOperands = 0x40;
  const unsigned before = _mm_getcsr();

  FlushingDenormals() { _mm_setcsr(before | kInResults | kInOperands); }
  ~FlushingDenormals() { _mm_setcsr(before); }
#endif
};

template <auto Kernel>
static void launch(unsigned blocks, unsigned threads, const uint64_t* words, unsigned count, unsigned seed) {
  if (count != arity(Kernel)) fail("A kernel was given the wrong number of arguments", 0);
  while (fibres < threads) add_fibre();
  body = [](const uint64_t* given) { call(Kernel, given, std::make_index_sequence<arity(Kernel)>()); };
  arguments = words, gridDim.x = blocks, blockDim.x = threads;
  std::minstd_rand random(seed + 1);
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  const FlushingDenormals flushing;
  for (unsigned index : order) blockIdx.x = index, run_block(random);
}

}  // namespace host

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(name)                                                                             \
  EXPORTED const unsigned arity_##name = host::arity(name);                                             \
  EXPORTED void launch_##name(unsigned blocks, unsigned threads, const uint64_t* words, unsigned count, \
                              unsigned seed) {                                                          \
    host::launch<name>(blocks, threads, words, count, seed);                                            \
  }

#define HERE int line = __builtin_LINE()
static int __syncthreads_count(int condition, HERE) {
  const uint64_t* seen = host::meet(host::block, blockDim.x, condition != 0, line);
  return int(std::accumulate(seen, seen + blockDim.x, uint64_t(0)));
}
static int __syncthreads_or(int condition, HERE) { return __syncthreads_count(condition, line) != 0; }
static int __syncthreads_and(int condition, HERE) { return __syncthreads_count(!condition, line) == 0; }
static void __syncthreads(HERE) { host::meet(host::block, blockDim.x, 0, line); }
static void __syncwarp(unsigned mask = ~0u, HERE) { host::meet_warp(mask, 0, line); }
static unsigned __ballot_sync(unsigned mask, int condition, HERE) {
  const uint64_t* seen = host::meet_warp(mask, condition != 0, line);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < host::kWarp; ++lane) votes |= unsigned(seen[lane]) << lane;
  return votes;
}
static int __any_sync(unsigned mask, int condition, HERE) { return __ballot_sync(mask, condition, line) != 0; }
static int __all_sync(unsigned mask, int condition, HERE) { return __ballot_sync(mask, !condition, line) == 0; }
template <typename Value>
static Value __shfl_sync(unsigned mask, Value value, int lane, unsigned width = 32, HERE) {
  return host::from_lane(mask, value, threadIdx.x % 32 / width * width + unsigned(lane) % width, line);
}
template <typename Value>
static Value __shfl_up_sync(unsigned mask, Value value, unsigned by, unsigned width = 32, HERE) {
  return host::from_lane(mask, value, threadIdx.x % 32 - (threadIdx.x % width < by ? 0 : by), line);
}
template <typename Value>
static Value __shfl_down_sync(unsigned mask, Value value, unsigned by, unsigned width = 32, HERE) {
  return host::from_lane(mask, value, threadIdx.x % 32 + (threadIdx.x % width + by < width ? by : 0), line);
}
template <typename Value>
static Value __shfl_xor_sync(unsigned mask, Value value, unsigned flip, unsigned = 32, HERE) {
  return host::from_lane(mask, value, threadIdx.x % 32 ^ flip, line);
}
#undef HERE

// Only one fibre runs at a time, so plain arithmetic is atomic.
#define ATOMIC(name, result)                                          \
  template <typename Value>                                           \
  static Value name(Value* place, std::common_type_t<Value> operand) { \
    return std::exchange(*place, result);                             \
  }
ATOMIC(atomicAdd, *place + operand)
ATOMIC(atomicOr, *place | operand)
ATOMIC(atomicMin, std::min(*place, operand))
ATOMIC(atomicMax, std::max(*place, operand))
ATOMIC(atomicExch, operand)
#undef ATOMIC

template <typename First, typename Second>
static std::common_type_t<First, Second> min(First first, Second second) {
  return std::min<std::common_type_t<First, Second>>(first, second);
}
template <typename First, typename Second>
static std::common_type_t<First, Second> max(First first, Second second) {
  return std::max<std::common_type_t<First, Second>>(first, second);
}
template <typename Value>
static Value __ldg(const Value* place) {
  return *place;
}
static int __clz(unsigned word) { return word ? __builtin_clz(word) : 32; }
static int __ffs(unsigned word) { return __builtin_ffs(int(word)); }
static int __popc(unsigned word) { return __builtin_popcount(word); }
static unsigned __umulhi(unsigned first, unsigned second) { return unsigned(uint64_t(first) * second >> 32); }
static unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return unsigned((uint64_t(high) << 32 | low) << by % 32 >> 32);
}
static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return unsigned((uint64_t(high) << 32 | low) >> by % 32);
}
static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned word = 0;
  for (int byte = 0; byte < 4; ++byte)
    word |= unsigned((uint64_t(high) << 32 | low) >> (selector >> 4 * byte & 7) * 8 & 0xFF) << 8 * byte;
  return word;
}

// A GPU faults on a vector that is not aligned, and the sanitizer reports the same for these.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
