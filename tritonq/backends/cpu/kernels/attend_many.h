// Sequences with many new tokens. A task takes a block of the queries of one key head through the keys, a stretch at a
// time, and keeps a running maximum and sum, as FlashAttention does (Dao et al., 2022). The lanes of every vector are
// queries, so the softmax needs no shuffles, and the keys and values are only broadcast.
#pragma once
#include "attend_few.h"
#include "tiles.h"

#define KEYS 96  // of one stretch
#define TILE 6

typedef vf Queries[PANEL_VECTORS];

// out[j] = out[j] * decay + sum over k of scalars[j * across + k * along] * in[k], for j below `count`, rounded up to
// whole tiles. Without `decay`, it starts from zeros.
INLINE void accumulate_vectors(int vectors, Queries *out, const vf *decay, const float *scalars, int64_t across,
                               int64_t along, const Queries *in, int64_t count, int64_t depth) {
  for (int64_t first = 0; first < count; first += TILE, out += TILE, scalars += TILE * across) {
    vf sums[TILE][PANEL_VECTORS];
    UNROLL for (int j = 0; j < TILE; j++) UNROLL
      for (int i = 0; i < vectors; i++) sums[j][i] = decay ? out[j][i] * decay[i] : splat(0);
    for (int64_t k = 0; k < depth; k++) UNROLL
      for (int j = 0; j < TILE; j++) UNROLL
        for (int i = 0; i < vectors; i++)
          sums[j][i] = multiply_add(splat(scalars[j * across + k * along]), in[k][i], sums[j][i]);
    UNROLL for (int j = 0; j < TILE; j++) UNROLL
      for (int i = 0; i < vectors; i++) out[j][i] = sums[j][i];
  }
}

static void accumulate(int vectors, Queries *out, const vf *decay, const float *scalars, int64_t across, int64_t along,
                       const Queries *in, int64_t count, int64_t depth) {
  UNROLL for (int n = 1; n <= PANEL_VECTORS; n++)
    if (n == vectors) accumulate_vectors(n, out, decay, scalars, across, along, in, count, depth);
}

// What a task knows of each of its queries. Lanes past the last query repeat it.
typedef struct {
  ALIGNED int32_t row[PANEL], first[PANEL], end[PANEL];
  float shift[PANEL], peak[PANEL], sum[PANEL];
  Span any, all;  // the keys that some of them see, and those that all do
} Lanes;

// Turns the products of one vector of queries with the keys from `key` on into their scores.
static void finish_scores(const Heads *job, const Lanes *lanes, int i, Queries *scores, int64_t key, int64_t keys) {
  const vi first = *(const vi *)(lanes->first + i * LANES), end = *(const vi *)(lanes->end + i * LANES);
  EACH_VECTOR(at, keys) {
    vi added[LANES] = {0};
    if (lanes->any.is_masked) {
      for (int n = 0; n < LANES; n++) added[n] = (vi)mask_at(job, lanes->row[i * LANES + n], key + at);
      transpose(added);
    }
    for (int32_t n = 0, position = key + at; n < MIN(keys - at, LANES); n++, position++) {
      const vf own = capped(scores[at + n][i] + AT(lanes->shift, i * LANES), job->spec.soft_cap) + (vf)added[n];
      scores[at + n][i] = choose((position >= first) & (position < end), own, splat(HIDDEN));
    }
  }
}

static void read_entries(const Heads *job, float *lines, int64_t width, Entries entries, int64_t first, int64_t count) {
  const int64_t size = job->spec.size, dtype = job->storage.dtype;
  for (float *line = lines; count--; line += width) {
    const char *from = entry(entries, first++);
    read_line(SET, line, from, dtype, size);
    if (dtype == INT8) EACH_VECTOR(i, size) AT(line, i) *= scale_of(from, size);
  }
}

// Each line has room for a tile that reaches past the last channel.
INLINE int64_t line_width(const Heads *job) { return ROUND_UP(job->spec.size + TILE, LANES); }

typedef struct {
  const Heads *job;
  int64_t blocks;  // the most that a key head of a sequence has
} QueryBlocks;

