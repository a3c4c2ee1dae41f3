// Everything that only a GPU can do. The tests' host shim has a twin of each function here.

#define SW_FN __device__ __forceinline__
#define SW_LIBM(name) ::name
#define SW_MEMCPY memcpy
// Keeps narrow arithmetic in 32 bits. In 16, NVRTC 13.0 got `(-x).long()` wrong for x = -32768.
#define SW_KEEP_WIDE(x) asm("" : "+r"(x))
#define SW_UNROLL _Pragma("unroll")
#define SW_ENTRY extern "C" __global__
#define SW_GLOBAL __device__
#define SW_MAX_THREADS(count) __launch_bounds__(count)
#define SW_MAX_REGISTERS(count) __maxnreg__(count)
#define SW_PARAMETER __grid_constant__

namespace sw {

SW_FN int thread_index() { return threadIdx.x; }
SW_FN int block_index() { return blockIdx.x; }
SW_FN char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}
SW_FN void sync_block() { __syncthreads(); }
SW_FN void sync_warp() { __syncwarp(); }
SW_FN u32 shuffle(u32 x, int from_lane) { return __shfl_sync(~0u, x, from_lane); }
SW_FN u32 shuffle_xor(u32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
SW_FN void fail_on_index() {
  __assertfail("index out of bounds", "spotweld", 0, "a generated kernel", 1);
}
SW_FN void fail_on_probability() {
  __assertfail("a probability is between 0 and 1", "spotweld", 0, "a generated kernel", 1);
}

// Global memory, in 1, 2, 4, 8 or 16 aligned bytes. The predicate is inside the instruction, or the
// compiler would work out the address anew behind each branch. Loads avoid the read-only path,
// since the compiler may move those in front of await_previous_launch.
#define SW_IF(wanted, instruction) "{ .reg .pred p; setp.ne.u32 p, " wanted ", 0; @p " instruction "; }"
template <int Bytes> SW_FN void load_words(u32* to, const void* from, u32 wanted) {
  if constexpr (Bytes == 16)
    asm volatile(SW_IF("%5", "ld.global.v4.u32 {%0,%1,%2,%3}, [%4]")
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]) : "l"(from), "r"(wanted));
  else if constexpr (Bytes == 8)
    asm volatile(SW_IF("%3", "ld.global.v2.u32 {%0,%1}, [%2]")
                 : "+r"(to[0]), "+r"(to[1]) : "l"(from), "r"(wanted));
  else
    asm volatile(SW_IF("%2", "ld.global.u%3 %0, [%1]")
                 : "+r"(*to) : "l"(from), "r"(wanted), "n"(8 * Bytes));
}
template <int Bytes> SW_FN void store_words(void* to, const u32* from, u32 wanted) {
  if constexpr (Bytes == 16)
    asm volatile(SW_IF("%1", "st.global.v4.u32 [%0], {%2,%3,%4,%5}")
                 :: "l"(to), "r"(wanted), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]));
  else if constexpr (Bytes == 8)
    asm volatile(SW_IF("%1", "st.global.v2.u32 [%0], {%2,%3}")
                 :: "l"(to), "r"(wanted), "r"(from[0]), "r"(from[1]));
  else
    asm volatile(SW_IF("%1", "st.global.u%3 [%0], %2")
                 :: "l"(to), "r"(wanted), "r"(*from), "n"(8 * Bytes));
}

SW_FN void prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

// The same for a multiple of 16 aligned bytes. Only where a launch can start early is it needed.
SW_FN void prefetch_bytes(const void* at, u32 count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(at), "r"(count));
#endif
}

