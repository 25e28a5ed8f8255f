// Runs kernels/cuda/quantize.cu unchanged, with a CPU thread for each thread of a thread block.
// This finds faults of indexing, edges and rounding. It does not find races.
#include <algorithm>
#include <barrier>
#include <cmath>
#include <deque>
#include <thread>
#include <vector>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static

struct Index {
  unsigned x;
};
static thread_local Index threadIdx, blockIdx;
static std::barrier<> all_threads(THREADS);
static std::deque<std::barrier<>> warps;

static void __syncthreads() { all_threads.arrive_and_wait(); }

static unsigned __shfl_xor_sync(unsigned, unsigned value, int distance) {
  // Two sets of slots, used in turn: a fast thread cannot overwrite what a slow one has to read.
  static unsigned slots[2][THREADS];
  static thread_local int turn;
  slots[turn ^= 1][threadIdx.x] = value;
  warps[threadIdx.x / 32].arrive_and_wait();
  return slots[turn][threadIdx.x ^ distance];
}

static unsigned __vmaxu2(unsigned a, unsigned b) {
  return std::max(a >> 16, b >> 16) << 16 | std::max(a & 0xFFFF, b & 0xFFFF);
}

#include "quantize.cu"

extern "C" void launch(unsigned grid, const char* weights, unsigned char* codes, float* scales,
                       long long rows, long long cols, float floor) {
  while (warps.size() < THREADS / 32) warps.emplace_back(32);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < THREADS; ++thread)
    threads.emplace_back([=] {
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x) {
        quantize(weights, codes, scales, rows, cols, floor);
        __syncthreads();  // the next thread block uses the same shared memory
      }
    });
  for (std::thread& thread : threads) thread.join();
}
