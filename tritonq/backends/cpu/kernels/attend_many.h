// Sequences with many new tokens. A task takes a block of the queries of one key head through the keys, a stretch at a
// time, and keeps a running maximum and sum, as FlashAttention does (Dao et al., 2022). The lanes of every vector are
// queries, so the softmax needs no shuffles, and the keys and values are only broadcast.
//
// Both products are in int16, which has twice the rate of fp32. Each query, key and value is scaled to a length of
// UNIT, and a stretch's weights to a sum of UNIT, so no sum can overflow. That is finer than fp16.
#pragma once
#include "attend_few.h"
#include "tiles.h"

#define KEYS 96  // of one stretch
#define TILE 6
#define UNIT 32000.0f

typedef vf Queries[PANEL_VECTORS];
typedef vi Pairs[PANEL_VECTORS];  // two int16 for each query

// out[j] = out[j] * decay + scale * sum over k of pairs[j * across + k * along] . in[k], for j below `count`, rounded
// up to whole tiles. Without `decay`, it starts from zeros, and has a scale for each j as well.
INLINE void accumulate_vectors(int vectors, Queries *out, const vf *decay, const vf *scale, const float *scales,
                               const int32_t *pairs, int64_t across, int64_t along, const Pairs *in, int64_t count,
                               int64_t depth) {
  for (int64_t first = 0; first < count; first += TILE, out += TILE, pairs += TILE * across) {
    vi sums[TILE][PANEL_VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++) UNROLL
      for (int j = 0; j < TILE; j++) UNROLL
        for (int i = 0; i < vectors; i++)
          sums[j][i] = dot_pairs(sums[j][i], splat_int(pairs[j * across + k * along]), in[k][i]);
    UNROLL for (int j = 0; j < TILE; j++) UNROLL
      for (int i = 0; i < vectors; i++) {
        const vf product = CONVERT(sums[j][i], vf) * scale[i];
        if (decay)
          out[j][i] = multiply_add(out[j][i], decay[i], product);
        else
          out[j][i] = product * scales[first + j];
      }
  }
}

// The keys and values of one stretch of one head. `pairs` has [KEYS, width / 2] pairs of a key's channels, and then
// [KEYS / 2, width] pairs of one channel of two values.
typedef struct {
  float key_scales[KEYS], value_scales[KEYS];
  int32_t pairs[];
} Stretch;

static __attribute__((noinline)) void score_stretch(int vectors, Queries *scores, const vf *scale,
                                                    const Stretch *stretch, int64_t width, const Pairs *queries,
                                                    int64_t keys, int64_t size) {
  UNROLL for (int n = 1; n <= PANEL_VECTORS; n++)
    if (n == vectors)
      accumulate_vectors(n, scores, NULL, scale, stretch->key_scales, stretch->pairs, width / 2, 1, queries, keys,
                         CDIV(size, 2));
}

static __attribute__((noinline, nonnull)) void mix_stretch(int vectors, Queries *mixed, const vf *decay,
                                                           const vf *scale, const Stretch *stretch, int64_t width,
                                                           const Pairs *weights, int64_t keys, int64_t size) {
  UNROLL for (int n = 1; n <= PANEL_VECTORS; n++)
    if (n == vectors)
      accumulate_vectors(n, mixed, decay, scale, NULL, stretch->pairs + KEYS * width / 2, 1, width, weights, size,
                         CDIV(keys, 2));
}

// The low halves of its lanes are `v * factor`, rounded.
INLINE vi rounded(vf v, vf factor) { return (vi)multiply_add(v, factor, splat(0x1.8p23f)); }
INLINE vi paired(vi low, vi high) { return (low & 0xffff) | high << 16; }

