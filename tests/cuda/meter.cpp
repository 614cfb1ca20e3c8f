// Counts what a GPU's warps would do. A metered kernel is built with the compiler's hooks for
// sanitizers, which report each basic block and each memory access of each lane. The lanes' traces
// are then played in step: those that are furthest behind go next, together.

#include <algorithm>
#include <cstdint>
#include <vector>

using std::uintptr_t;

struct Event {
  uintptr_t frame, place, address;  // A basic block has no address.
  bool is_before(const Event& other) const {
    return frame != other.frame ? frame < other.frame : place < other.place;
  }
};

static std::vector<Event> traces[32];
static int lane;
static uintptr_t stack, own_begin, own_end;

static bool is_own(uintptr_t address) { return own_begin <= address && address < own_end; }

// Code that runs on any other stack than a lane's is the emulator's own.
static void note(uintptr_t frame, uintptr_t place, uintptr_t address) {
  if (is_own(frame)) traces[lane].push_back({frame - stack, place, address});
}

extern "C" {

// As `Counts` in emulator.py
struct { long long blocks, lane_blocks, accesses, sectors; } counts;

// Addresses from `begin` to `end` stand for registers and arguments, and are not counted.
void meter_enter(int number, void* lane_stack, void* begin, void* end) {
  lane = number;
  stack = uintptr_t(lane_stack), own_begin = uintptr_t(begin), own_end = uintptr_t(end);
}

void meter_finish_warp() {
  size_t next[32] = {};
  for (;;) {
    const Event* first = nullptr;
    for (int at = 0; at < 32; ++at)
      if (next[at] < traces[at].size() && (!first || traces[at][next[at]].is_before(*first)))
        first = &traces[at][next[at]];
    if (!first) break;
    uintptr_t sectors[32];
    int active = 0;
    for (int at = 0; at < 32; ++at)
      if (next[at] < traces[at].size() && !first->is_before(traces[at][next[at]]))
        sectors[active++] = traces[at][next[at]++].address / 32;
    if (first->address) {
      std::sort(sectors, sectors + active);
      counts.accesses += 1;
      counts.sectors += std::unique(sectors, sectors + active) - sectors;
    } else {
      counts.blocks += 1;
      counts.lane_blocks += active;
    }
  }
  for (auto& trace : traces) trace.clear();
}

#define NOTE(address) \
  note(uintptr_t(__builtin_frame_address(0)), uintptr_t(__builtin_return_address(0)), address)
#define ACCESS(name, ...) \
  void __tsan_##name(uintptr_t address __VA_ARGS__) { \
    if (!is_own(address)) NOTE(address); \
  }
#define SIZE(bytes) ACCESS(read##bytes) ACCESS(write##bytes)

SIZE(1) SIZE(2) SIZE(4) SIZE(8) SIZE(16)
ACCESS(read_range, , size_t) ACCESS(write_range, , size_t)
void __tsan_init() {}
void __sanitizer_cov_trace_pc() { NOTE(0); }

}
