// Element types, for both targets. The target defines SW_FN first.

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;
// Narrow floats exist only in memory.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

namespace sw {

union Word { void* pointer; i64 integer; f64 real; };

template <class T> struct Traits { using Compute = T; static constexpr bool is_float = false; };
#define SW_FLOAT(T, C) \
  template <> struct Traits<T> { using Compute = C; static constexpr bool is_float = true; };
SW_FLOAT(f64, f64) SW_FLOAT(f32, f32) SW_FLOAT(f16, f32) SW_FLOAT(bf16, f32)
SW_FLOAT(e4m3, f32) SW_FLOAT(e5m2, f32)
template <class T> using Compute = typename Traits<T>::Compute;
template <class T> constexpr bool is_float = Traits<T>::is_float;
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <int Bytes> struct UnsignedOf;
template <> struct UnsignedOf<1> { using type = u8; };
template <> struct UnsignedOf<2> { using type = u16; };
template <> struct UnsignedOf<4> { using type = u32; using Signed = i32; };
template <> struct UnsignedOf<8> { using type = u64; using Signed = i64; };
template <class T> using Bits = typename UnsignedOf<sizeof(T)>::type;

template <class To, class From> SW_FN To bitcast(From x) {
  static_assert(sizeof(To) == sizeof(From), "a bitcast keeps the size");
  To result;
  SW_MEMCPY(&result, &x, sizeof(To));
  return result;
}

template <class T> struct Limits {
  static SW_FN T nan() { return T(bitcast<f32>(0x7fc00000u)); }
  static SW_FN T highest() {
    if constexpr (is_float<T>) return T(bitcast<f32>(0x7f800000u));
    else if constexpr (T(-1) > T(0)) return T(-1);
    else return T(Bits<T>(-1) >> 1);
  }
  static SW_FN T lowest() {
    if constexpr (is_float<T>) return -highest();
    else if constexpr (T(-1) > T(0)) return T(0);
    else return T(-highest() - 1);
  }
};

}  // namespace sw
