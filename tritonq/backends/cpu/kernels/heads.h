// Find the heads of an attention call in its input and in the cache, and read and write them.
#pragma once
#include "quantize.h"

#define HIDDEN (-__builtin_inff())

// The keys that one new token may see lie from `first` up to `end`. Within them, the mask may still have a say.
typedef struct {
  int32_t first, end, is_masked;
} Span;

// All that the tasks of one attention call share.
typedef struct {
  Attention spec;
  Storage storage;
  Positions positions;
  const Pages *pages;
  int64_t start, length, sequences, tokens, dtype;
  int64_t group;  // the query heads of one key head
  int64_t width;  // of a head in scratch memory
  const void *qkv;
  void *out;
  Span *spans;  // for each row
} Heads;

// Its new tokens are the input's rows from `row` on. They follow `length` tokens in the cache.
typedef struct {
  int64_t row, tokens, length, base;
  const int64_t *slots;
} Sequence;

INLINE Sequence sequence_of(const Heads *job, int64_t number) {
  const Storage *storage = &job->storage;
  if (!job->pages)
    return (Sequence){number * job->tokens, job->tokens, job->length,
                      number * storage->sequence_stride + job->start * storage->slot_stride};
  const int64_t *rows = job->pages->query_starts + number, *keys = job->pages->key_starts + number;
  const int64_t tokens = rows[1] - rows[0];
  return (Sequence){rows[0], tokens, keys[1] - keys[0] - tokens, 0, job->pages->slots + keys[0]};
}

// The keys, or the values, of one head of one sequence.
typedef struct {
  char *first;
  int64_t stride;  // in bytes
  const int64_t *slots;
} Entries;

INLINE Entries entries_of(const Heads *job, void *memory, Sequence sequence, int64_t kv_head) {
  const Storage *storage = &job->storage;
  return (Entries){element(memory, storage->dtype, sequence.base + kv_head * storage->head_stride),
                   storage->slot_stride * size_of(storage->dtype), sequence.slots};
}

INLINE char *entry(Entries entries, int64_t token) {
  return entries.first + (entries.slots ? entries.slots[token] : token) * entries.stride;
}

// An entry of an int8 cache has its scale behind its codes.
INLINE float scale_of(const char *entry, int64_t size) {
  float scale;
  memcpy(&scale, entry + size, sizeof(float));
  return scale;
}

// The Hadamard rotation of an int8 cache, which is its own inverse. Its block is the largest power of two that fits.
static void rotate_head(float *line, int64_t size) {
  const int64_t block = size & -size;
  const float factor = 1 / __builtin_sqrt(block);
  EACH_VECTOR(i, size) AT(line, i) = butterflies(AT(line, i), block);
  for (int64_t distance = LANES; distance < block; distance *= 2) {
    EACH_VECTOR(i, size) {
      if (i & distance) continue;
      const vf low = AT(line, i), high = AT(line, i + distance);
      AT(line, i) = low + high, AT(line, i + distance) = low - high;
    }
  }
  EACH_VECTOR(i, size) AT(line, i) *= factor;
}

// It overwrites `line`.
static void write_entry(const Heads *job, char *to, float *line) {
  const int64_t size = job->spec.size;
  if (job->storage.dtype != INT8) return write_floats(to, job->storage.dtype, line, size);
  rotate_head(line, size);
  vi peak = {0};
  EACH_VECTOR(i, size) peak = max_int(peak, magnitude(AT(line, i)));
  const float scale = scale_for(NULL, max_lane(peak));
  write_codes((int8_t *)to, line, size, 1 / scale, 0);
  memcpy(to + size, &scale, sizeof(float));
}

// `head` counts through the queries, the keys and the values.
INLINE void *projected(const Heads *job, int64_t row, int64_t head) {
  const int64_t heads = job->spec.heads + (job->spec.is_cross ? 0 : 2 * job->spec.kv_heads);
  return element(job->qkv, job->dtype, (row * heads + head) * job->spec.size);
}

// The norm covers this head alone, or all the heads of its kind, of which it is number `index`.
static void normalize_head(const Heads *job, float *line, const Norm *norm, int64_t row, int64_t head, int64_t index) {
  const int64_t size = job->spec.size, width = norm->width;
  if (width == size) return normalize(line, norm);
  const void *whole = projected(job, row, head - index);
  vf squares = {0};
  EACH_VECTOR(i, width) {
    const vf v = load_some(job->dtype, element(whole, job->dtype, i), width - i);
    squares = multiply_add(v, v, squares);
  }
  weigh_line(line, size, 1 / __builtin_sqrtf(sum_lanes(squares) / width + (float)norm->eps), norm, index * size);
}

