// What a panel's product needs to be exact: BIAS taken out, and the few dots that may have saturated done again.
#pragma once
#include "tiles.h"

// Where four codes of a weight row could make a dot saturate. Of Gaussian weights, that is about one place in fifty.
typedef struct {
  uint32_t column, k;
} Place;

// A bit for each four of up to 256 codes.
INLINE uint64_t large_places(const int8_t *codes, int64_t count) {
  uint64_t bits = 0;
  UNROLL for (int k = 0; k < 256; k += BYTES)
    if (k < count) bits |= large_lanes(load_bytes(codes + k, count - k)) << k / 4;
  return bits;
}

// Sets what BIAS adds to each column, lists those places, and returns their number. The list needs one place to spare.
static int64_t survey_weights(int32_t *excess, Place *places, const int8_t *weight, int64_t depth, int64_t columns) {
  Place *next = places;
  for (int64_t j = 0; j < columns; j++, weight += depth) {
    excess[j] = BIAS * sum_codes(weight, depth);
    for (int64_t k = 0; SATURATES && k < depth; k += 256) {
      uint64_t large = depth - k >= 256 ? large_places(weight + k, 256) : large_places(weight + k, depth - k);
      do {  // three at a time, as a branch on each would often be mispredicted
        UNROLL for (int i = 0; i < 3; i++) {
          *next = (Place){j, k + 4 * __builtin_ctzll(large | 1ull << 63)};
          next += large != 0, large &= large - 1;
        }
      } while (large);
    }
  }
  return next - places;
}

// Makes a panel's product exact. One code of a pair cannot saturate alone, so two dots replace the one that might have.
INLINE void correct_panel(int32_t *acc, const vi *panel, int64_t rows, const int8_t *weight, int64_t depth,
                          uint32_t step, const Place *places, int64_t count) {
  const int64_t vectors = CDIV(rows, LANES);
  for (const Place *at = places; at < places + count; at++) {
    const vi four = splat_int(load_quad(weight + at->column * depth + at->k)), even = four & 0x00ff00ff;
    const vi *input = panel + (step == 4 ? at->k / 4 : at->k / step) * vectors;  // the usual step needs no division
    vi *sums = (vi *)(acc + at->column * PANEL);
    for (int i = 0; i < MIN(vectors, PANEL_VECTORS); i++)
      sums[i] = dot(dot(sums[i], input[i], even), input[i], four ^ even) - dot((vi){0}, input[i], four);
  }
}
