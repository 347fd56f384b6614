// A decode step: turn the query and the key, append the key and the value to the cache, and attend, all in fp32.
#pragma once
#include "quantize.h"

// The query heads of one task. They share a key head, which is then read once for all of them.
#define MOST_HEADS 4
// The keys and values of a shorter cache, summed over the heads, are read before a second thread has started.
#define LEAST_SHARED_VALUES 16384

INLINE void *cached(const Attention *job, int is_value, int64_t sequence, int64_t head, int64_t position) {
  const int64_t row = ((is_value * job->batch + sequence) * job->kv_heads + head) * job->room + position;
  return element(job->store, job->dtype, row * job->size);
}

// `head` counts through the queries, the keys and the values.
INLINE void *projected(const Attention *job, int64_t sequence, int64_t head) {
  return element(job->qkv, job->dtype, (sequence * (job->heads + 2 * job->kv_heads) + head) * job->size);
}

// Reads a query or key head into `line`, normalised and turned. `spare` has room for two lines.
static void read_turned(const Attention *job, int64_t sequence, int64_t head, float *line, float *spare) {
  const int64_t half = job->turned / 2, dtype = job->dtype, at = sequence * job->rotary_stride;
  read_line(SET, line, projected(job, sequence, head), dtype, job->size);
  if (job->has_norms && head < job->heads)
    normalize(line, job->size, (Norm){RMS, job->query_weight, NULL, job->query_dtype, job->query_eps, job->query_offset});
  else if (job->has_norms)
    normalize(line, job->size, (Norm){RMS, job->key_weight, NULL, job->key_dtype, job->key_eps, job->key_offset});
  if (!job->cos) return;
  float *straight = spare + ROUND_UP(job->size, LANES);
  for (int64_t i = 0; i < half; i++) spare[i] = -line[half + i], spare[half + i] = line[i];
  read_line(MULTIPLY_BY, spare, element(job->sin, dtype, at), dtype, job->turned);
  read_line(SET, straight, element(job->cos, dtype, at), dtype, job->turned);
  EACH_VECTOR(i, job->turned)
    AT(line, i) = choose(LANE < (int32_t)(job->turned - i), AT(line, i) * AT(straight, i) + AT(spare, i), AT(line, i));
}

static void append(const void *context, int64_t number, void *scratch) {
  const Attention *job = context;
  const int64_t sequence = number / job->kv_heads, head = number % job->kv_heads;
  float *line = scratch;
  read_turned(job, sequence, job->heads + head, line, line + ROUND_UP(job->size, LANES));
  write_floats(cached(job, 0, sequence, head, job->length), job->dtype, line, job->size);
  memcpy(cached(job, 1, sequence, head, job->length), projected(job, sequence, job->heads + job->kv_heads + head),
         job->size * size_of(job->dtype));
}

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
        UNROLL for (int h = 0; h < heads; h++) sums[h][j] = multiply_add(value, splat(weights[h * stride + t]), sums[h][j]);
      }
    }
    UNROLL for (int h = 0; h < heads; h++)
      UNROLL for (int j = 0; j < 4; j++)
        if (i + j * LANES < size) AT(lines, h * ROUND_UP(size, LANES) + i + j * LANES) = sums[h][j];
  }
}

// Turns scores into weights, and returns their sum. It is 0 if the mask hides every token.
static float weigh(const Attention *job, int64_t sequence, float *scores, int64_t count) {
  const float scale = job->scale;
  EACH_VECTOR(t, count) AT(scores, t) *= scale;
  if (!job->mask) return exponentiate(scores, count);
  const int8_t *mask = element(job->mask, job->mask_dtype == BOOL ? INT8 : job->dtype, sequence * job->mask_stride);
  if (job->mask_dtype == BOOL)
    EACH_VECTOR(t, count) AT(scores, t) += choose(load_some(INT8, mask + t, count - t) != 0, splat(0), splat(-__builtin_inff()));
  else
    read_line(ADD_TO, scores, mask, job->dtype, count);
  for (int64_t t = 0; t < count; t++)
    if (scores[t] != -__builtin_inff()) return exponentiate(scores, count);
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
  const int64_t size = job->size, width = ROUND_UP(size, LANES), count = job->length + 1, stride = ROUND_UP(count, LANES);
  float *lines = scratch, *spare = lines + MOST_HEADS * width, *scores = spare + 2 * width, sums[MOST_HEADS];
  for (int64_t h = 0; h < heads; h++) read_turned(job, sequence, first + h, lines + h * width, spare);
  UNROLL for (int n = 1; n <= MOST_HEADS; n++)
    if (n == heads) WITH_FLOAT_DTYPE(dtype, score, n, scores, stride, lines, cached(job, 0, sequence, kv_head, 0), count, size);
  for (int64_t h = 0; h < heads; h++) sums[h] = weigh(job, sequence, scores + h * stride, count);
  UNROLL for (int n = 1; n <= MOST_HEADS; n++)
    if (n == heads) WITH_FLOAT_DTYPE(dtype, mix, n, lines, scores, stride, cached(job, 1, sequence, kv_head, 0), count, size);
  for (int64_t h = 0; h < heads; h++) {
    EACH_VECTOR(i, size) AT(lines, h * width + i) /= sums[h] ? sums[h] : 1;
    write_floats(element(job->out, dtype, (sequence * job->heads + first + h) * size), dtype, lines + h * width, size);
  }
}

int attend(const Attention *job) {
  const int64_t width = ROUND_UP(job->size, LANES), group = job->heads / job->kv_heads, pairs = job->batch * job->kv_heads;
  const int64_t threads = job->batch * job->heads * job->length * job->size < LEAST_SHARED_VALUES ? 1 : job->threads;
  // Fewer heads to a task, if the threads would otherwise not all have one.
  const Share share = {job, MIN(CDIV(group, CDIV(threads, pairs)), LANES == 16 ? MOST_HEADS : 2)};
  const int64_t floats = (MOST_HEADS + 2) * width + MOST_HEADS * ROUND_UP(job->length + 1, LANES);
  return run_tasks(append, job, pairs, 3 * width * sizeof(float), 1) ||
         run_tasks(attend_heads, &share, pairs * CDIV(group, share.heads), floats * sizeof(float), threads);
}