// Reads a query or key head into `line`, normalised and turned. `spare` has room for two lines.
static void read_turned(const Heads *job, int64_t row, int64_t head, float *line, float *spare) {
  const Positions *positions = &job->positions;
  const int64_t heads = job->spec.heads, turned = positions->turned, half = turned / 2;
  const Norm *norm = head < heads ? job->spec.query_norm : job->spec.key_norm;
  read_line(SET, line, projected(job, row, head), job->dtype, job->spec.size);
  if (norm) normalize_head(job, line, norm, row, head, head < heads ? head : head - heads);
  if (!turned) return;
  if (job->spec.turns_pairs) {
    EACH_VECTOR(i, turned) AT(spare, i) = SWAP_LANES(AT(line, i), 1) * choose((LANE & 1) != 0, splat(1), splat(-1));
  } else {
    EACH_VECTOR(i, half) AT(spare, i) = -load_some(FLOAT32, line + half + i, half - i);
    EACH_VECTOR(i, half) store_some(FLOAT32, spare + half + i, AT(line, i), half - i);
  }
  const int64_t dtype = positions->rotary_dtype, at = row % positions->rotary_rows * turned;
  float *straight = spare + job->width;
  read_line(MULTIPLY_BY, spare, element(positions->sin, dtype, at), dtype, turned);
  read_line(SET, straight, element(positions->cos, dtype, at), dtype, turned);
  EACH_VECTOR(i, turned)
    AT(line, i) = choose(LANE < (int32_t)(turned - i), AT(line, i) * AT(straight, i) + AT(spare, i), AT(line, i));
}

// Reads a query so that its product with a stored key, plus the result of this function, is their score.
static float read_query(const Heads *job, int64_t row, int64_t head, float *line, float *spare) {
  const int64_t size = job->spec.size;
  const float scale = job->spec.scale * (job->positions.query_scale ? job->positions.query_scale[row] : 1);
  const float *offset = job->storage.key_offset;
  read_turned(job, row, head, line, spare);
  vf shift = {0};
  EACH_VECTOR(i, size) {
    AT(line, i) *= scale;
    if (offset) shift += AT(line, i) * load_some(FLOAT32, offset + head / job->group * size + i, size - i);
  }
  if (job->storage.dtype == INT8) rotate_head(line, size);
  return sum_lanes(shift);
}

// A sink is a score without a value.
INLINE float sink_of(const Heads *job, int64_t head) {
  const int dtype = job->spec.sinks_dtype;
  return job->spec.sinks ? load_some(dtype, element(job->spec.sinks, dtype, head), 1)[0] : HIDDEN;
}

INLINE vf capped(vf scores, float cap) {
  if (!cap) return scores;
  return cap * hyperbolic_tangent(scores * (1 / cap));
}

// `line` has the weighted sum of the values, and `sum` that of the weights. A query that sees nothing gives zeros.
static void write_output(const Heads *job, int64_t row, int64_t head, float *line, float sum) {
  const int64_t size = job->spec.size;
  const float inverse = sum ? 1 / sum : 0;
  EACH_VECTOR(i, size) AT(line, i) *= inverse;
  if (job->storage.dtype == INT8) rotate_head(line, size);
  write_floats(element(job->out, job->dtype, (row * job->spec.heads + head) * size), job->dtype, line, size);
}

// What the mask adds to the scores of one row for up to LANES keys, from `first` on.
INLINE vf mask_at(const Heads *job, int64_t row, int64_t first) {
  const Positions *positions = &job->positions;
  const int64_t dtype = positions->mask_dtype, count = positions->mask_width - first;
  const int64_t at = row / job->tokens * positions->mask_stride + row % job->tokens * positions->mask_token_stride;
  if (dtype != BOOL) return load_some(dtype, element(positions->mask, dtype, at + first), count);
  return choose(load_some(INT8, (const char *)positions->mask + at + first, count) != 0, splat(0), splat(HIDDEN));
}

// The same for the bias, which each head has its own of.
INLINE vf bias_at(const Heads *job, int64_t row, int64_t head, int64_t first) {
  const int64_t dtype = job->positions.bias_dtype, width = job->positions.bias_width;
  const int64_t at = (head * job->tokens + row % job->tokens) * width + first;
  return load_some(dtype, element(job->positions.bias, dtype, at), width - first);
}
