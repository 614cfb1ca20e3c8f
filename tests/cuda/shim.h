// Enough of CUDA to run polyopt's kernels on the host. The lanes of a warp are coroutines, which
// meet at each shuffle.

#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define memcpy __builtin_memcpy

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } blockIdx, blockDim, threadIdx;

template <class To, class From> static To bits_as(From x) { return __builtin_bit_cast(To, x); }
static float __uint_as_float(unsigned x) { return bits_as<float>(x); }
static unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
static float half_bits_to_float(unsigned short x) { return bits_as<_Float16>(x); }
static unsigned short float_to_half_bits(float x) { return bits_as<unsigned short>(_Float16(x)); }

#define MATH(name) \
  template <class... T> static float name(float x, T... y) { return __builtin_##name##f(x, y...); } \
  template <class... T> static double name(double x, T... y) { return __builtin_##name(x, y...); }
MATH(fabs) MATH(sqrt) MATH(exp) MATH(log) MATH(tanh) MATH(pow) MATH(floor)

static ucontext_t scheduler, lanes[32];
static char stacks[32][1 << 16];
static double offered[32], exchanged[32];
static int waiting;

template <class T> static T __shfl_xor_sync(unsigned, T value, int distance) {
  const int lane = threadIdx.x % 32;
  offered[lane] = value;
  ++waiting;
  swapcontext(&lanes[lane], &scheduler);
  return exchanged[lane ^ distance];
}

// Returns 1 if only some lanes of a warp reached a shuffle, at which a GPU may hang.
// Warps and lanes run from the last to the first, since a GPU promises no order.
static int run_grid(void (*body)(), unsigned blocks, unsigned threads) {
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    for (unsigned warp = threads / 32; warp--;) {
      for (int lane = 0; lane < 32; ++lane) {
        if (!lanes[lane].uc_link) getcontext(&lanes[lane]);
        lanes[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
        lanes[lane].uc_link = &scheduler;
        makecontext(&lanes[lane], body, 0);
      }
      do {
        waiting = 0;
        for (int lane = 32; lane--;) {
          threadIdx.x = 32 * warp + lane;
          swapcontext(&scheduler, &lanes[lane]);
        }
        if (waiting % 32) return 1;
        memcpy(exchanged, offered, sizeof offered);
      } while (waiting);
    }
  }
  return 0;
}

// Follows the kernels' source.
#define LAUNCHER \
  static void (*running)(Arguments); \
  static Arguments passed; \
  extern "C" int argument_size() { return sizeof passed; } \
  extern "C" int launch(void (*kernel)(Arguments), unsigned blocks, unsigned threads, void* bytes) { \
    running = kernel; \
    memcpy(&passed, bytes, sizeof passed); \
    return run_grid([] { running(passed); }, blocks, threads); \
  }
