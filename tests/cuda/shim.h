// Enough of CUDA to run polyopt's kernels on the host. The lanes of a warp are coroutines, which
// meet at each shuffle.

#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define __grid_constant__
#define memcpy __builtin_memcpy

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };

template <class To, class From> static To bits_as(From x) { return __builtin_bit_cast(To, x); }
static float __uint_as_float(unsigned x) { return bits_as<float>(x); }
static double __longlong_as_double(long long x) { return bits_as<double>(x); }
static unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
static float half_bits_to_float(unsigned short x) { return bits_as<_Float16>(x); }
static unsigned short float_to_half_bits(float x) { return bits_as<unsigned short>(_Float16(x)); }

#define MATH(name) \
  template <class... T> static float name(float x, T... y) { return __builtin_##name##f(x, y...); } \
  template <class... T> static double name(double x, T... y) { return __builtin_##name(x, y...); }
MATH(fabs) MATH(sqrt) MATH(exp) MATH(log) MATH(tanh) MATH(pow) MATH(atan2) MATH(floor)

// All that stands for a GPU's registers and constants, and so is no memory traffic.
static struct {
  ucontext_t scheduler, lanes[32];
  char stacks[32][1 << 16];
  double offered[32], exchanged[32];
  int waiting;
  struct { unsigned x; } blockIdx, blockDim, threadIdx;
  alignas(8) char argument[4096];
  void* kernel;
} own;
#define blockIdx own.blockIdx
#define blockDim own.blockDim
#define threadIdx own.threadIdx

extern "C" void meter_enter(int lane, void* stack, void* begin, void* end);
extern "C" void meter_finish_warp();

static double shuffle(double value, int from) {
  const int lane = threadIdx.x % 32;
  own.offered[lane] = value;
  ++own.waiting;
  swapcontext(&own.lanes[lane], &own.scheduler);
  return own.exchanged[from < 32 ? from : lane];
}
#define __shfl_xor_sync(mask, value, bits) T(shuffle(value, threadIdx.x % 32 ^ (bits)))
#define __shfl_down_sync(mask, value, distance) T(shuffle(value, threadIdx.x % 32 + (distance)))

// Returns 1 if only some lanes of a warp reached a shuffle, at which a GPU may hang.
// Warps and lanes run from the last to the first, since a GPU promises no order.
static int run_grid(void (*body)(), unsigned blocks, unsigned threads) {
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    for (unsigned warp = threads / 32; warp--;) {
      for (int lane = 0; lane < 32; ++lane) {
        if (!own.lanes[lane].uc_link) getcontext(&own.lanes[lane]);
        own.lanes[lane].uc_stack = {own.stacks[lane], 0, sizeof own.stacks[lane]};
        own.lanes[lane].uc_link = &own.scheduler;
        makecontext(&own.lanes[lane], body, 0);
      }
      do {
        own.waiting = 0;
        for (int lane = 32; lane--;) {
          threadIdx.x = 32 * warp + lane;
          if (METERED) meter_enter(lane, own.stacks[lane], &own, &own + 1);
          swapcontext(&own.scheduler, &own.lanes[lane]);
        }
        if (own.waiting % 32) return 1;
        memcpy(own.exchanged, own.offered, sizeof own.offered);
      } while (own.waiting);
      if (METERED) meter_finish_warp();
    }
  }
  return 0;
}

// Follows the kernels' source.
#define LAUNCHER \
  static_assert(sizeof(Arguments) == sizeof own.argument); \
  extern "C" int launch(void* kernel, unsigned blocks, unsigned threads, void* argument) { \
    own.kernel = kernel; \
    memcpy(own.argument, argument, sizeof own.argument); \
    const auto body = [] { ((void (*)(const Arguments&))own.kernel)(*(Arguments*)own.argument); }; \
    return run_grid(body, blocks, threads); \
  }