// cp.async: from global to shared memory, in 4, 8 or 16 bytes, without passing through registers.
template <int Bytes> SW_FN void copy_async(void* to, const void* from) {
  const u32 address = u32(__cvta_generic_to_shared(to));
  if constexpr (Bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(from));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" :: "r"(address), "l"(from), "n"(Bytes));
}
template <int Bytes> SW_FN void copy_if(void* to, const void* from, u32 wanted) {
  const u32 address = u32(__cvta_generic_to_shared(to));
  if constexpr (Bytes == 16)
    asm volatile(SW_IF("%2", "cp.async.cg.shared.global [%0], [%1], 16") :: "r"(address), "l"(from), "r"(wanted));
  else
    asm volatile(SW_IF("%2", "cp.async.ca.shared.global [%0], [%1], %3")
                 :: "r"(address), "l"(from), "r"(wanted), "n"(Bytes));
}
SW_FN void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The same in groups, of 16 bytes that become zeros unless they are wanted.
SW_FN void copy_or_zero(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(u32(__cvta_generic_to_shared(to))), "l"(from), "r"(wanted ? 16 : 0));
}
SW_FN void end_copy_group() { asm volatile("cp.async.commit_group;"); }
template <int Pending> SW_FN void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

// mma.sync, a warp at a time. Each lane names one line of four matrices of 8 by 8 halves.
#define SW_LOAD_MATRICES(kind) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" kind ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) \
               : "r"(u32(__cvta_generic_to_shared(line))) : "memory")
template <bool Transposed> SW_FN void load_matrices(u32* to, const void* line) {
  if constexpr (Transposed) SW_LOAD_MATRICES(".trans");
  else SW_LOAD_MATRICES("");
}
#define SW_4(x, n) "+f"(x[n]), "+f"(x[n + 1]), "+f"(x[n + 2]), "+f"(x[n + 3])
#define SW_MULTIPLY(types) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : SW_4(sums, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <class T> SW_FN void multiply(f32* sums, const u32* a, u32 b0, u32 b1) {
  if constexpr (same<T, bf16>) SW_MULTIPLY("bf16.bf16");
  else SW_MULTIPLY("f16.f16");
}

// wgmma, four warps at a time: 64 by 128 sums. Only sm_90a has these.
SW_FN u64 describe_swizzled(const void* start, u32 panel_bytes) {
  const u32 address = u32(__cvta_generic_to_shared(start)) & 0x3ffff;
  return u64(1) << 62 | u64(1024 / 16) << 32 | (panel_bytes / 16 << 16 | address / 16);
}
SW_FN void show_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
SW_FN void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SW_FN void end_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
SW_FN void wait_for_wgmma() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
// The compiler does not know that the sums change until they are waited for.
SW_FN void pin_register(f32& x) { asm volatile("" : "+f"(x) :: "memory"); }
#define SW_16(x, n) SW_4(x, n), SW_4(x, n + 4), SW_4(x, n + 8), SW_4(x, n + 12)
#define SW_MULTIPLY_IN_WARPGROUP(types) \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" \
               "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
               "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45," \
               "%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63" \
               "}, %64, %65, p, 1, 1, %66, %67; }" \
               : SW_16(sums, 0), SW_16(sums, 16), SW_16(sums, 32), SW_16(sums, 48) \
               : "l"(a), "l"(b), "n"(int(LeftAcross)), "n"(int(RightAcross)))
template <class T, bool LeftAcross, bool RightAcross>
SW_FN void multiply_in_warpgroup(f32* sums, u64 a, u64 b) {
  if constexpr (same<T, bf16>) SW_MULTIPLY_IN_WARPGROUP("bf16.bf16");
  else SW_MULTIPLY_IN_WARPGROUP("f16.f16");
}

#if __CUDA_ARCH__ >= 900
// A launch may begin before the one in front of it ends. It waits here, before touching memory.
SW_FN void await_previous_launch() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}
SW_FN void cluster_started() { asm volatile("barrier.cluster.arrive.relaxed;"); }
SW_FN void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
SW_FN void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// Writes to the place in block `rank` of the cluster that `to` is in this one.
SW_FN void store_in_block(void* to, int rank, u32 word) {
  asm volatile("{ .reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; st.shared::cluster.u32 [a], %2; }"
               :: "r"(u32(__cvta_generic_to_shared(to))), "r"(rank), "r"(word) : "memory");
}
#else
SW_FN void await_previous_launch() {}
__device__ void store_in_block(void* to, int rank, u32 word);
#endif

