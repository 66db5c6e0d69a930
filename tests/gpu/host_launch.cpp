// Just enough of CUDA for the kernel's source to run on the host, with a real thread for each of a block's.
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

using std::max;
using std::min;

struct Index {
  unsigned x;
};
static thread_local Index threadIdx, blockIdx;
static Index blockDim, gridDim;
static pthread_barrier_t barrier;

static void __syncthreads() { pthread_barrier_wait(&barrier); }
static void atomicAdd(unsigned* counter, unsigned amount) { __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED); }

#include "kernel_source.h"

extern "C" long long pass_bytes() { return sizeof(Pass); }

// Blocks run one after another, since they share the one copy of shared memory.
extern "C" void launch(unsigned blocks, unsigned threads, const Pass* passes, long long count) {
  gridDim.x = blocks;
  blockDim.x = threads;
  pthread_barrier_init(&barrier, nullptr, threads);
  std::vector<std::thread> block;
  for (unsigned thread = 0; thread < threads; ++thread)
    block.emplace_back([=] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) render(passes, count);
    });
  for (std::thread& thread : block) thread.join();
  pthread_barrier_destroy(&barrier);
}
