// The activations, to within a few fp32 roundings. NaN stays NaN.
#pragma once
#include "lines.h"

// Splits y into n * ln(2) + r. Returns exp(r) - 1, and sets `power` to 2**n, which is 0 or infinity at the extremes.
INLINE vf reduced_expm1(vf y, vf *power) {
  y = clamp(y, -88.0f, 89.0f);
  vf shifted = multiply_add(y, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
  vf r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), y));
  static const float TAYLOR[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f};
  vf series = splat(1 / 5040.0f);
  UNROLL for (int i = 0; i < 6; i++)
    series = multiply_add(series, r, splat(TAYLOR[i]));
  *power = (vf)(((vi)shifted + 127) << 23);
  return series * r;
}

INLINE vf exponential(vf y) {
  vf power, rest = reduced_expm1(y, &power);
  return (rest + 1.0f) * power;
}

INLINE vf exponential_less_one(vf y) {  // for y <= 0
  vf power, rest = reduced_expm1(y, &power);
  return multiply_add(rest, power, power - 1.0f);
}

INLINE vf times_sigmoid(vf factor, vf y) { return factor / (1.0f + exponential(-y)); }

INLINE vf hyperbolic_tangent(vf y) {
  vf decay = exponential_less_one(-2.0f * (vf)magnitude(y));
  return choose(y < 0.0f, decay, -decay) / (decay + 2.0f);
}

// By formula 7.1.26 of Abramowitz and Stegun, whose erf is within 1.5e-7.
INLINE vf gelu(vf y) {
  static const float TERMS[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  vf z = (vf)magnitude(y) * 0.70710678f, t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1.0f));
  vf series = splat(1.061405429f);
  UNROLL for (int i = 0; i < 4; i++)
    series = multiply_add(series, t, splat(TERMS[i]));
  vf tail = 0.5f * series * t * exponential(-z * z);
  return y * choose(y < 0.0f, tail, 1.0f - tail);
}

static void activate(float *line, int64_t count, int activation, float param) {
#define CASE(name, formula)  \
  case name:                 \
    EACH_VECTOR(i, count) {  \
      vf y = AT(line, i);    \
      AT(line, i) = formula; \
    }                        \
    break
  switch (activation) {
    CASE(RELU, choose(y < 0.0f, splat(0), y));
    CASE(RELU6, clamp(y, 0, 6));
    CASE(LEAKY_RELU, choose(y < 0.0f, y * param, y));
    CASE(TANH, hyperbolic_tangent(y));
    CASE(SIGMOID, times_sigmoid(splat(1), y));
    CASE(HARDSWISH, y * clamp(y + 3.0f, 0, 6) / 6.0f);
    CASE(ELU, choose(y < 0.0f, param * exponential_less_one(y), y));
    CASE(GELU, gelu(y));
    CASE(GELU_TANH, times_sigmoid(y, 1.59576912f * y * (1.0f + 0.044715f * y * y)));  // (1 + tanh(u)) / 2 = sigmoid(2u)
    CASE(SILU, times_sigmoid(y, y));
  }
#undef CASE
}

// Turns `line` into exp(line - max(line)), and returns the sum of that.
static float exponentiate(float *line, int64_t count) {
  for (int64_t i = count; i % LANES; i++) line[i] = -__builtin_inff();
  vf peak = AT(line, 0), sum = {0};
  EACH_VECTOR(i, count) peak = larger(AT(line, i), peak);
  FOLD(peak, 1, larger);
  EACH_VECTOR(i, count) sum += AT(line, i) = exponential(AT(line, i) - peak);
  return sum_lanes(sum);
}
