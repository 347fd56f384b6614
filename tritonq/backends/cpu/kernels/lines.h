// Move a line of values between a tensor of any dtype and fp32 scratch memory.
//
// Scratch always has room for whole vectors. In a tensor, no byte beyond the line is touched.
#pragma once
#include "vector.h"

// Calls BODY with the dtype as a constant, so that no loop in it tests the dtype.
#define WITH_FLOAT_DTYPE(dtype, BODY, ...)           \
  (dtype == FLOAT32    ? BODY(FLOAT32, __VA_ARGS__)  \
   : dtype == BFLOAT16 ? BODY(BFLOAT16, __VA_ARGS__) \
                       : BODY(FLOAT16, __VA_ARGS__))
#define WITH_CACHE_DTYPE(dtype, BODY, ...) \
  (dtype == INT8 ? BODY(INT8, __VA_ARGS__) : WITH_FLOAT_DTYPE(dtype, BODY, __VA_ARGS__))

INLINE int64_t size_of(int dtype) { return dtype == INT8 ? 1 : dtype == FLOAT32 || dtype == INT32 ? 4 : 2; }
INLINE void *element(const void *base, int dtype, int64_t index) { return (char *)base + index * size_of(dtype); }

INLINE vf load(int dtype, const void *from) {
  if (dtype == FLOAT32) return *(const vf *)from;
  if (dtype == BFLOAT16) return (vf)(CONVERT(*(const vhalves *)from, vu) << 16);
  if (dtype == FLOAT16) return from_float16(*(const vhalves *)from);
  if (dtype == INT32) return CONVERT(*(const vi *)from, vf);
  return CONVERT(CONVERT(*(const vcodes *)from, vi), vf);
}

// The first `count` values, then zeros.
INLINE vf load_some(int dtype, const void *from, int64_t count) {
  if (count >= LANES) return load(dtype, from);
  vi some = load_bytes(from, count * size_of(dtype));
  return load(dtype, &some);
}

// For int8, `v` holds whole numbers from -128 to 127.
INLINE void store(int dtype, void *to, vf v) {
  if (dtype == FLOAT32) *(vf *)to = v;
  if (dtype == FLOAT16) *(vhalves *)to = to_float16(v);
  if (dtype == INT8) *(vcodes *)to = CONVERT(CONVERT(v, vi), vcodes);
  if (dtype == BFLOAT16) {
    vu rounded = ((vu)v + 0x7fff + ((vu)v >> 16 & 1)) >> 16;
    *(vhalves *)to = CONVERT(choose_int(v == v, (vi)rounded, splat_int(0x7fc0)), vhalves);
  }
}

INLINE void store_some(int dtype, void *to, vf v, int64_t count) {
  if (count >= LANES) return store(dtype, to, v);
  vi some = {0};
  store(dtype, &some, v);
#if LANES == 16
  _mm512_mask_storeu_epi8(to, (1ull << count * size_of(dtype)) - 1, (__m512i)some);
#else
  memcpy(to, &some, count * size_of(dtype));
#endif
}

#define EACH_VECTOR(i, count) for (int64_t i = 0; i < (count); i += LANES)
#define AT(line, i) (*(vf *)((line) + (i)))

enum { SET, ADD_TO, MULTIPLY_BY };

INLINE void read_line_of(int dtype, int how, float *line, const void *from, int64_t count) {
  EACH_VECTOR(i, count) {
    vf v = load_some(dtype, element(from, dtype, i), count - i);
    if (how == ADD_TO) v += AT(line, i);
    if (how == MULTIPLY_BY) v *= AT(line, i);
    AT(line, i) = v;
  }
}

// `line` = `from`, += `from` or *= `from`.
INLINE void read_line(int how, float *line, const void *from, int dtype, int64_t count) {
  if (how == SET && dtype == INT8) return read_line_of(INT8, how, line, from, count);
  if (how == SET && dtype == INT32) return read_line_of(INT32, how, line, from, count);
  WITH_FLOAT_DTYPE(dtype, read_line_of, how, line, from, count);
}

INLINE void write_line_of(int dtype, void *to, const float *line, int64_t count) {
  EACH_VECTOR(i, count) store_some(dtype, element(to, dtype, i), AT(line, i), count - i);
}

INLINE void write_floats(void *to, int dtype, const float *line, int64_t count) {
  WITH_FLOAT_DTYPE(dtype, write_line_of, to, line, count);
}

INLINE vf round_half_even(vf v) { return (v + 0x1.8p23f) - 0x1.8p23f; }  // for |v| < 2**22

// clamp(round_half_even(line * inverse) + zero_point). NaN becomes the zero point.
INLINE void write_codes(int8_t *to, const float *line, int64_t count, float inverse, int32_t zero_point) {
  EACH_VECTOR(i, count) {
    vf steps = AT(line, i) * inverse;
    steps = clamp((vf)((vi)steps & (steps == steps)), -128.0f - zero_point, 127.0f - zero_point);
    store_some(INT8, to + i, round_half_even(steps) + (float)zero_point, count - i);
  }
}
