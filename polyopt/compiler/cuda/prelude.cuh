// What every kernel uses. It includes nothing, so NVRTC needs no CUDA toolkit.
// STRIDED says whether any array has a walk. The code for one costs each thread many registers.

#define INLINE static __device__ __forceinline__
#define RARE static __device__ __noinline__

typedef long long int64;
typedef int int32;
typedef signed char int8;
typedef unsigned char uint8;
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
INLINE void load_wide(int64 address, uint4& words) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address) : "memory");
}
INLINE void load_wide(int64 address, uint2& words) {
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y) : "l"(address) : "memory");
}
INLINE void store_wide(int64 address, uint2 words) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};"
               :: "l"(address), "r"(words.x), "r"(words.y) : "memory");
}
INLINE void store_wide(int64 address, uint4 words) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(address), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
}
#else
INLINE float widen(float16 x) { return half_bits_to_float(x.bits); }
INLINE float16 to_float16(float x) { return {float_to_half_bits(x)}; }
template <class T> INLINE void load_wide(int64 address, T& words) { words = *(T*)address; }
template <class T> INLINE void store_wide(int64 address, T words) { *(T*)address = words; }
#endif

// Number types

INLINE float widen(bfloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
template <class T> INLINE T widen(T x) { return x; }

// Round to nearest, ties to even. The carry would turn some NaNs into numbers.
INLINE bfloat16 to_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return {(unsigned short)(x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

INLINE bfloat16 cut_to_bfloat16(float x) { return {(unsigned short)(__float_as_uint(x) >> 16)}; }
INLINE int32 bitcast(float x) { return __float_as_uint(x); }
INLINE float bitcast(int32 x) { return __uint_as_float(x); }

// Arithmetic. NaN wins a comparison, which it does not in fmax.

template <class T> INLINE T maximum(T x, T y) { return x != x || x > y ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x != x || x < y ? x : y; }
template <class T> INLINE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x + T(0); }

// Memory

template <class T, int N> struct Pack { T at[N]; };

template <class T> INLINE T* pointer(int64 address) { return (T*)address; }

// A walk is the number of axes, then a length and a stride in bytes for each, innermost first.
template <class T> INLINE T* element(int64 base, int64 walk, int64 index) {
  if (!STRIDED || !walk) return pointer<T>(base) + index;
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

// What one instruction moves of a pack.
template <int BYTES> struct Access { typedef uint4 Words; };
template <> struct Access<8> { typedef uint2 Words; };

// Whether `count` elements from `address` on can move as whole words.
template <class T, int N> INLINE bool is_wide(int64 address, int64 walk, int count) {
  constexpr int size = sizeof(typename Access<sizeof(T) * N>::Words);
  return sizeof(T) * N % size == 0 && count == N && !(STRIDED && walk) && address % size == 0;
}

template <class T, int N> INLINE Pack<T, N> load(int64 base, int64 walk, int64 index, int count) {
  const int64 address = base + index * int64(sizeof(T));
  if (!is_wide<T, N>(address, walk, count)) return gather<T, N>(base, walk, index, count);
  Pack<T, N> pack;
  typename Access<sizeof pack>::Words words;
#pragma unroll
  for (int k = 0; k < int(sizeof pack / sizeof words); ++k) {
    load_wide(address + k * int(sizeof words), words);
    memcpy((char*)&pack + k * sizeof words, &words, sizeof words);
  }
  return pack;
}

template <class T, int N>
INLINE void store(int64 base, int64 walk, int64 index, int count, Pack<T, N> pack) {
  const int64 address = base + index * int64(sizeof(T));
  if (!is_wide<T, N>(address, walk, count)) return scatter(base, walk, index, count, pack);
  typename Access<sizeof pack>::Words words;
#pragma unroll
  for (int k = 0; k < int(sizeof pack / sizeof words); ++k) {
    memcpy(&words, (char*)&pack + k * sizeof words, sizeof words);
    store_wide(address + k * int(sizeof words), words);
  }
}

// The same for a pack whose elements lie `step` apart. Its loads are all in flight together.
template <class T, int N>
INLINE Pack<T, N> load_spread(int64 base, int64 walk, int64 index, int64 step, int count) {
  Pack<T, N> pack = {};
#pragma unroll
  for (int k = 0; k < N; ++k) if (k < count) pack.at[k] = *element<T>(base, walk, index + k * step);
  return pack;
}

template <class T, int N> INLINE void store_spread(
    int64 base, int64 walk, int64 index, int64 step, int count, Pack<T, N> pack) {
#pragma unroll
  for (int k = 0; k < N; ++k) if (k < count) *element<T>(base, walk, index + k * step) = pack.at[k];
}

// An element's index is its address in an array of bytes that does not exist.
template <int N> INLINE Pack<int32, N> indices(int64 base, int64 walk, int64 index, int64 step) {
  const int64* entries = pointer<int64>(walk);
  const bool walks = STRIDED && walk, even = !walks || index % entries[1] + N * step <= entries[1];
  const int64 first = int64(element<char>(base, walk, index)), gap = walks ? entries[2] : 1;
  Pack<int32, N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k)
    pack.at[k] = even ? first + k * step * gap : int64(element<char>(base, walk, index + k * step));
  return pack;
}

// Blocks of B codes, each followed by its scale and padded to its length. A pack lies within one.

template <int B> INLINE int64 block_of(int64 index) { return index / B * (B + 4); }

template <int B, class T, int N> INLINE Pack<T, N> load_codes(int64 base, int64 index, int count) {
  unsigned words[N / 4] = {};
#pragma unroll
  for (int k = 0; k < N / 4; ++k)
    if (count > 0) words[k] = pointer<unsigned>(base + block_of<B>(index) + index % B)[k];
  Pack<T, N> pack;
  memcpy(&pack, words, N);
  return pack;
}

template <int B, class T, int N>
INLINE void store_codes(int64 base, int64 index, int count, Pack<T, N> pack) {
  unsigned words[N / 4];
  memcpy(words, &pack, N);
#pragma unroll
  for (int k = 0; k < N / 4; ++k)
    if (count > 0) pointer<unsigned>(base + block_of<B>(index) + index % B)[k] = words[k];
}

template <int B, int N> INLINE Pack<float, N> load_scale(int64 base, int64 index, int count) {
  const float scale = count > 0 ? *pointer<float>(base + block_of<B>(index)) : 0;
  Pack<float, N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k) pack.at[k] = scale;
  return pack;
}

template <int B, int N>
INLINE void store_scale(int64 base, int64 index, int count, Pack<float, N> pack) {
  if (count > 0 && index % B == 0) *pointer<float>(base + block_of<B>(index)) = pack.at[0];
}

// Load codes, which lie a byte apart, or their scales, for a pack that may span blocks.
template <int B, class T, int N, int APART>
INLINE Pack<T, N> load_from_blocks(int64 base, int64 index, int64 step, int count) {
  Pack<T, N> pack = {};
#pragma unroll
  for (int k = 0; k < N; ++k, index += step)
    if (k < count) pack.at[k] = *pointer<T>(base + block_of<B>(index) + index % B * APART);
  return pack;
}

// All lanes of a warp must call this.
template <int B, class T, int N> INLINE T block_max(Pack<T, N> pack, int count) {
  T largest = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) if (k < count) largest = maximum(largest, pack.at[k]);
#pragma unroll
  for (int distance = B / N / 2; distance; distance /= 2)
    largest = maximum(largest, __shfl_xor_sync(0xFFFFFFFF, largest, distance));
  return largest;
}

