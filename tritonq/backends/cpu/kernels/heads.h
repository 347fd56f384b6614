// Find the heads of an attention job, and read its queries and keys.
#pragma once
#include "quantize.h"

#define HIDDEN (-__builtin_inff())

INLINE void *cached(const Attention *job, int is_value, int64_t sequence, int64_t head, int64_t position) {
  const int64_t row = ((is_value * job->batch + sequence) * job->kv_heads + head) * job->room + position;
  return element(job->store, job->dtype, row * job->size);
}

// `head` counts through the queries, the keys and the values.
INLINE void *projected(const Attention *job, int64_t sequence, int64_t token, int64_t head) {
  const int64_t row = (sequence * job->tokens + token) * (job->heads + 2 * job->kv_heads) + head;
  return element(job->qkv, job->dtype, row * job->size);
}

INLINE void *output_of(const Attention *job, int64_t sequence, int64_t token, int64_t head) {
  return element(job->out, job->dtype, ((sequence * job->tokens + token) * job->heads + head) * job->size);
}

// Reads a query or key head into `line`, normalised and turned. `spare` has room for two lines.
static void read_turned(const Attention *job, int64_t sequence, int64_t token, int64_t head, float *line,
                        float *spare) {
  const int64_t half = job->turned / 2, dtype = job->dtype, at = sequence * job->rotary_stride + token * job->turned;
  read_line(SET, line, projected(job, sequence, token, head), dtype, job->size);
  if (job->has_norms && head < job->heads)
    normalize(line, job->size,
              (Norm){RMS, job->query_weight, NULL, job->query_dtype, job->query_eps, job->query_offset});
  else if (job->has_norms)
    normalize(line, job->size, (Norm){RMS, job->key_weight, NULL, job->key_dtype, job->key_eps, job->key_offset});
  if (!job->cos) return;
  float *straight = spare + ROUND_UP(job->size, LANES);
  EACH_VECTOR(i, half) AT(spare, i) = -load_some(FLOAT32, line + half + i, half - i);
  EACH_VECTOR(i, half) store_some(FLOAT32, spare + half + i, AT(line, i), half - i);
  read_line(MULTIPLY_BY, spare, element(job->sin, dtype, at), dtype, job->turned);
  read_line(SET, straight, element(job->cos, dtype, at), dtype, job->turned);
  EACH_VECTOR(i, job->turned)
    AT(line, i) = choose(LANE < (int32_t)(job->turned - i), AT(line, i) * AT(straight, i) + AT(spare, i), AT(line, i));
}

// What the mask adds to the scores of one query for up to LANES keys, from `first` on.
INLINE vf mask_at(const Attention *job, int64_t sequence, int64_t token, int64_t first, int64_t count) {
  const int64_t at = sequence * job->mask_stride + token * job->mask_token_stride + first;
  if (job->mask_dtype != BOOL) return load_some(job->dtype, element(job->mask, job->dtype, at), count);
  return choose(load_some(INT8, element(job->mask, INT8, at), count) != 0, splat(0), splat(HIDDEN));
}
