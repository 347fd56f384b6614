// Many new tokens. A task takes a block of queries of one head through the keys, a stretch at a time, and keeps a
// running maximum and sum, as FlashAttention does (Dao et al., 2022). The lanes of every vector are queries, so the
// softmax needs no shuffles, and the keys and values are only broadcast.
#pragma once
#include "heads.h"
#include "tiles.h"

#define KEYS 48  // of one stretch
#define TILE 6

typedef vf Queries[PANEL_VECTORS];

// out[j] += sum over k of scalars[j * across + k * along] * in[k], for j below `count`, rounded up to whole tiles.
INLINE void accumulate_vectors(int vectors, Queries *out, const float *scalars, int64_t across, int64_t along,
                               const Queries *in, int64_t count, int64_t depth) {
  for (int64_t first = 0; first < count; first += TILE, out += TILE, scalars += TILE * across) {
    vf sums[TILE][PANEL_VECTORS];
    UNROLL for (int j = 0; j < TILE; j++) UNROLL
      for (int i = 0; i < vectors; i++) sums[j][i] = out[j][i];
    for (int64_t k = 0; k < depth; k++) UNROLL
      for (int j = 0; j < TILE; j++) UNROLL
        for (int i = 0; i < vectors; i++)
          sums[j][i] = multiply_add(splat(scalars[j * across + k * along]), in[k][i], sums[j][i]);
    UNROLL for (int j = 0; j < TILE; j++) UNROLL
      for (int i = 0; i < vectors; i++) out[j][i] = sums[j][i];
  }
}

static void accumulate(int vectors, Queries *out, const float *scalars, int64_t across, int64_t along,
                       const Queries *in, int64_t count, int64_t depth) {
  UNROLL for (int n = 1; n <= PANEL_VECTORS; n++)
    if (n == vectors) accumulate_vectors(n, out, scalars, across, along, in, count, depth);
}

// Starts the scores at what the mask adds. Returns whether any of these queries may see any of these keys.
static int start_scores(const Attention *job, int64_t sequence, int64_t query, int64_t queries, int64_t key,
                        int64_t keys, Queries *scores) {
  vi is_seen = {0};
  EACH_VECTOR(i, queries) {
    EACH_VECTOR(first, ROUND_UP(keys, TILE)) {
      vi square[LANES] = {0};
      if (job->mask && first < keys) {
        for (int n = 0; n < LANES; n++)
          square[n] = (vi)mask_at(job, sequence, query + MIN(i + n, queries - 1), key + first, keys - first);
        transpose(square);
      }
      UNROLL for (int n = 0; n < LANES; n++) {
        vf start = (vf)square[n];
        if (job->is_causal)
          start = choose(LANE < (int32_t)(key + first + n - job->length - query - i), splat(HIDDEN), start);
        scores[first + n][i / LANES] = start;
        if (first + n < keys) is_seen |= start != HIDDEN;
      }
    }
  }
  return max_lane(is_seen & 1);
}

// Each line has room for a tile that reaches past the last channel.
INLINE int64_t line_width(const Attention *job) { return ROUND_UP(job->size + TILE, LANES); }

static void attend_queries(const void *context, int64_t number, void *scratch) {
  const Attention *job = context;
  const int64_t blocks = CDIV(job->tokens, PANEL), head = number / blocks % job->heads,
                sequence = number / blocks / job->heads;
  const int64_t query = (blocks - 1 - number % blocks) * PANEL,
                count = MIN(job->tokens - query, PANEL);  // longest first
  const int64_t size = job->size, width = line_width(job), kv_head = head / (job->heads / job->kv_heads);
  const int vectors = CDIV(count, LANES), dtype = job->dtype;
  Queries *queries = scratch, *mixed = queries + width, *scores = mixed + width, peak, sum;
  float *lines = (float *)(scores + KEYS), *spare = lines + KEYS * width;
  memset(mixed, 0, width * sizeof(Queries));
  memset(lines, 0, KEYS * width * sizeof(float));

  vi square[LANES];
  for (int i = 0; i < vectors; i++) {
    for (int n = 0; n < LANES; n++)
      read_turned(job, sequence, query + MIN(i * LANES + n, count - 1), head, lines + n * width, spare);
    EACH_VECTOR(channel, size) {
      UNROLL for (int n = 0; n < LANES; n++)
        square[n] = (vi)(AT(lines, n * width + channel) * (float)job->scale);
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++)
        queries[channel + n][i] = (vf)square[n];
    }
    peak[i] = splat(-__FLT_MAX__), sum[i] = splat(0);
  }

  const int64_t end = job->length + (job->is_causal ? query + count : job->tokens);
  for (int64_t key = 0; key < end; key += KEYS) {
    const int64_t keys = MIN(end - key, KEYS);
    if (!start_scores(job, sequence, query, count, key, keys, scores)) continue;
    for (int64_t j = 0; j < keys; j++)
      read_line(SET, lines + j * width, cached(job, 0, sequence, kv_head, key + j), dtype, size);
    accumulate(vectors, scores, lines, width, 1, queries, keys, size);
    for (int i = 0; i < vectors; i++) {
      vf higher = peak[i];
      for (int64_t j = 0; j < keys; j++) higher = choose(scores[j][i] > higher, scores[j][i], higher);
      const vf decay = exponential(peak[i] - higher);
      vf total = sum[i] * decay;
      for (int64_t j = 0; j < keys; j++) total += scores[j][i] = exponential(scores[j][i] - higher);
      for (int64_t channel = 0; key && channel < size; channel++) mixed[channel][i] *= decay;
      peak[i] = higher, sum[i] = total;
    }
    for (int64_t j = 0; j < keys; j++)
      read_line(SET, lines + j * width, cached(job, 1, sequence, kv_head, key + j), dtype, size);
    accumulate(vectors, mixed, lines, 1, width, scores, size, keys);
  }

  for (int i = 0; i < vectors; i++) {
    const vf inverse = choose(sum[i] == 0, splat(0), 1.0f / sum[i]);  // a query that sees nothing gives zeros
    EACH_VECTOR(channel, size) {
      UNROLL for (int n = 0; n < LANES; n++)
        square[n] = (vi)(mixed[channel + n][i] * inverse);
      transpose(square);
      UNROLL for (int n = 0; n < LANES; n++)
        AT(lines, n * width + channel) = (vf)square[n];
    }
    for (int n = 0; n < MIN(count - i * LANES, LANES); n++)
      write_floats(output_of(job, sequence, query + i * LANES + n, head), dtype, lines + n * width, size);
  }
}

static int attend_many(const Attention *job, int64_t threads) {
  const int64_t width = line_width(job),
                bytes = (2 * width + KEYS) * sizeof(Queries) + (KEYS + 2) * width * sizeof(float);
  return run_tasks(attend_queries, job, job->batch * job->heads * CDIV(job->tokens, PANEL), bytes, threads);
}