template <class T> SW_FN T compare_and_swap(T* at, T expected, T value) {
  return atomicCAS(at, expected, value);
}
template <class T> SW_FN void atomic_add(T* at, T value) { atomicAdd(at, value); }
template <bool Largest, class T> SW_FN void atomic_extreme(T* at, T value) {
  if constexpr (Largest) atomicMax(at, value);
  else atomicMin(at, value);
}
// To 2 or 4 aligned floats, each atomically.
template <int N> SW_FN void atomic_add_floats(f32* at, const f32* x) {
  static_assert(N == 2 || N == 4);
#if __CUDA_ARCH__ >= 900
  if constexpr (N == 4)
    asm volatile("red.global.add.v4.f32 [%0], {%1,%2,%3,%4};" :: "l"(at), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  else
    asm volatile("red.global.add.v2.f32 [%0], {%1,%2};" :: "l"(at), "f"(x[0]), "f"(x[1]));
#else
  SW_UNROLL for (int n = 0; n < N; ++n) atomicAdd(at + n, x[n]);
#endif
}

#define SW_PTX_UNARY(name, instruction) \
  SW_FN f32 name(f32 x) { asm(instruction " %0, %0;" : "+f"(x)); return x; }
#define SW_PTX_BINARY(name, instruction) \
  SW_FN f32 name(f32 x, f32 y) { asm(instruction " %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
SW_PTX_UNARY(approximate_exp2, "ex2.approx.ftz.f32")
SW_PTX_UNARY(approximate_reciprocal, "rcp.approx.ftz.f32")
SW_PTX_UNARY(approximate_log2, "lg2.approx.ftz.f32")
SW_PTX_UNARY(approximate_log2_with_subnormals, "lg2.approx.f32")
SW_PTX_UNARY(approximate_sqrt, "sqrt.approx.f32")
SW_PTX_UNARY(approximate_tanh, "tanh.approx.f32")
SW_PTX_BINARY(approximate_quotient, "div.full.f32")
SW_PTX_BINARY(max, "max.NaN.f32")
SW_PTX_BINARY(min, "min.NaN.f32")
// These never become part of a fused multiply-add.
SW_FN f32 mul(f32 x, f32 y) { return __fmul_rn(x, y); }
SW_FN f64 mul(f64 x, f64 y) { return __dmul_rn(x, y); }
SW_FN f32 rsqrt(f32 x) { return rsqrtf(x); }
SW_FN u32 multiply_high(u32 x, u32 y) { return __umulhi(x, y); }

SW_FN f32 from_f16(u16 bits) {
  f32 x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
SW_FN u32 to_f16_pair(f32 low, f32 high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
SW_FN u32 to_bf16_pair(f32 low, f32 high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
// x * y + z in both halves of a word, rounded once.
template <class T> SW_FN u32 fma_pairs(u32 x, u32 y, u32 z) {
  if constexpr (same<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}
template <class T> SW_FN u32 max_pairs(u32 x, u32 y) {
  if constexpr (same<T, bf16>) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  else asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
template <class T> SW_FN u32 abs_pairs(u32 x) {
  if constexpr (same<T, bf16>) asm("abs.bf16x2 %0, %0;" : "+r"(x));
  else asm("abs.f16x2 %0, %0;" : "+r"(x));
  return x;
}
// Each nibble of `picks` names one of the eight bytes.
SW_FN u32 permute_bytes(u32 low, u32 high, u32 picks) { return __byte_perm(low, high, picks); }
// (x & mask) ^ into. With two constants, the compiler would make two instructions of it.
SW_FN u32 masked_into(u32 x, u32 mask, u32 into) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(into));
  return x;
}

#if __CUDA_ARCH__ >= 890
#define SW_CONVERTS_FP8
SW_FN u32 e4m3_to_f16_pair(u16 pair) {
  u32 bits;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(pair));
  return bits;
}
// What is too large, or infinite, becomes the largest finite value.
template <class T> SW_FN u32 to_finite_fp8_pair(f32 low, f32 high) {
  u16 bits;
  if constexpr (same<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}
#endif

}  // namespace sw
