// One new token for each sequence. The time goes to reading the cache.
#pragma once
#include "heads.h"

// The query heads of one task. They share a key head, which is then read once for all of them.
#define MOST_HEADS (LANES == 16 ? 4 : 2)

// scores[h] = keys @ queries[h], four keys at a time.
INLINE void score(int dtype, int heads, float *scores, int64_t stride, const float *queries, const void *keys,
                  int64_t count, int64_t size) {
  for (int64_t t = 0; t < count; t += 4) {
    vf sums[MOST_HEADS][4] = {0};
    EACH_VECTOR(i, size) {
      UNROLL for (int j = 0; j < 4; j++) {
        const char *from = element(keys, dtype, MIN(t + j, count - 1) * size + i);
        __builtin_prefetch(from + 4096);
        const vf key = load_some(dtype, from, size - i);
        UNROLL for (int h = 0; h < heads; h++)
          sums[h][j] = multiply_add(key, AT(queries, h * ROUND_UP(size, LANES) + i), sums[h][j]);
      }
    }
    UNROLL for (int h = 0; h < heads; h++) {
      const vf even = ADD_ZIPPED(sums[h][0], sums[h][2]), odd = ADD_ZIPPED(sums[h][1], sums[h][3]);
      vf four = ADD_ZIPPED(even, odd);
      FOLD(four, 4, ADD);
      memcpy(scores + h * stride + t, &four, 4 * sizeof(float));
    }
  }
}

// lines[h] = weights[h] @ values, four vectors of channels at a time.
INLINE void mix(int dtype, int heads, float *lines, const float *weights, int64_t stride, const void *values,
                int64_t count, int64_t size) {
  for (int64_t i = 0; i < size; i += 4 * LANES) {
    vf sums[MOST_HEADS][4] = {0};
    for (int64_t t = 0; t < count; t++) {
      UNROLL for (int j = 0; j < 4; j++) {
        if (i + j * LANES >= size) continue;
        const char *from = element(values, dtype, t * size + i + j * LANES);
        __builtin_prefetch(from + 4096);
        const vf value = load_some(dtype, from, size - i - j * LANES);
        UNROLL for (int h = 0; h < heads; h++)
          sums[h][j] = multiply_add(value, splat(weights[h * stride + t]), sums[h][j]);
      }
    }
    UNROLL for (int h = 0; h < heads; h++) UNROLL
      for (int j = 0; j < 4; j++)
        if (i + j * LANES < size) AT(lines, h * ROUND_UP(size, LANES) + i + j * LANES) = sums[h][j];
  }
}

// Turns scores into weights, and returns their sum. It is 0 if the mask hides every token.
static float weigh(const Attention *job, int64_t sequence, float *scores, int64_t count) {
  const float scale = job->scale;
  EACH_VECTOR(t, count) AT(scores, t) *= scale;
  if (!job->mask) return exponentiate(scores, count);
  EACH_VECTOR(t, count) AT(scores, t) += mask_at(job, sequence, 0, t, count - t);
  for (int64_t t = 0; t < count; t++)
    if (scores[t] != HIDDEN) return exponentiate(scores, count);
  memset(scores, 0, count * sizeof(float));
  return 0;
}

typedef struct {
  const Attention *job;
  int64_t heads;  // of one task
} Share;

static void attend_heads(const void *context, int64_t number, void *scratch) {
  const Attention *job = ((const Share *)context)->job;
  const int64_t each = ((const Share *)context)->heads, group = job->heads / job->kv_heads, parts = CDIV(group, each);
  const int64_t sequence = number / parts / job->kv_heads, kv_head = number / parts % job->kv_heads, dtype = job->dtype;
  const int64_t first = kv_head * group + number % parts * each, heads = MIN(each, group - number % parts * each);
  const int64_t size = job->size, width = ROUND_UP(size, LANES), count = job->length + 1,
                stride = ROUND_UP(count, LANES);
  float *lines = scratch, *spare = lines + MOST_HEADS * width, *scores = spare + 2 * width, sums[MOST_HEADS];
  for (int64_t h = 0; h < heads; h++) read_turned(job, sequence, 0, first + h, lines + h * width, spare);
  UNROLL for (int n = 1; n <= MOST_HEADS; n++)
    if (n == heads)
      WITH_FLOAT_DTYPE(dtype, score, n, scores, stride, lines, cached(job, 0, sequence, kv_head, 0), count, size);
  for (int64_t h = 0; h < heads; h++) sums[h] = weigh(job, sequence, scores + h * stride, count);
  UNROLL for (int n = 1; n <= MOST_HEADS; n++)
    if (n == heads)
      WITH_FLOAT_DTYPE(dtype, mix, n, lines, scores, stride, cached(job, 1, sequence, kv_head, 0), count, size);
  for (int64_t h = 0; h < heads; h++) {
    EACH_VECTOR(i, size) AT(lines, h * width + i) /= sums[h] ? sums[h] : 1;
    write_floats(output_of(job, sequence, 0, first + h), dtype, lines + h * width, size);
  }
}

static int attend_one(const Attention *job, int64_t threads) {
  const int64_t group = job->heads / job->kv_heads, pairs = job->batch * job->kv_heads;
  const Share share = {job, MIN(CDIV(group, CDIV(threads, pairs)), MOST_HEADS)};  // fewer, if a thread would be idle
  const int64_t floats = (MOST_HEADS + 2) * ROUND_UP(job->size, LANES) + MOST_HEADS * ROUND_UP(job->length + 1, LANES);
  return run_tasks(attend_heads, &share, pairs * CDIV(group, share.heads), floats * sizeof(float), threads);
}
