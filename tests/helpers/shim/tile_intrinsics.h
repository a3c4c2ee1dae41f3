// The host twin of targets/cuda/tiles/intrinsics.h.

#define SW_HAS_TILE_INTRINSICS
#define SW_NO_UNROLL

namespace sw {

extern "C" {
void sync_named(int id, int threads);
bool any_in_named(int id, int threads, bool x);
void check_count(const int* counter, int least);
// Only a module that calls it has its symbol, and the blocks of such a module run in order.
inline void await_count(const int* counter, int least) { check_count(counter, least), sync_warp(); }
void init_barrier(u64* barrier, int arrivals);
void arrive(u64* barrier);
void await_phase(u64* barrier, u32 parity);
void expect_bytes(u64* barrier, u32 bytes);
void load_box(void* to, const Word* map, u64* barrier, int column, int line, int head, int batch);
void queue_wgmma(f32* sums, int n, bool is_bf16, const u32* registers, u64 a, u64 b, bool adds);
void multicast_box(void* to, const Word* map, u64* barrier, int column, int line, int head, int batch);
void arrive_in_block(u64* barrier, int rank);
// Types are 0 for f16, and then bf16, e4m3, e5m2 and i8.
void queue_tile_wgmma(void* sums, int n, int a_type, int b_type, bool turned_a, bool turned_b, u64 a, u64 b, bool adds);
void run_wgmmas(int pending_groups);
}

SW_FN u32 ballot(bool x) {
  const u32 own = x;
  const auto lanes = exchange(&own, 1);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= lanes[lane][0] << lane;
  return bits;
}
SW_FN int lowest_bit(u32 x) { return __builtin_ctz(x); }
SW_FN int count_bits(u32 x) { return __builtin_popcount(x); }
SW_FN int increment(int* counter) { return (*counter)++; }
SW_FN int increment_modulo(int* counter, int modulus) {
  const int old = *counter;
  return *counter = old + 1 < modulus ? old + 1 : 0, old;
}
SW_FN void show_to_other_blocks() {}
template <int Count> SW_FN void shrink_registers() {}
template <int Count> SW_FN void grow_registers() {}
SW_FN u64 moved(u64 descriptor, int bytes) { return descriptor + bytes; }
SW_FN void pin_register(u32&) {}
SW_FN void pin_register(i32&) {}
SW_FN void store_matrices(void* line, const u32* from) {
  const u32 own = (char*)line - shared_memory();
  const auto lines = exchange(&own, 1);
  for (int m = 0; m < 4; ++m) ((u32*)(shared_memory() + lines[8 * m + thread_index() % 32 / 4][0]))[thread_index() % 4] = from[m];
}
template <class T> constexpr int type_code = same<T, f16> ? 0 : same<T, bf16> ? 1 : same<T, e4m3> ? 2 : same<T, e5m2> ? 3 : 4;
template <class A, class B, int N, bool TurnedA, bool TurnedB, class Sum> SW_FN void wgmma_tiles(Sum* sums, u64 a, u64 b, u32 adds) {
  queue_tile_wgmma(sums, N, type_code<A>, type_code<B>, TurnedA, TurnedB, a, b, adds);
}
template <int Pending> SW_FN void wait_for_wgmma_groups() { run_wgmmas(Pending); }
template <class T, int N> SW_FN void wgmma_shared(f32* sums, u64 a, u64 b, u32 adds) {
  queue_wgmma(sums, N, same<T, bf16>, nullptr, a, b, adds);
}
template <class T, int N> SW_FN void wgmma_registers(f32* sums, const u32* a, u64 b) {
  queue_wgmma(sums, N, same<T, bf16>, a, 0, b, true);
}

}  // namespace sw
