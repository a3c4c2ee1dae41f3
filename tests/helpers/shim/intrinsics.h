// The host twin of targets/cuda/intrinsics.h. Each thread of a cluster is a fibre, and fibres run
// in shuffled order from one barrier to the next, so a missing barrier shows as a wrong result.

#define SW_FN inline
#define SW_LIBM(name) __builtin_##name
#define SW_MEMCPY __builtin_memcpy
#define SW_KEEP_WIDE(x) (void)x
#define SW_UNROLL
#define SW_ENTRY
#define SW_GLOBAL
#define SW_MAX_THREADS(count)
#define SW_MAX_REGISTERS(count)
#define SW_PARAMETER

namespace sw {

// These are in machine.cpp, which is built once.
extern "C" {
int thread_index();
int block_index();
char* shared_memory();
bool is_shared(const void* at);
void sync_block();
u32 shuffle(u32 x, int from_lane);
void fail_on_index();
void fail_on_probability();
void cluster_arrive();
void cluster_wait();
void store_in_block(void* to, int rank, u32 word);
void check_access(const void* at, int bytes);
void copy_later(void* to, const void* from, int bytes);
void wait_for_copies();
void end_copy_group();
void land_copies(int pending_groups);
const u32 (*exchange(const u32* words, int count))[8];
}

SW_FN void await_previous_launch() {}
SW_FN void prefetch(const void* at) { check_access(at, 1); }
SW_FN void prefetch_bytes(const void* at, u32 count) {
  for (u32 done = 0; done < count; done += 16) check_access((const char*)at + done, 16);
}
SW_FN void cluster_started() { cluster_arrive(); }
SW_FN void sync_warp() { shuffle(0, 0); }
SW_FN u32 shuffle_xor(u32 x, int mask) { return shuffle(x, (thread_index() ^ mask) & 31); }

template <int Bytes> SW_FN void load_words(u32* to, const void* from, u32 wanted) {
  if (!wanted) return;
  check_access(from, Bytes);
  __builtin_memcpy(to, from, Bytes);
}
template <int Bytes> SW_FN void store_words(void* to, const u32* from, u32 wanted) {
  if (!wanted) return;
  check_access(to, Bytes);
  __builtin_memcpy(to, from, Bytes);
}
template <int Bytes> SW_FN void copy_async(void* to, const void* from) {
  check_access(from, Bytes);
  copy_later(to, from, Bytes);
}
template <int Bytes> SW_FN void copy_if(void* to, const void* from, u32 wanted) {
  if (wanted) copy_async<Bytes>(to, from);
}

template <class T> SW_FN T compare_and_swap(T* at, T expected, T value) {
  check_access(at, sizeof(T));
  const T seen = *at;
  if (seen == expected) *at = value;
  return seen;
}
template <class T> SW_FN void atomic_add(T* at, T value) {
  if (!is_shared(at)) check_access(at, sizeof(T));
  *at += value;
}
template <bool Largest, class T> SW_FN void atomic_extreme(T* at, T value) {
  check_access(at, sizeof(T));
  if (Largest ? *at < value : value < *at) *at = value;
}
template <int N> SW_FN void atomic_add_floats(f32* at, const f32* x) {
  static_assert(N == 2 || N == 4);
  check_access(at, 4 * N);
  for (int n = 0; n < N; ++n) at[n] += x[n];
}

SW_FN f32 flushed(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0.0f : x; }
SW_FN f32 approximate_exp2(f32 x) { return flushed(__builtin_exp2f(x)); }
SW_FN f32 approximate_reciprocal(f32 x) { return flushed(1.0f / flushed(x)); }
SW_FN f32 approximate_log2(f32 x) { return __builtin_log2f(flushed(x)); }
SW_FN f32 approximate_log2_with_subnormals(f32 x) { return __builtin_log2f(x); }
SW_FN f32 approximate_sqrt(f32 x) { return __builtin_sqrtf(x); }
SW_FN f32 approximate_tanh(f32 x) { return __builtin_tanhf(x); }
SW_FN f32 approximate_quotient(f32 x, f32 y) { return x / y; }
SW_FN u32 multiply_high(u32 x, u32 y) { return u32(u64(x) * y >> 32); }

SW_FN f32 from_f16(u16 bits) { return f32(bitcast<_Float16>(bits)); }
SW_FN u32 to_f16_pair(f32 low, f32 high) {
  return u32(bitcast<u16>(_Float16(high))) << 16 | bitcast<u16>(_Float16(low));
}
SW_FN u32 to_bf16_pair(f32 low, f32 high) {
  const auto round = [](f32 x) {
    const u32 bits = bitcast<u32>(x);
    return x != x ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(high) << 16 | round(low);
}

#define SW_CONVERTS_FP8
template <class T> SW_FN f64 fp8_magnitude(u32 code) {
  constexpr int places = same<T, e4m3> ? 3 : 2, bias = same<T, e4m3> ? 7 : 15;
  const int exponent = code >> places, fraction = code & ((1 << places) - 1);
  const f64 digits = exponent ? (fraction + (1 << places)) * f64(1u << (exponent - 1)) : fraction;
  return digits / (1 << (bias + places - 1));
}
SW_FN u32 e4m3_to_f16_pair(u16 pair) {
  const auto value = [](u32 code) {
    const f32 size = (code & 0x7f) == 0x7f ? Limits<f32>::nan() : fp8_magnitude<e4m3>(code & 0x7f);
    return code & 0x80 ? -size : size;
  };
  return to_f16_pair(value(pair), value(pair >> 8));
}
template <class T> SW_FN u32 to_finite_fp8_pair(f32 low, f32 high) {
  const auto nearest = [](f32 x) {
    u32 code = 0;
    for (const f64 size = __builtin_fabsf(x); code < (same<T, e4m3> ? 0x7e : 0x7b); ++code) {
      const f64 tie = (fp8_magnitude<T>(code) + fp8_magnitude<T>(code + 1)) / 2;
      if (size < tie || (size == tie && code % 2 == 0)) break;
    }
    return x != x ? 0x7f : code | bitcast<u32>(x) >> 31 << 7;
  };
  return nearest(high) << 8 | nearest(low);
}

SW_FN void copy_or_zero(void* to, const void* from, bool wanted) {
  static const char zeros[16] = {};
  wanted ? copy_async<16>(to, from) : copy_later(to, zeros, 16);
}
template <int Pending> SW_FN void wait_for_copy_groups() { land_copies(Pending); }

template <class T> SW_FN f32 half_of(u32 word, int which) {
  const u16 bits = word >> 16 * which;
  return same<T, f16> ? from_f16(bits) : bitcast<f32>(u32(bits) << 16);
}
template <class T> SW_FN u32 fma_pairs(u32 x, u32 y, u32 z) {
  const auto one = [&](int n) { return __builtin_fmaf(half_of<T>(x, n), half_of<T>(y, n), half_of<T>(z, n)); };
  return same<T, f16> ? to_f16_pair(one(0), one(1)) : to_bf16_pair(one(0), one(1));
}
template <class T> SW_FN u32 max_pairs(u32 x, u32 y) {
  const auto keeps = [&](int n) { const f32 own = half_of<T>(x, n); return own > half_of<T>(y, n) || own != own; };
  return (keeps(0) ? x : y) & 0xffffu | (keeps(1) ? x : y) & 0xffff0000u;
}
template <class T> SW_FN u32 abs_pairs(u32 x) { return x & 0x7fff7fffu; }
SW_FN u32 permute_bytes(u32 low, u32 high, u32 picks) {
  u32 word = 0;
  for (int n = 0; n < 4; ++n) word |= u32(u8((u64(high) << 32 | low) >> 8 * (picks >> 4 * n & 7))) << 8 * n;
  return word;
}
SW_FN u32 masked_into(u32 x, u32 mask, u32 into) { return (x & mask) ^ into; }
template <bool Transposed> SW_FN void load_matrices(u32* to, const void* line) {
  const auto lines = exchange((const u32*)line, 4);
  const int group = thread_index() % 32 / 4, place = thread_index() % 4;
  for (int m = 0; m < 4; ++m) {
    const auto half = [&](int n) { return u32(((const u16*)lines[8 * m + 2 * place + n])[group]); };
    to[m] = Transposed ? half(0) | half(1) << 16 : lines[8 * m + group][place];
  }
}
template <class T> SW_FN void multiply(f32* sums, const u32* a, u32 b0, u32 b1) {
  const u32 own[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const auto lanes = exchange(own, 6);
  const int group = thread_index() % 32 / 4, place = thread_index() % 4;
  for (int n = 0; n < 4; ++n) {
    for (int k = 0; k < 16; ++k) {
      const u32 left = lanes[4 * group + k % 8 / 2][n / 2 + k / 8 * 2];
      const u32 right = lanes[4 * (2 * place + n % 2) + k % 8 / 2][4 + k / 8];
      sums[n] += half_of<T>(left, k % 2) * half_of<T>(right, k % 2);
    }
  }
}

SW_FN u64 describe_swizzled(const void* start, u32 panel_bytes) {
  return u64(panel_bytes) << 32 | ((const char*)start - shared_memory());
}
SW_FN void show_to_warpgroups() {}
SW_FN void begin_wgmma() {}
extern "C" void end_wgmma();
SW_FN void wait_for_wgmma() {}
SW_FN void pin_register(f32&) {}
template <class T> SW_FN f32 described(u64 descriptor, bool across, int side, int k) {
  const u32 start = descriptor, panel_bytes = descriptor >> 32;
  const u32 plain = start + (across ? side / 64 * panel_bytes + k * 128 + side % 64 * 2 : side * 128 + k * 2);
  return half_of<T>(*(const u16*)(shared_memory() + (plain ^ (plain >> 3 & 0x70))), 0);
}
template <class T, bool LeftAcross, bool RightAcross>
SW_FN void multiply_in_warpgroup(f32* sums, u64 a, u64 b) {
  const int top = thread_index() % 128 / 32 * 16 + thread_index() % 32 / 4, left = thread_index() % 4 * 2;
  for (int n = 0; n < 64; ++n) {
    for (int k = 0; k < 16; ++k)
      sums[n] += described<T>(a, LeftAcross, top + n / 2 % 2 * 8, k) * described<T>(b, RightAcross, left + n / 4 * 8 + n % 2, k);
  }
}

}  // namespace sw
