// The host twin of targets/cuda/tiles/intrinsics.h.

#define SW_HAS_TILE_INTRINSICS
#define SW_NO_UNROLL

namespace sw {

extern "C" {
void sync_named(int id, int threads);
void init_barrier(u64* barrier, int arrivals);
void arrive(u64* barrier);
void await_phase(u64* barrier, u32 parity);
void expect_bytes(u64* barrier, u32 bytes);
void load_box(void* to, const Word* map, u64* barrier, int column, int line, int head, int batch);
void queue_wgmma(f32* sums, int n, bool is_bf16, const u32* registers, u64 a, u64 b, bool adds);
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
SW_FN int increment(int* counter) { return (*counter)++; }
template <int Count> SW_FN void shrink_registers() {}
template <int Count> SW_FN void grow_registers() {}
SW_FN u64 moved(u64 descriptor, int bytes) { return descriptor + bytes; }
SW_FN void pin_register(u32&) {}
template <int Pending> SW_FN void wait_for_wgmma_groups() { run_wgmmas(Pending); }
template <class T, int N> SW_FN void wgmma_shared(f32* sums, u64 a, u64 b, u32 adds) {
  queue_wgmma(sums, N, same<T, bf16>, nullptr, a, b, adds);
}
template <class T, int N> SW_FN void wgmma_registers(f32* sums, const u32* a, u64 b) {
  queue_wgmma(sums, N, same<T, bf16>, a, 0, b, true);
}

}  // namespace sw
