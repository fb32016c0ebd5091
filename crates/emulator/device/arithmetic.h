// CUDA's mathematical functions and integer intrinsics, over the C library and g++'s built-ins.
#pragma once

#define EMULATOR_UNARY(name)                \
  extern "C" float name##f(float) noexcept; \
  extern "C" double name(double) noexcept;  \
  inline float name(float x) { return name##f(x); }
#define EMULATOR_BINARY(name)                      \
  extern "C" float name##f(float, float) noexcept; \
  extern "C" double name(double, double) noexcept; \
  inline float name(float x, float y) { return name##f(x, y); }
// clang-format off
EMULATOR_UNARY(acos) EMULATOR_UNARY(acosh) EMULATOR_UNARY(asin) EMULATOR_UNARY(asinh) EMULATOR_UNARY(atan)
EMULATOR_UNARY(atanh) EMULATOR_UNARY(cbrt) EMULATOR_UNARY(ceil) EMULATOR_UNARY(cos) EMULATOR_UNARY(cosh)
EMULATOR_UNARY(erf) EMULATOR_UNARY(erfc) EMULATOR_UNARY(exp) EMULATOR_UNARY(exp2) EMULATOR_UNARY(expm1)
EMULATOR_UNARY(fabs) EMULATOR_UNARY(floor) EMULATOR_UNARY(log) EMULATOR_UNARY(log10) EMULATOR_UNARY(log1p)
EMULATOR_UNARY(log2) EMULATOR_UNARY(nearbyint) EMULATOR_UNARY(rint) EMULATOR_UNARY(round) EMULATOR_UNARY(sin)
EMULATOR_UNARY(sinh) EMULATOR_UNARY(sqrt) EMULATOR_UNARY(tan) EMULATOR_UNARY(tanh) EMULATOR_UNARY(trunc)
EMULATOR_BINARY(atan2) EMULATOR_BINARY(copysign) EMULATOR_BINARY(fmax) EMULATOR_BINARY(fmin) EMULATOR_BINARY(fmod)
EMULATOR_BINARY(hypot) EMULATOR_BINARY(nextafter) EMULATOR_BINARY(pow) EMULATOR_BINARY(remainder)
    // clang-format on

    inline float fmaf(float a, float b, float c) noexcept {
  return __builtin_fmaf(a, b, c);
}
inline float fma(float a, float b, float c) noexcept { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) noexcept { return __builtin_fma(a, b, c); }
inline float ldexpf(float x, int exponent) noexcept { return __builtin_ldexpf(x, exponent); }
inline float rsqrtf(float x) { return float(1 / sqrt(double(x))); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float cospif(float x) { return float(cos(3.141592653589793 * x)); }
inline float sinpif(float x) { return float(sin(3.141592653589793 * x)); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

#define EMULATOR_FLOAT(T)                                     \
  inline bool isnan(T x) { return x != x; }                   \
  inline bool isinf(T x) { return __builtin_isinf(x); }       \
  inline bool isfinite(T x) { return __builtin_isfinite(x); } \
  inline bool signbit(T x) { return __builtin_signbit(x); }   \
  inline T abs(T x) { return fabs(x); }                       \
  inline T min(T a, T b) { return fmin(a, b); }               \
  inline T max(T a, T b) { return fmax(a, b); }
EMULATOR_FLOAT(float)
EMULATOR_FLOAT(double)

#define EMULATOR_MIN_MAX(Result, A, B)                                  \
  inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
  inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define EMULATOR_INTEGER(T)                             \
  inline T abs(T x) noexcept { return x < 0 ? -x : x; } \
  EMULATOR_MIN_MAX(T, T, T)                             \
  EMULATOR_MIN_MAX(unsigned T, unsigned T, unsigned T)  \
  EMULATOR_MIN_MAX(unsigned T, T, unsigned T)           \
  EMULATOR_MIN_MAX(unsigned T, unsigned T, T)
EMULATOR_INTEGER(int)
EMULATOR_INTEGER(long)
EMULATOR_INTEGER(long long)

#define EMULATOR_BITS(name, To, From) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }
EMULATOR_BITS(__float_as_int, int, float)
EMULATOR_BITS(__float_as_uint, unsigned, float)
EMULATOR_BITS(__int_as_float, float, int)
EMULATOR_BITS(__uint_as_float, float, unsigned)
EMULATOR_BITS(__double_as_longlong, long long, double)
EMULATOR_BITS(__longlong_as_double, double, long long)

// The GPU's conversions to integers saturate. NaN gives 0 from float to 32 bits, and the top bit alone otherwise.
#define EMULATOR_ROUND(name, To, From, rounding, low, high)                                                 \
  inline To name(From x) {                                                                                  \
    if (x != x) return sizeof(To) + sizeof(From) == 8 ? 0 : (To)(1) << (8 * sizeof(To) - 1);                \
    return rounding(x) <= From(low) ? (To)(low) : rounding(x) >= From(high) ? (To)(high) : (To)rounding(x); \
  }
#define EMULATOR_ROUNDINGS(name, To, low, high)                     \
  EMULATOR_ROUND(__float2##name##_rn, To, float, rint, low, high)   \
  EMULATOR_ROUND(__float2##name##_rz, To, float, trunc, low, high)  \
  EMULATOR_ROUND(__float2##name##_rd, To, float, floor, low, high)  \
  EMULATOR_ROUND(__double2##name##_rn, To, double, rint, low, high) \
  EMULATOR_ROUND(__double2##name##_rz, To, double, trunc, low, high)
EMULATOR_ROUNDINGS(int, int, -__INT_MAX__ - 1, __INT_MAX__)
EMULATOR_ROUNDINGS(uint, unsigned, 0, ~0u)
EMULATOR_ROUNDINGS(ll, long long, -__LONG_LONG_MAX__ - 1, __LONG_LONG_MAX__)
EMULATOR_ROUNDINGS(ull, unsigned long long, 0, ~0ull)

inline float __double2float_rn(double x) { return float(x); }
inline float __double2float_rz(double x) {
  return fabs(double(float(x))) > fabs(x) ? nextafterf(float(x), 0) : float(x);
}

inline float __fmaf_rz(float a, float b, float c) { return __double2float_rz(fma(double(a), double(b), double(c))); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

inline int __dp4a(int a, int b, int sum) {
  for (int i = 0; i < 32; i += 8) sum += (signed char)(a >> i) * (signed char)(b >> i);
  return sum;
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
  return sum;
}
