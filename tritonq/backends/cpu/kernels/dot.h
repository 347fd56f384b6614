// Products of bytes on each instruction set. A dot adds four of them to each lane.
//
// Sums of codes may wrap on the way to a result that fits, so the library is compiled with -fwrapv.
#pragma once
#include "vector.h"

// x86 takes a dot's first operand as unsigned. That one must have FLIP xored in, and the caller takes BIAS times the
// sum of the second operand away again.
#if defined(__AVX2__)
#define BIAS 128
#else
#define BIAS 0
#endif
#define FLIP ((int32_t)(BIAS * 0x01010101u))

// Without VNNI, x86 adds each pair of products in int16, where the sum can saturate.
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
#define SATURATES 1
#else
#define SATURATES 0
#endif

#if LANES == 16
#define X86(name, ...) ((vi)_mm512_##name(__VA_ARGS__))
#else
#define X86(name, ...) ((vi)_mm256_##name(__VA_ARGS__))
#endif
typedef VECTOR(long long, BYTES) vraw;  // as the intrinsics take it
typedef VECTOR(int8_t, BYTES) vbytes;

INLINE vpairs even_bytes(vi v) { return ((vpairs)v << 8) >> 8; }
INLINE vpairs odd_bytes(vi v) { return (vpairs)v >> 8; }

// It is exact unless it SATURATES.
INLINE vi dot(vi acc, vi a, vi b) {
#if defined(__AVX512VNNI__)
  return X86(dpbusd_epi32, (vraw)acc, (vraw)a, (vraw)b);
#elif defined(__AVXVNNI__)
  return X86(dpbusd_avx_epi32, (vraw)acc, (vraw)a, (vraw)b);
#elif SATURATES
  return acc + X86(madd_epi16, (vraw)X86(maddubs_epi16, (vraw)a, (vraw)b), (vraw)splat_int(0x00010001));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (vi)vdotq_s32((int32x4_t)acc, (int8x16_t)a, (int8x16_t)b);
#else
  vi even = (vi)(even_bytes(a) * even_bytes(b)), odd = (vi)(odd_bytes(a) * odd_bytes(b));
  return acc + ((even << 16) >> 16) + (even >> 16) + ((odd << 16) >> 16) + (odd >> 16);
#endif
}

// Adds two products of int16 to each lane.
INLINE vi dot_pairs(vi acc, vi a, vi b) {
#if defined(__AVX512VNNI__)
  return X86(dpwssd_epi32, (vraw)acc, (vraw)a, (vraw)b);
#elif defined(__AVXVNNI__)
  return X86(dpwssd_avx_epi32, (vraw)acc, (vraw)a, (vraw)b);
#elif defined(__AVX2__)
  return acc + X86(madd_epi16, (vraw)a, (vraw)b);
#else
  return acc + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
}

// It is always exact. Where a dot SATURATES, the weights get no FLIP, and `symmetric` promises an input with no -128.
INLINE vi exact_dot(vi acc, vi weights, vi input, int symmetric) {
#if SATURATES
  if (!symmetric)
    return acc + X86(madd_epi16, (vraw)even_bytes(weights), (vraw)even_bytes(input)) +
           X86(madd_epi16, (vraw)odd_bytes(weights), (vraw)odd_bytes(input));
#if LANES == 16
  input = X86(mask_sub_epi8, (vraw)input, _mm512_movepi8_mask((vraw)weights), (vraw){0}, (vraw)input);
#else
  input = X86(sign_epi8, (vraw)input, (vraw)weights);
#endif
  return dot(acc, X86(abs_epi8, (vraw)weights), input);  // 2 * 128 * 127 fits int16
#else
  return dot(acc, weights ^ FLIP, input);
#endif
}

// A bit for each lane whose weights could make a dot saturate: 255 times the sum of a pair fits int16 up to 128.
INLINE uint64_t large_lanes(vi weights) {
#if SATURATES
  const vi sums = X86(abs_epi16, (vraw)X86(maddubs_epi16, (vraw)splat_int(0x01010101), (vraw)weights));
  return lane_bits((vi)((vpairs)sums > 128) != 0);
#else
  return 0;
#endif
}

INLINE int32_t sum_codes(const int8_t *codes, int64_t count) {
  const vi ones = splat_int(0x01010101);
  vi even = {0}, odd = {0};
  int64_t i = 0;
  for (; i + 2 * BYTES <= count; i += 2 * BYTES) {
    even = dot(even, ones, *(const vi *)(codes + i));
    odd = dot(odd, ones, *(const vi *)(codes + i + BYTES));
  }
  for (; i < count; i += BYTES) even = dot(even, ones, load_bytes(codes + i, count - i));
  return sum_int_lanes(even + odd);
}