static void attend_queries(const void *context, int64_t number, void *scratch) {
  const Heads *job = ((const QueryBlocks *)context)->job;
  const int64_t blocks = ((const QueryBlocks *)context)->blocks, kv_head = number / blocks % job->spec.kv_heads;
  const Sequence sequence = sequence_of(job, number / blocks / job->spec.kv_heads);
  const int64_t group = job->group, size = job->spec.size, width = line_width(job);
  const int64_t query = (blocks - 1 - number % blocks) * PANEL;  // those that see the most keys come first
  const int64_t count = MIN(sequence.tokens * group - query, PANEL), vectors = CDIV(count, LANES);
  if (has_few(sequence) || count <= 0) return;
  Queries *queries = scratch, *mixed = queries + width, *scores = mixed + width, decay;
  float *lines = (float *)(scores + KEYS), *spare = lines + KEYS * width;
  memset(mixed, 0, width * sizeof(Queries));
  memset(lines, 0, KEYS * width * sizeof(float));

  Lanes lanes = {.any = {INT32_MAX, 0}, .all = {0, INT32_MAX}};
  vi square[LANES];
  for (int i = 0; i < vectors; i++) {
    for (int n = 0, lane = i * LANES; n < LANES; n++, lane++) {
      const int64_t own = query + MIN(lane, count - 1), row = sequence.row + own / group, head = kv_head * group + own % group;
      const Span span = job->spans[row];
      lanes.row[lane] = row, lanes.first[lane] = span.first, lanes.end[lane] = span.end;
      lanes.shift[lane] = read_query(job, row, head, lines + n * width, spare);
      lanes.peak[lane] = MAX(sink_of(job, head), -__FLT_MAX__), lanes.sum[lane] = sink_of(job, head) != HIDDEN;
      lanes.any = (Span){MIN(lanes.any.first, span.first), MAX(lanes.any.end, span.end), lanes.any.is_masked | span.is_masked};
      lanes.all = (Span){MAX(lanes.all.first, span.first), MIN(lanes.all.end, span.end)};
    }
    EACH_VECTOR(channel, size) {
      UNROLL for (int n = 0; n < LANES; n++)
        square[n] = (vi)AT(lines, n * width + channel);
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++)
        queries[channel + n][i] = (vf)square[n];
    }
  }

  const int is_plain = !lanes.any.is_masked && !job->spec.soft_cap && !job->storage.key_offset;
  for (int64_t key = lanes.any.first; key < lanes.any.end; key += KEYS) {
    const int64_t keys = MIN(lanes.any.end - key, KEYS);
    read_entries(job, lines, width, entries_of(job, job->storage.keys, sequence, kv_head), key, keys);
    accumulate(vectors, scores, NULL, lines, width, 1, queries, keys, size);
    for (int i = 0; i < vectors; i++) {
      if (!is_plain || key < lanes.all.first || key + keys > lanes.all.end) finish_scores(job, &lanes, i, scores, key, keys);
      vf peak = AT(lanes.peak, i * LANES);
      for (int64_t j = 0; j < keys; j++) peak = larger(scores[j][i], peak);
      vf sum = AT(lanes.sum, i * LANES) * (decay[i] = exponential(AT(lanes.peak, i * LANES) - peak));
      for (int64_t j = 0; j < keys; j++) sum += scores[j][i] = exponential(scores[j][i] - peak);
      AT(lanes.peak, i * LANES) = peak, AT(lanes.sum, i * LANES) = sum;
    }
    read_entries(job, lines, width, entries_of(job, job->storage.values, sequence, kv_head), key, keys);
    accumulate(vectors, mixed, decay, lines, 1, width, scores, size, keys);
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
      write_output(job, lanes.row[lane], kv_head * group + (query + lane) % group, lines + n * width, lanes.sum[lane]);
  }
}

static int attend_many(const Heads *job, int64_t most_tokens, int64_t threads) {
  const QueryBlocks blocks = {job, CDIV(most_tokens * job->group, PANEL)};
  const int64_t width = line_width(job);
  const int64_t bytes = (2 * width + KEYS) * sizeof(Queries) + (KEYS + 2) * width * sizeof(float);
  return run_tasks(attend_queries, &blocks, job->sequences * job->spec.kv_heads * blocks.blocks, bytes, threads);
}
