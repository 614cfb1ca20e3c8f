// What every kernel uses. It includes nothing, so NVRTC needs no CUDA toolkit.

#define INLINE static __device__ __forceinline__
#define RARE static __device__ __noinline__

typedef long long int64;
typedef float float32;
typedef double float64;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

constexpr int LANES = 32;

// Single instructions. Left to itself, the compiler splits some 16-byte stores into four.

#ifdef __CUDACC_RTC__
INLINE float widen(float16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}
INLINE float16 to_float16(float x) {
  float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}
INLINE uint4 load_wide(int64 address) {
  uint4 words;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address) : "memory");
  return words;
}
INLINE void store_wide(int64 address, uint4 words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
}
#else
INLINE float widen(float16 x) { return half_bits_to_float(x.bits); }
INLINE float16 to_float16(float x) { return {float_to_half_bits(x)}; }
INLINE uint4 load_wide(int64 address) { return *(uint4*)address; }
INLINE void store_wide(int64 address, uint4 words) { *(uint4*)address = words; }
#endif

// Number types

INLINE float widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
template <class T> INLINE T widen(T x) { return x; }

// Round to nearest, ties to even. The carry would turn some NaNs into numbers.
INLINE bfloat16 to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

// Arithmetic. NaN wins a comparison, which it does not in fmax.

template <class T> INLINE T maximum(T x, T y) { return x != x || x > y ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x != x || x < y ? x : y; }
template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x + T(0); }

// Memory

template <class T, int N> struct Pack { T at[N]; };

template <class T> INLINE T* pointer(int64 address) { return (T*)address; }

// A walk is the number of axes, then a length and a stride in bytes for each, innermost first.
template <class T> INLINE T* element(int64 base, int64 walk, int64 index) {
  if (!walk) return pointer<T>(base) + index;
  const int64* entries = pointer<int64>(walk);
#pragma unroll 1
  for (int64 axis = 0; axis < entries[0]; ++axis) {
    const int64 length = entries[1 + 2 * axis];
    base += index % length * entries[2 + 2 * axis];
    index /= length;
  }
  return pointer<T>(base);
}

template <class T, int N> RARE Pack<T, N> gather(int64 base, int64 walk, int64 index, int count) {
  Pack<T, N> pack = {};
#pragma unroll 1
  for (int k = 0; k < count; ++k) pack.at[k] = *element<T>(base, walk, index + k);
  return pack;
}

template <class T, int N>
RARE void scatter(int64 base, int64 walk, int64 index, int count, Pack<T, N> pack) {
#pragma unroll 1
  for (int k = 0; k < count; ++k) *element<T>(base, walk, index + k) = pack.at[k];
}

// Whether `count` elements from `address` on can move 16 bytes at a time.
template <class T, int N> INLINE bool is_wide(int64 address, int64 walk, int count) {
  return sizeof(T) * N % 16 == 0 && count == N && !walk && address % 16 == 0;
}

template <class T, int N> INLINE Pack<T, N> load(int64 base, int64 walk, int64 index, int count) {
  const int64 address = base + index * int64(sizeof(T));
  if (!is_wide<T, N>(address, walk, count)) return gather<T, N>(base, walk, index, count);
  Pack<T, N> pack;
#pragma unroll
  for (int k = 0; k < int(sizeof(pack) / 16); ++k) {
    const uint4 words = load_wide(address + 16 * k);
    memcpy((char*)&pack + 16 * k, &words, 16);
  }
  return pack;
}

template <class T, int N>
INLINE void store(int64 base, int64 walk, int64 index, int count, Pack<T, N> pack) {
  const int64 address = base + index * int64(sizeof(T));
  if (!is_wide<T, N>(address, walk, count)) return scatter(base, walk, index, count, pack);
#pragma unroll
  for (int k = 0; k < int(sizeof(pack) / 16); ++k) {
    uint4 words;
    memcpy(&words, (char*)&pack + 16 * k, 16);
    store_wide(address + 16 * k, words);
  }
}

// Reductions

struct Sum {
  INLINE double identity() { return 0.0; }
  template <class T> INLINE T of(T x, T y) { return x + y; }
};
struct Max {
  INLINE double identity() { return -double(__uint_as_float(0x7F800000)); }
  template <class T> INLINE T of(T x, T y) { return maximum(x, y); }
};
struct Min {
  INLINE double identity() { return double(__uint_as_float(0x7F800000)); }
  template <class T> INLINE T of(T x, T y) { return minimum(x, y); }
};

// Combine a warp's values pairwise. All of its lanes must call this.
template <class Op, class T> INLINE T fold(T value) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    value = Op::of(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  return value;
}

// One lane alone ever writes a given element of a slab. Its first visit discards the last step's.
template <class Op> INLINE void deposit(int64 slabs, int64 index, bool first, double value) {
  double* target = pointer<double>(slabs) + index;
  *target = first ? value : Op::of(*target, value);
}

// Combine the elements from `index` up to `stop`, `stride` apart.
template <class Op> RARE double combine(int64 slabs, int64 index, int64 stop, int64 stride) {
  double total = Op::identity();
#pragma unroll 4
  for (; index < stop; index += stride)
    total = Op::of(total, pointer<double>(slabs)[index]);
  return total;
}

// Launches

struct Tables {
  int64 members;  // how many tensors there are
  int64 records;  // the address of their records
  int64 grads;    // ... of their gradients' addresses
  int64 starts;   // ... of each sweep's first tile in each tensor, and then its number of tiles
  int64 rows;     // ... of the address of each one's numbers (0: it sits out), or 0 if they share
  int64 scale;    // ... of a float by which to divide the gradients, or 0
  int64 skip;     // ... and of a float that cancels the step unless it is zero, or 0
};

struct Tile { int64 member, number, numbers; };

// Give each warp a tile. A negative member means that it has nothing to do.
INLINE Tile find_tile(const Tables& tables, int sweep) {
  const int64* starts = pointer<int64>(tables.starts) + sweep * (tables.members + 1);
  const int64 warp = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
  if (warp >= starts[tables.members]) return {-1, 0};
  if (tables.skip && *pointer<float>(tables.skip) != 0) return {-1, 0};
  int64 low = 0, high = tables.members;
  while (high - low > 1) {
    const int64 middle = (low + high) / 2;
    if (starts[middle] <= warp) low = middle; else high = middle;
  }
  const int64 numbers = tables.rows ? pointer<int64>(tables.rows)[low] : 0;
  return {tables.rows && !numbers ? -1 : low, warp - starts[low], numbers};
}

INLINE double inverse_scale(const Tables& tables) {
  return tables.scale ? 1.0 / double(*pointer<float>(tables.scale)) : 1.0;
}

INLINE int64 smaller(int64 x, int64 y) { return x < y ? x : y; }