// Grids of lanes

// One side of a grid: this lane's place along it, and how far apart its lanes are in the warp.
struct Side { int place, lanes, spacing; };

// Take a side from the lanes that are left. `spare` then counts copies of the grid so far.
INLINE Side take_side(Side& spare, unsigned lanes) {
  const Side side = {int(spare.place % lanes), int(lanes), spare.spacing};
  spare = {int(spare.place / lanes), int(spare.lanes / lanes), int(spare.spacing * lanes)};
  return side;
}

INLINE unsigned take_position(unsigned& tile, unsigned tiles) {
  const unsigned position = tile % tiles;
  tile /= tiles;
  return position;
}

// Count the elements of a pack, `gap` apart, that lie among the next `left` of a tile.
template <int N> INLINE int within(int left, int gap) {
  int count = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) count += k * gap < left;
  return count;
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

template <class Op, class T, int N> INLINE Pack<T, N> identity() {
  Pack<T, N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k) pack.at[k] = Op::identity();
  return pack;
}

// Combine packs along one side of a grid, into its first lane. All of the warp must call this.
template <class Op, class T, int N> INLINE void fold_along(Pack<T, N>& pack, Side side) {
#pragma unroll 1
  for (int distance = 1; distance < side.lanes; distance *= 2) {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const T other = __shfl_down_sync(0xFFFFFFFF, pack.at[k], distance * side.spacing);
      if (side.place + distance < side.lanes) pack.at[k] = Op::of(pack.at[k], other);
    }
  }
}

