// What tile kernels ask of the hardware, beyond intrinsics.h. The tests' host shim has its own.

#ifndef SW_HAS_TILE_INTRINSICS
#define SW_NO_UNROLL _Pragma("unroll 1")

namespace sw {

SW_FN u32 shared_address(const void* at) { return u32(__cvta_generic_to_shared(at)); }
SW_FN u32 ballot(bool x) { return __ballot_sync(~0u, x); }
SW_FN int lowest_bit(u32 x) { return __ffs(x) - 1; }
SW_FN int count_bits(u32 x) { return __popc(x); }
SW_FN int increment(int* counter) { return atomicAdd(counter, 1); }
SW_FN int increment_modulo(int* counter, int modulus) { return atomicInc((u32*)counter, modulus - 1); }
SW_FN void show_to_other_blocks() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
// What others showed before they counted can then be read.
SW_FN void await_count(const int* counter, int least) {
  asm volatile("{ .reg .pred p; .reg .s32 n; again: ld.acquire.gpu.global.s32 n, [%0]; setp.lt.s32 p, n, %1; @p bra again; }"
               :: "l"(counter), "r"(least) : "memory");
}
SW_FN void sync_named(int id, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory"); }
SW_FN bool any_in_named(int id, int threads, bool x) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any) : "r"(id), "r"(threads), "r"(u32(x)) : "memory");
  return any;
}

// An mbarrier. A phase ends with its last arrival, once the bytes that it expects have come.
SW_FN void init_barrier(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
SW_FN void arrive(u64* barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(shared_address(barrier)) : "memory");
}
#if __CUDA_ARCH__ >= 900
#define SW_POLL "try_wait"
#else
#define SW_POLL "test_wait"
#endif
SW_FN void await_phase(u64* barrier, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier." SW_POLL ".parity.shared.b64 p, [%0], %1; @!p bra again; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
SW_FN void expect_bytes(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared.b64 [%0], %1;" :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}
// TMA: copies a box of 128-byte lines, swizzled, with zeros for what lies outside the tensor.
SW_FN void load_box(void* to, const Word* map, u64* barrier, int column, int line, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5,%6}], [%2];"
               :: "r"(shared_address(to)), "l"(map), "r"(shared_address(barrier)), "r"(column), "r"(line), "r"(head), "r"(batch)
               : "memory");
}
// The same into both blocks of a cluster of two, at the same places.
SW_FN void multicast_box(void* to, const Word* map, u64* barrier, int column, int line, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3,%4,%5,%6}], [%2], %7;"
               :: "r"(shared_address(to)), "l"(map), "r"(shared_address(barrier)), "r"(column), "r"(line), "r"(head), "r"(batch), "h"(u16(3))
               : "memory");
}
SW_FN void arrive_in_block(u64* barrier, int rank) {
  asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
               :: "r"(shared_address(barrier)), "r"(rank) : "memory");
}
// stmatrix: each lane names one line of four matrices of 8 by 8 halves.
SW_FN void store_matrices(void* line, const u32* from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               :: "r"(shared_address(line)), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
}
// 64 by N sums over 32 bytes of k. A kernel's text defines the one form that it uses.
template <class A, class B, int N, bool TurnedA, bool TurnedB, class Sum> SW_FN void wgmma_tiles(Sum* sums, u64 a, u64 b, u32 adds);
template <int Count> SW_FN void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count)); }
template <int Count> SW_FN void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count)); }
template <int Pending> SW_FN void wait_for_wgmma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory");
}
SW_FN u64 moved(u64 descriptor, int bytes) { return descriptor >> 32 << 32 | (u32(descriptor) + bytes / 16); }
SW_FN void pin_register(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }
SW_FN void pin_register(i32& x) { asm volatile("" : "+r"(x) :: "memory"); }

#define SW_SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SW_SUMS_32 SW_SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SW_SUMS_64 SW_SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SW_SUMS_128 SW_SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                               "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SW_OWN_16 SW_4(sums, 0), SW_4(sums, 4)
#define SW_OWN_32 SW_16(sums, 0)
#define SW_OWN_64 SW_OWN_32, SW_16(sums, 16)
#define SW_OWN_128 SW_OWN_64, SW_16(sums, 32), SW_16(sums, 48)
#define SW_WGMMA_OF(types, n, adds, operands, ...) \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " adds ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types \
               " {" SW_SUMS_##n "}, " operands "; }" : SW_OWN_##n : __VA_ARGS__)
#define SW_WGMMA(n, ...) \
  if constexpr (N == n && same<T, bf16>) SW_WGMMA_OF("bf16.bf16", n, __VA_ARGS__); \
  if constexpr (N == n && same<T, f16>) SW_WGMMA_OF("f16.f16", n, __VA_ARGS__);

// 64 by N sums of 16 terms. Both operands are in shared memory, with the terms along their lines.
template <class T, int N> SW_FN void wgmma_shared(f32* sums, u64 a, u64 b, u32 adds) {
  SW_WGMMA(16, "%10", "%8, %9, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds))
  SW_WGMMA(32, "%18", "%16, %17, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds))
  SW_WGMMA(64, "%34", "%32, %33, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds))
  SW_WGMMA(128, "%66", "%64, %65, p, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds))
}
// The left operand is in registers, and the right one has a line for each term.
#define SW_LEFT "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
template <class T, int N> SW_FN void wgmma_registers(f32* sums, const u32* a, u64 b) {
  SW_WGMMA(16, "1", "{%8,%9,%10,%11}, %12, p, 1, 1, 1", SW_LEFT)
  SW_WGMMA(32, "1", "{%16,%17,%18,%19}, %20, p, 1, 1, 1", SW_LEFT)
  SW_WGMMA(64, "1", "{%32,%33,%34,%35}, %36, p, 1, 1, 1", SW_LEFT)
  SW_WGMMA(128, "1", "{%64,%65,%66,%67}, %68, p, 1, 1, 1", SW_LEFT)
}
#endif

}  // namespace sw
#endif
