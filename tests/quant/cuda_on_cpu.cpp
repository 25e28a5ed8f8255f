// Runs a SOURCE of kernels/cuda unchanged, with a fiber for each thread of a thread block. Fibers
// take turns: each runs until it meets the others, at a barrier or a shuffle, or until it ends.
// This finds faults of indexing, edges, alignment and rounding. It does not find races.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static

static struct {
  unsigned x, y;
} threadIdx, blockIdx;
// A context only starts a fiber. Jumps switch between them, as those need no system call.
static jmp_buf scheduler, fibers[THREADS];
static char stacks[THREADS][1 << 15];

__attribute__((noinline)) static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static void __syncthreads() { jump(fibers[threadIdx.x], scheduler); }

static unsigned __shfl_xor_sync(unsigned, unsigned value, int distance) {
  // Two sets of slots, used in turn: an early fiber cannot overwrite what a late one has to read.
  static unsigned slots[2][THREADS], turns[THREADS];
  const unsigned turn = turns[threadIdx.x] ^= 1;
  slots[turn][threadIdx.x] = value;
  __syncthreads();
  return slots[turn][threadIdx.x ^ distance];
}

static unsigned __vmaxu2(unsigned a, unsigned b) {
  const auto larger = [](unsigned a, unsigned b) { return a > b ? a : b; };
  return larger(a >> 16, b >> 16) << 16 | larger(a & 0xFFFF, b & 0xFFFF);
}

static unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}

static unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}

#include SOURCE

#ifdef FORMAT  // round_panel.cu, whose threads never meet
extern "C" void launch(unsigned grid_x, unsigned, const PanelJob* job) {
  for (blockIdx.x = 0; blockIdx.x < grid_x; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) kernel(*job);
}
#else
// The kernels differ in the types of their pointers.
struct Address {
  void* address;
  template <class T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

static struct {
  const Inputs* inputs;
  void *outputs, *scales;
  long long rows, cols;
  const float* amax;
} given;
static unsigned ended;

static void run_fiber() {
  for (;;) {
    __syncthreads();
    kernel(*given.inputs, Address{given.outputs}, Address{given.scales}, given.rows, given.cols,
           given.amax);
    ++ended;
  }
}

// It then waits for its first turn, and between launches for its next.
__attribute__((noinline)) static void start_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[threadIdx.x];
  context.uc_stack.ss_size = sizeof stacks[threadIdx.x];
  makecontext(&context, run_fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

extern "C" void launch(unsigned grid_x, unsigned grid_y, const Inputs* inputs, void* outputs,
                       void* scales, long long rows, long long cols, const float* amax) {
  given = {inputs, outputs, scales, rows, cols, amax};
  static bool started;
  for (threadIdx.x = 0; !started && threadIdx.x < THREADS; ++threadIdx.x) start_fiber();
  started = true;
  for (blockIdx.y = 0; blockIdx.y < grid_y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < grid_x; ++blockIdx.x)
      for (ended = 0; ended < THREADS;) {
        for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x)
          jump(scheduler, fibers[threadIdx.x]);
        if (ended % THREADS) __builtin_trap();  // some threads ended while others wait for them
      }
}
#endif