// One lane alone ever writes a given element of a slab. Its first visit discards the last step's.
template <class Op, class T, int N> INLINE void deposit(
    int64 slabs, int64 index, int64 step, int count, bool first, Pack<T, N> totals) {
  Pack<double, N> pack = load_spread<double, N>(slabs, 0, index, step, first ? 0 : count);
#pragma unroll
  for (int k = 0; k < N; ++k)
    pack.at[k] = first ? totals.at[k] : Op::of(pack.at[k], double(totals.at[k]));
  store_spread(slabs, 0, index, step, count, pack);
}

// Combine a pack over slabs of `size` elements, which the copies of the grid share among them.
template <class Op, int N> INLINE Pack<double, N> combine_spread(
    int64 base, int64 slabs, int64 size, int64 index, int64 step, int count, Side spare) {
  Pack<double, N> totals = identity<Op, double, N>();
#pragma unroll (4 / N)
  for (int64 slab = spare.place; slab < slabs; slab += spare.lanes) {
    const Pack<double, N> pack = load_spread<double, N>(base, 0, slab * size + index, step, count);
#pragma unroll
    for (int k = 0; k < N; ++k) totals.at[k] = Op::of(totals.at[k], pack.at[k]);
  }
  fold_along<Op>(totals, spare);
  return totals;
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

// A step's words are the address of each gradient, then, if tensors differ in their numbers, the
// word at which each one's begin (-1: it sits the step out), and those numbers.
struct Arguments {
  int64 tensors;  // how many tensors there are
  int64 descriptors;  // the address of their descriptors
  int64 starts;   // ... of each sweep's first tile in each tensor, and then its number of tiles
  int64 scale;    // ... of a float by which to divide the gradients, or 0
  int64 skip;     // ... of a float that cancels the step unless it is zero, or 0
  int64 spilled;  // ... and of the step's words, or 0 if they fit below
  int64 shared;   // how many numbers all tensors share, or -1 if they differ
  int64 words[505];  // those numbers, then the step's words: 4 KB in all
};

struct Tile {
  int64 tensor, number, grad;
  const int64* numbers;  // float64, as bits
};

// Give each warp a tile. A negative `tensor` means that it has nothing to do.
INLINE Tile find_tile(const Arguments& arguments, int sweep) {
  const int64 tensors = arguments.tensors;
  const int64* starts = pointer<int64>(arguments.starts) + sweep * (tensors + 1);
  const int64 warp = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
  if (warp >= starts[tensors]) return {-1};
  if (arguments.skip && *pointer<float>(arguments.skip) != 0) return {-1};
  int64 low = 0, high = tensors;
  while (high - low > 1) {
    const int64 middle = (low + high) / 2;
    if (starts[middle] <= warp) low = middle; else high = middle;
  }
  const bool differ = arguments.shared < 0;
  const int64* words = arguments.words + (differ ? 0 : arguments.shared);
  if (arguments.spilled) words = pointer<int64>(arguments.spilled);
  const int64 first = differ ? words[tensors + low] : 0;
  if (first < 0) return {-1};
  return {low, warp - starts[low], words[low], differ ? words + first : arguments.words};
}

INLINE double inverse_scale(const Arguments& arguments) {
  return arguments.scale ? 1.0 / double(*pointer<float>(arguments.scale)) : 1.0;
}

INLINE int64 smaller(int64 x, int64 y) { return x < y ? x : y; }
