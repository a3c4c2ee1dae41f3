// What types.h and scalar.h ask of a target, for g++ and clang.

#define SW_FN inline __attribute__((always_inline))
#define SW_LIBM(name) __builtin_##name
#define SW_MEMCPY __builtin_memcpy
#define SW_UNROLL _Pragma("GCC unroll 16")