// Writes a head as int16, in whole vectors, and returns its scale.
static float to_int16(void *to, float *line, int64_t size) {
  vf squares = {0};
  EACH_VECTOR(i, size) {
    AT(line, i) = choose(LANE < (int32_t)(size - i), AT(line, i), splat(0));
    squares = multiply_add(AT(line, i), AT(line, i), squares);
  }
  const float scale = __builtin_sqrtf(sum_lanes(squares)) / UNIT;
  EACH_VECTOR(i, size)
    *(vhalves *)((int16_t *)to + i) = CONVERT(rounded(AT(line, i), splat(scale ? 1 / scale : 0)), vhalves);
  return scale;
}

// exp(y) for y <= 0, to within 6e-5, which the rounding of a weight hides. It is 0 for a hidden key.
INLINE vf weight_of(vf y) {
  y = larger(splat(-88), y);
  const vf shifted = multiply_add(y, splat(1.44269504f), splat(0x1.8p23f + 127));
  const vf r = multiply_add(shifted - (0x1.8p23f + 127), splat(-0.693147181f), y);
  const vf series = multiply_add(multiply_add(r, splat(1 / 24.0f), splat(1 / 6.0f)), r, splat(0.5f));
  return multiply_add(multiply_add(series, r, splat(1)), r, splat(1)) * (vf)((vi)shifted << 23);
}

// What a task knows of each of its queries. Lanes past the last query repeat it.
typedef struct {
  ALIGNED int32_t row[PANEL], head[PANEL], first[PANEL], end[PANEL];
  float shift[PANEL], peak[PANEL], sum[PANEL];
  Span any, all;  // the keys that some of them see, and those that all do
} Lanes;

// Turns the products of one vector of queries with the keys from `key` on into their scores.
static void finish_scores(const Heads *job, const Lanes *lanes, int i, Queries *scores, int64_t key, int64_t keys) {
  const vi first = *(const vi *)(lanes->first + i * LANES), end = *(const vi *)(lanes->end + i * LANES);
  EACH_VECTOR(at, keys) {
    vi added[LANES] = {0};
    if (lanes->any.is_masked || job->positions.bias) {
      for (int n = 0, lane = i * LANES; n < LANES; n++, lane++) {
        vf sum = {0};
        if (lanes->any.is_masked) sum = mask_at(job, lanes->row[lane], key + at);
        if (job->positions.bias) sum += bias_at(job, lanes->row[lane], lanes->head[lane], key + at);
        added[n] = (vi)sum;
      }
      transpose(added);
    }
    for (int32_t n = 0, position = key + at; n < MIN(keys - at, LANES); n++, position++) {
      const vf score = capped(scores[at + n][i] + AT(lanes->shift, i * LANES), job->spec.soft_cap) + (vf)added[n];
      scores[at + n][i] = choose((position >= first) & (position < end), score, splat(HIDDEN));
    }
  }
}

// Each line has room for a tile that reaches past the last channel.
INLINE int64_t line_width(const Heads *job) { return ROUND_UP(job->spec.size + TILE, LANES); }

typedef struct {
  const Heads *job;
  int64_t blocks, stretches;  // the most that a key head of a sequence has
  Span *reaches;              // of each sequence
  int64_t stretch_bytes;
  char *packed;  // [sequences, kv_heads, stretches], from the one in which a sequence's reach starts
} Prompts;

INLINE Stretch *stretch_at(const Prompts *prompts, int64_t pair, int64_t key) {
  const int64_t number = key / KEYS - prompts->reaches[pair / prompts->job->spec.kv_heads].first / KEYS;
  return (Stretch *)(prompts->packed + (pair * prompts->stretches + number) * prompts->stretch_bytes);
}

static float pack_entry(const Heads *job, void *to, const char *from, float *line) {
  const int64_t size = job->spec.size;
  read_line(SET, line, from, job->storage.dtype, size);
  return to_int16(to, line, size) * (job->storage.dtype == INT8 ? scale_of(from, size) : 1);
}

