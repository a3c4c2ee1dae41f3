// What the other headers ask of g++ and clang.

#define SW_INLINE __attribute__((always_inline))
#define SW_FN inline SW_INLINE
#define SW_APART __attribute__((noinline))  // for slow paths, which then compile once
#define SW_LIBM(name) __builtin_##name
#define SW_MEMCPY __builtin_memcpy
#define SW_KEEP_WIDE(x) (void)x
#define SW_UNROLL _Pragma("GCC unroll 16")
#define SW_ROLLED _Pragma("GCC unroll 1")

// Where one of `parts` even shares of `total` begins.
#define SW_SHARE(total, part, parts) \
  ((total) / (parts) * (part) + ((part) < (total) % (parts) ? (part) : (total) % (parts)))
