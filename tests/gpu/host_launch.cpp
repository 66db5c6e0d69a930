// Just enough of CUDA for the kernel's source to run on the host, with a real thread for each of a block's.
#include <pthread.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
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
static void atomicAdd(unsigned* counter, unsigned amount) {
  __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

#include "kernel_source.h"

extern "C" long long pass_bytes() { return sizeof(Pass); }

struct Thread {
  pthread_t handle;
  unsigned index;
  const Pass* passes;
  long long count;
};

// Blocks run one after another, since they share the one copy of shared memory.
static void* run_thread(void* argument) {
  const Thread& thread = *static_cast<Thread*>(argument);
  threadIdx.x = thread.index;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) render(thread.passes, thread.count);
  return nullptr;
}

extern "C" void launch(unsigned blocks, unsigned threads, const Pass* passes, long long count) {
  gridDim.x = blocks;
  blockDim.x = threads;
  pthread_barrier_init(&barrier, nullptr, threads);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);  // The sanitizer spends time on all of a stack.
  std::vector<Thread> block(threads);
  for (unsigned index = 0; index < threads; ++index) {
    block[index] = {{}, index, passes, count};
    if (pthread_create(&block[index].handle, &attributes, run_thread, &block[index])) std::abort();
  }
  for (Thread& thread : block) pthread_join(thread.handle, nullptr);
  pthread_attr_destroy(&attributes);
  pthread_barrier_destroy(&barrier);
}