static void pack_stretch(const void *context, int64_t number, void *scratch) {
  const Prompts *prompts = context;
  const Heads *job = prompts->job;
  const int64_t pair = number / prompts->stretches, kv_heads = job->spec.kv_heads, width = line_width(job);
  const Sequence sequence = sequence_of(job, pair / kv_heads);
  const Span reach = prompts->reaches[pair / kv_heads];
  const int64_t first = (reach.first / KEYS + number % prompts->stretches) * KEYS;
  if (first >= reach.end) return;
  const Entries keys = entries_of(job, job->storage.keys, sequence, pair % kv_heads);
  const Entries values = entries_of(job, job->storage.values, sequence, pair % kv_heads);
  Stretch *stretch = memset(stretch_at(prompts, pair, first), 0, prompts->stretch_bytes);
  float *line = scratch;
  uint16_t *value = (uint16_t *)(line + width);
  for (int64_t key = MAX(first, reach.first), j = key - first; j < KEYS && key < reach.end; key++, j++) {
    stretch->key_scales[j] = pack_entry(job, stretch->pairs + j * width / 2, entry(keys, key), line);
    stretch->value_scales[j] = pack_entry(job, value, entry(values, key), line);
    int32_t *to = stretch->pairs + KEYS * width / 2 + j / 2 * width;
    EACH_VECTOR(i, job->spec.size) *(vi *)(to + i) |= CONVERT(*(vhalves *)(value + i), vi) << j % 2 * 16;
  }
}

// Turns one vector of scores into weights that carry the values' scales. It returns what they have to be multiplied by.
INLINE vf weigh_stretch(Lanes *lanes, int i, Queries *scores, Pairs *weights, const float *scales, int64_t keys,
                        vf *decay) {
  vf peak = AT(lanes->peak, i * LANES), other = peak, sum = {0}, total = splat(1e-30f);
  if (keys % 2) scores[keys++][i] = splat(HIDDEN);
  for (int64_t j = 0; j < keys; j += 2) peak = larger(scores[j][i], peak), other = larger(scores[j + 1][i], other);
  peak = larger(peak, other), *decay = exponential(AT(lanes->peak, i * LANES) - peak);
  for (int64_t j = 0; j < keys; j++) {
    const vf weight = weight_of(scores[j][i] - peak);
    sum += weight, total += scores[j][i] = weight * scales[j];
  }
  const vf factor = UNIT / total;
  for (int64_t j = 0; j < keys; j += 2)
    weights[j / 2][i] = paired(rounded(scores[j][i], factor), rounded(scores[j + 1][i], factor));
  AT(lanes->peak, i * LANES) = peak, AT(lanes->sum, i * LANES) = AT(lanes->sum, i * LANES) * *decay + sum;
  return total / UNIT;
}

