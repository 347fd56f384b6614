// Vectors of the width of the instruction set.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 64")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CDIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CDIV(a, b) * (b))

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define FOUR(F, s, i) F(s, i), F(s, i + 1), F(s, i + 2), F(s, i + 3)
#if defined(__AVX512BW__)
#define LANES 16
#define EACH_LANE(F, s) FOUR(F, s, 0), FOUR(F, s, 4), FOUR(F, s, 8), FOUR(F, s, 12)
#elif defined(__AVX2__)
#define LANES 8
#define EACH_LANE(F, s) FOUR(F, s, 0), FOUR(F, s, 4)
#else
#define LANES 4
#define EACH_LANE(F, s) FOUR(F, s, 0)
#endif
#define BYTES (4 * LANES)
#define ALIGNED __attribute__((aligned(64)))

// Any address may be read as one of these.
#define VECTOR(type, bytes) type __attribute__((vector_size(bytes), aligned(1), may_alias))
typedef VECTOR(float, BYTES) vf;
typedef VECTOR(int32_t, BYTES) vi;
typedef VECTOR(uint32_t, BYTES) vu;
typedef VECTOR(int16_t, BYTES) vpairs;
typedef VECTOR(uint16_t, 2 * LANES) vhalves;
typedef VECTOR(int8_t, LANES) vcodes;
#define CONVERT(v, type) __builtin_convertvector(v, type)

#define SAME(value, i) (value)
INLINE vf splat(float value) { return (vf){EACH_LANE(SAME, value)}; }
INLINE vi splat_int(int32_t value) { return (vi){EACH_LANE(SAME, value)}; }
#define LANE_INDEX(s, i) (i)
static const vi LANE = {EACH_LANE(LANE_INDEX, 0)};

INLINE vi choose_int(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)choose_int(mask, (vi)yes, (vi)no); }
INLINE vf clamp(vf v, float low, float high) {  // NaN stays
  v = choose(v < low, splat(low), v);
  return choose(v > high, splat(high), v);
}
// The bits of |v|. As integers they are ordered as the floats are, with NaN above all.
INLINE vi magnitude(vf v) { return (vi)v & 0x7fffffff; }
INLINE vi max_int(vi a, vi b) { return choose_int(a > b, a, b); }

INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }

// A bit for each lane in which a comparison holds.
INLINE uint32_t lane_bits(vi mask) {
#if LANES == 16
  return _mm512_movepi32_mask((__m512i)mask);
#elif LANES == 8
  return _mm256_movemask_ps((__m256)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}

INLINE vf multiply_add(vf a, vf b, vf c) {
#if LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// The first `count` bytes at `from`, then zeros. It reads no others.
INLINE vi load_bytes(const void *from, int64_t count) {
  if (count >= BYTES) return *(const vi *)from;
#if LANES == 16
  return (vi)_mm512_maskz_loadu_epi8((1ull << count) - 1, from);
#else
  vi v = {0};
  memcpy(&v, from, count);
  return v;
#endif
}

INLINE int32_t load_quad(const int8_t *from) {
  int32_t quad;
  memcpy(&quad, from, 4);
  return quad;
}

#define PARTNER(distance, i) ((i) ^ (distance))
#define SWAP_LANES(v, distance) __builtin_shufflevector(v, v, EACH_LANE(PARTNER, (distance) % LANES))
#define ZIPPED(start, i) ((start) + (i) / 2 + (i) % 2 * LANES)
#define ZIP_LOW(a, b) __builtin_shufflevector(a, b, EACH_LANE(ZIPPED, 0))
#define ZIP_HIGH(a, b) __builtin_shufflevector(a, b, EACH_LANE(ZIPPED, LANES / 2))

INLINE void transpose(vi *square) {
  UNROLL for (int stage = 1; stage < LANES; stage *= 2) {
    vi next[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      next[2 * i] = ZIP_LOW(square[i], square[i + LANES / 2]);
      next[2 * i + 1] = ZIP_HIGH(square[i], square[i + LANES / 2]);
    }
    UNROLL for (int i = 0; i < LANES; i++)
      square[i] = next[i];
  }
}

// Lane i combines the lanes that are a multiple of `every` from it.
#define FOLD(v, every, COMBINE)                                    \
  do {                                                             \
    if (LANES > 8 && every <= 8) v = COMBINE(v, SWAP_LANES(v, 8)); \
    if (LANES > 4 && every <= 4) v = COMBINE(v, SWAP_LANES(v, 4)); \
    if (every <= 2) v = COMBINE(v, SWAP_LANES(v, 2));              \
    if (every <= 1) v = COMBINE(v, SWAP_LANES(v, 1));              \
  } while (0)
#define ADD(a, b) ((a) + (b))
#define ADD_ZIPPED(a, b) (ZIP_LOW(a, b) + ZIP_HIGH(a, b))

INLINE float sum_lanes(vf v) {
  FOLD(v, 1, ADD);
  return v[0];
}
INLINE int32_t sum_int_lanes(vi v) {
  FOLD(v, 1, ADD);
  return v[0];
}
INLINE int32_t max_lane(vi v) {
  FOLD(v, 1, max_int);
  return v[0];
}

INLINE vf from_float16(vhalves bits) {
#if LANES == 16
  return _mm512_cvtph_ps((__m256i)bits);
#elif LANES == 8
  return _mm256_cvtph_ps((__m128i)bits);
#else
  vi wide = CONVERT(bits, vi), size = (wide & 0x7fff) << 13;
  vi finite = (vi)((vf)size * 0x1p112f);
  return (vf)(choose_int(size >= 0x0f800000, size | 0x7f800000, finite) | (wide & 0x8000) << 16);
#endif
}

INLINE vhalves to_float16(vf v) {
#if LANES == 16
  return (vhalves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif LANES == 8
  return (vhalves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  vi size = magnitude(v), normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  vi bits = choose_int(size < 0x38800000, (vi)((vf)size + 0.5f) - 0x3f000000, normal);  // the sum rounds a subnormal
  bits = choose_int(size >= 0x47800000, 0x7c00 | ((size > 0x7f800000) & 0x200), bits);
  return CONVERT(bits | ((vi)v >> 16 & 0x8000), vhalves);
#endif
}