static void attend_queries(const void *context, int64_t number, void *scratch) {
  const Prompts *prompts = context;
  const Heads *job = prompts->job;
  const int64_t blocks = prompts->blocks, kv_head = number / blocks % job->spec.kv_heads;
  const Sequence sequence = sequence_of(job, number / blocks / job->spec.kv_heads);
  const int64_t group = job->group, size = job->spec.size, width = line_width(job);
  const int64_t query = (blocks - 1 - number % blocks) * PANEL;  // those that see the most keys come first
  const int64_t count = MIN(sequence.tokens * group - query, PANEL), vectors = CDIV(count, LANES);
  if (has_few(sequence) || count <= 0) return;
  Pairs *queries = scratch, *weights = queries + width;
  Queries *mixed = (Queries *)(weights + KEYS / 2), *scores = mixed + width, query_scale, decay, weight_scale;
  float *lines = (float *)(scores + KEYS), *line = lines + LANES * width, *spare = line + width;
  memset(mixed, 0, width * sizeof(Queries));
  memset(lines, 0, LANES * width * sizeof(float));

  Lanes lanes = {.any = {INT32_MAX, 0}, .all = {0, INT32_MAX}};
  vi square[LANES];
  for (int i = 0; i < vectors; i++) {
    for (int n = 0, lane = i * LANES; n < LANES; n++, lane++) {
      const int64_t item = query + MIN(lane, count - 1), row = sequence.row + item / group,
                    head = kv_head * group + item % group;
      const Span span = job->spans[row];
      lanes.row[lane] = row, lanes.head[lane] = head, lanes.first[lane] = span.first, lanes.end[lane] = span.end;
      lanes.shift[lane] = read_query(job, row, head, line, spare);
      query_scale[i][n] = to_int16(lines + n * width, line, size);
      lanes.peak[lane] = MAX(sink_of(job, head), -__FLT_MAX__), lanes.sum[lane] = sink_of(job, head) != HIDDEN;
      lanes.any =
          (Span){MIN(lanes.any.first, span.first), MAX(lanes.any.end, span.end), lanes.any.is_masked | span.is_masked};
      lanes.all = (Span){MAX(lanes.all.first, span.first), MIN(lanes.all.end, span.end)};
    }
    EACH_VECTOR(channel, CDIV(size, 2)) {
      UNROLL for (int n = 0; n < LANES; n++)
        square[n] = (vi)AT(lines, n * width + channel);
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++)
        queries[channel + n][i] = square[n];
    }
  }

  const int is_plain = !lanes.any.is_masked && !job->positions.bias && !job->spec.soft_cap && !job->storage.key_offset;
  for (int64_t key = lanes.any.first / KEYS * KEYS; key < lanes.any.end; key += KEYS) {
    const int64_t keys = MIN(lanes.any.end - key, KEYS);
    const Stretch *stretch = stretch_at(prompts, number / blocks, key);
    score_stretch(vectors, scores, query_scale, stretch, width, queries, keys, size);
    for (int i = 0; i < vectors; i++) {
      if (!is_plain || key < lanes.all.first || key + keys > lanes.all.end)
        finish_scores(job, &lanes, i, scores, key, keys);
      weight_scale[i] = weigh_stretch(&lanes, i, scores, weights, stretch->value_scales, keys, decay + i);
    }
    mix_stretch(vectors, mixed, decay, weight_scale, stretch, width, weights, keys, size);
  }

  for (int i = 0; i < vectors; i++) {
    EACH_VECTOR(channel, size) {
      UNROLL for (int n = 0; n < LANES; n++)
        square[n] = (vi)mixed[channel + n][i];
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++)
        AT(lines, n * width + channel) = (vf)square[n];
    }
    for (int n = 0, lane = i * LANES; n < LANES && lane < count; n++, lane++)
      write_output(job, lanes.row[lane], lanes.head[lane], lines + n * width, lanes.sum[lane]);
  }
}

static int attend_many(const Heads *job, int64_t most_tokens, int64_t threads) {
  const int64_t width = line_width(job), pairs = job->sequences * job->spec.kv_heads;
  Prompts prompts = {job, CDIV(most_tokens * job->group, PANEL), 0, calloc(job->sequences, sizeof(Span)),
                     sizeof(Stretch) + KEYS * width * sizeof(int32_t)};
  if (!prompts.reaches) return 1;
  for (int64_t i = 0; i < job->sequences; i++) {
    if (sequence_of(job, i).tokens <= FEW_TOKENS) continue;
    const Span reach = prompts.reaches[i] = reach_of(job, sequence_of(job, i));
    prompts.stretches = MAX(prompts.stretches, CDIV(reach.end, KEYS) - reach.first / KEYS);
  }
  prompts.packed = malloc(pairs * prompts.stretches * prompts.stretch_bytes);
  const int64_t bytes = 2 * (width + KEYS) * sizeof(Queries) + (LANES + 3) * width * sizeof(float);
  const int failed = !prompts.packed || run_tasks(pack_stretch, &prompts, pairs * prompts.stretches, bytes, threads) ||
                     run_tasks(attend_queries, &prompts, pairs * prompts.blocks, bytes, threads);
  free(prompts.packed), free(prompts.reaches);
  return failed;
}
