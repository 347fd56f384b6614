// Sequences with few new tokens, whose time goes to reading the cache. The keys of each head are cut into pieces of a
// fixed length, which the threads share, and the pieces' results are then merged. So every key is read once for all the
// queries that see it, and no result depends on the number of threads.
#pragma once
#include "heads.h"

#define FEW_TOKENS 8
#define PIECE 128
// The queries of a tile. Their sums, four each, must fit the vector registers.
#define MOST_QUERIES (LANES == 8 ? 3 : 4)
// Fewer products than this are over before a second thread has started.
#define LEAST_SHARED_VALUES 32768

// A line of a head's width, with two numbers. For a query, the first is the result of `read_query`. For a weighted sum
// of values, the weights are exp(score - peak), and add up to `sum`.
typedef struct {
  float peak, sum;
  ALIGNED float line[];
} Line;

typedef struct {
  const Heads *job;
  int64_t queries, pieces;  // the most that a key head of a sequence has
  int64_t each;             // the pieces of one task
  int64_t line_bytes;
  char *lines;  // [sequences, kv_heads, 1 + pieces, queries]: the queries, then their results for each piece
} Pieces;

INLINE Line *line_at(const Pieces *pieces, int64_t pair, int64_t piece, int64_t query) {
  return (Line *)(pieces->lines +
                  ((pair * (pieces->pieces + 1) + piece + 1) * pieces->queries + query) * pieces->line_bytes);
}

// scores[q] = keys @ queries[q], four keys at a time. Meanwhile it fetches the entries at `ahead`.
INLINE void score(int dtype, int count, int is_whole, float (*scores)[PIECE], Line *const *queries, Entries keys,
                  int64_t first, int64_t tokens, int64_t size, int64_t ahead) {
  for (int64_t t = 0; t < tokens; t += 4) {
    vf sums[MOST_QUERIES][4] = {0};
    const char *from[4];
    UNROLL for (int j = 0; j < 4; j++) {
      from[j] = entry(keys, first + MIN(t + j, tokens - 1));
      for (int64_t i = 0; i < size * size_of(dtype) + (dtype == INT8); i += 64) __builtin_prefetch(from[j] + ahead + i);
    }
    EACH_VECTOR(i, size) {
      UNROLL for (int j = 0; j < 4; j++) {
        const vf key = load_some(dtype, element(from[j], dtype, i), is_whole ? LANES : size - i);
        UNROLL for (int q = 0; q < count; q++)
          sums[q][j] = multiply_add(key, AT(queries[q]->line, i), sums[q][j]);
      }
    }
    UNROLL for (int q = 0; q < count; q++) {
      const vf even = ADD_ZIPPED(sums[q][0], sums[q][2]), odd = ADD_ZIPPED(sums[q][1], sums[q][3]);
      vf four = ADD_ZIPPED(even, odd);
      FOLD(four, 4, ADD);
      memcpy(scores[q] + t, &four, 4 * sizeof(float));
    }
  }
}

// results[q] = weights[q] @ values, four vectors of channels at a time. Meanwhile it fetches the entries at `ahead`.
INLINE void mix(int dtype, int count, int is_whole, Line *const *results, float (*weights)[PIECE], Entries values,
                int64_t first, int64_t tokens, int64_t size, int64_t ahead) {
  for (int64_t i = 0; i < size; i += 4 * LANES) {
    vf sums[MOST_QUERIES][4] = {0};
    for (int64_t t = 0; t < tokens; t++) {
      const char *from = element(entry(values, first + t), dtype, i);
      UNROLL for (int j = 0; j < 4 * LANES * size_of(dtype) + (dtype == INT8); j += 64)
        __builtin_prefetch(from + ahead + j);
      UNROLL for (int j = 0; j < 4; j++) {
        if (!is_whole && i + j * LANES >= size) continue;
        const vf value = load_some(dtype, element(from, dtype, j * LANES), is_whole ? LANES : size - i - j * LANES);
        UNROLL for (int q = 0; q < count; q++)
          sums[q][j] = multiply_add(value, splat(weights[q][t]), sums[q][j]);
      }
    }
    UNROLL for (int q = 0; q < count; q++) UNROLL
      for (int j = 0; j < 4; j++)
        if (i + j * LANES < size) AT(results[q]->line, i + j * LANES) = sums[q][j];
  }
}

// Turns one query's products with the keys from `first` on into weights. It sets their peak and sum in `result`.
static void weigh(const Heads *job, int64_t row, float shift, float *scores, int64_t first, int64_t tokens,
                  Line *result) {
  const Span span = job->spans[row];
  const float cap = job->spec.soft_cap;
  vf peak = splat(-__FLT_MAX__), sum = {0};
  EACH_VECTOR(t, tokens) {
    const vi at = LANE + (int32_t)(first + t);
    vf score = capped(AT(scores, t) + shift, cap);
    if (span.is_masked) score += mask_at(job, row, first + t);
    AT(scores, t) = score = choose((at >= span.first) & (at < span.end), score, splat(HIDDEN));
    peak = larger(score, peak);
  }
  FOLD(peak, 1, larger);
  EACH_VECTOR(t, tokens) sum += AT(scores, t) = exponential(AT(scores, t) - peak);
  result->peak = peak[0], result->sum = sum_lanes(sum);
}

// The scales of an int8 cache go on the scores and on the weights.
INLINE void apply_scales(int count, float (*scores)[PIECE], Entries entries, int64_t first, int64_t tokens,
                         int64_t size) {
  ALIGNED float scales[PIECE];
  for (int64_t t = 0; t < tokens; t++) scales[t] = scale_of(entry(entries, first + t), size);
  for (int q = 0; q < count; q++)
    EACH_VECTOR(t, tokens) AT(scores[q], t) *= AT(scales, t);
}

// The keys that any new token of the sequence sees.
INLINE Span reach_of(const Heads *job, Sequence sequence) {
  Span reach = job->spans[sequence.row];
  for (const Span *span = job->spans + sequence.row; span < job->spans + sequence.row + sequence.tokens; span++)
    reach.first = MIN(reach.first, span->first), reach.end = MAX(reach.end, span->end);
  return reach;
}

INLINE int has_few(Sequence sequence) { return 0 < sequence.tokens && sequence.tokens <= FEW_TOKENS; }

// `is_whole` promises a size that is a multiple of four vectors. Without it, the sums do not stay in registers.
INLINE void attend_tile(int dtype, int count, int is_whole, int64_t size, const Pieces *pieces, int64_t pair,
                        int64_t piece, int64_t query, Sequence sequence, int64_t first, int64_t tokens) {
  const Heads *job = pieces->job;
  const Entries keys = entries_of(job, job->storage.keys, sequence, pair % job->spec.kv_heads);
  const Entries values = entries_of(job, job->storage.values, sequence, pair % job->spec.kv_heads);
  ALIGNED float scores[MOST_QUERIES][PIECE];
  Line *queries[MOST_QUERIES], *results[MOST_QUERIES];
  UNROLL for (int q = 0; q < count; q++)
    queries[q] = line_at(pieces, pair, -1, query + q), results[q] = line_at(pieces, pair, piece, query + q);
  score(dtype, count, is_whole, scores, queries, keys, first, tokens, size, values.first - keys.first);
  if (dtype == INT8) apply_scales(count, scores, keys, first, tokens, size);
  for (int q = 0; q < count; q++)
    weigh(job, sequence.row + (query + q) / job->group, queries[q]->peak, scores[q], first, tokens, results[q]);
  if (dtype == INT8) apply_scales(count, scores, values, first, tokens, size);
  mix(dtype, count, is_whole, results, scores, values, first, tokens, size,
      keys.first - values.first + PIECE * keys.stride);
}

static void attend_pieces(const void *context, int64_t number, void *scratch) {
  const Pieces *pieces = context;
  const Heads *job = pieces->job;
  const int64_t total = job->sequences * job->spec.kv_heads * pieces->pieces, dtype = job->storage.dtype;
  for (int64_t at = number * pieces->each; at < MIN((number + 1) * pieces->each, total); at++) {
    const int64_t pair = at / pieces->pieces, piece = at % pieces->pieces, size = job->spec.size;
    const Sequence sequence = sequence_of(job, pair / job->spec.kv_heads);
    if (!has_few(sequence)) continue;
    const Span reach = reach_of(job, sequence);
    const int64_t first = reach.first + piece * PIECE, tokens = MIN(reach.end - first, PIECE);
    for (int64_t query = 0, queries = sequence.tokens * job->group; tokens > 0 && query < queries;
         query += MOST_QUERIES) {
      UNROLL for (int count = 1; count <= MOST_QUERIES; count++) {
        if (count != MIN(queries - query, MOST_QUERIES)) continue;
        if (size % (4 * LANES) == 0)
          WITH_CACHE_DTYPE(dtype, attend_tile, count, 1, size, pieces, pair, piece, query, sequence, first, tokens);
        else
          WITH_CACHE_DTYPE(dtype, attend_tile, count, 0, size, pieces, pair, piece, query, sequence, first, tokens);
      }
    }
  }
}

static void read_queries(const void *context, int64_t pair, void *scratch) {
  const Pieces *pieces = context;
  const Heads *job = pieces->job;
  const Sequence sequence = sequence_of(job, pair / job->spec.kv_heads);
  for (int64_t query = 0, group = job->group; has_few(sequence) && query < sequence.tokens * group; query++) {
    Line *to = line_at(pieces, pair, -1, query);
    to->peak = read_query(job, sequence.row + query / group, pair % job->spec.kv_heads * group + query % group,
                          to->line, scratch);
  }
}

static void merge_pieces(const void *context, int64_t pair, void *scratch) {
  const Pieces *pieces = context;
  const Heads *job = pieces->job;
  const Sequence sequence = sequence_of(job, pair / job->spec.kv_heads);
  if (!has_few(sequence)) return;
  const Span reach = reach_of(job, sequence);
  const int64_t count = CDIV(reach.end - reach.first, PIECE), group = job->group;
  float *line = scratch, *factors = line + job->width;
  for (int64_t query = 0; query < sequence.tokens * group; query++) {
    const int64_t head = pair % job->spec.kv_heads * group + query % group;
    for (int64_t piece = 0; piece < count; piece++) factors[piece] = line_at(pieces, pair, piece, query)->peak;
    factors[count] = sink_of(job, head);
    exponentiate(factors, count + 1);
    float sum = factors[count];
    memset(line, 0, job->width * sizeof(float));
    for (int64_t piece = 0; piece < count; piece++) {
      const Line *part = line_at(pieces, pair, piece, query);
      sum += factors[piece] * part->sum;
      EACH_VECTOR(i, job->width) AT(line, i) = multiply_add(AT(part->line, i), splat(factors[piece]), AT(line, i));
    }
    write_output(job, sequence.row + query / group, head, line, sum);
  }
}

static int attend_few(const Heads *job, int64_t threads) {
  Pieces pieces = {job, .line_bytes = sizeof(Line) + ROUND_UP(job->width * sizeof(float), 64)};
  int64_t keys = 0;
  for (int64_t i = 0; i < job->sequences; i++) {
    const Sequence sequence = sequence_of(job, i);
    if (!has_few(sequence)) continue;
    const Span reach = reach_of(job, sequence);
    pieces.queries = MAX(pieces.queries, sequence.tokens * job->group), keys = MAX(keys, reach.end - reach.first);
  }
  if (!pieces.queries) return 0;
  pieces.pieces = CDIV(keys, PIECE);
  const int64_t pairs = job->sequences * job->spec.kv_heads, values = pairs * pieces.queries * job->width;
  const int64_t total = pairs * pieces.pieces, scratch = (2 * job->width + pieces.pieces + LANES) * sizeof(float);
  void *memory = malloc((total + pairs) * pieces.queries * pieces.line_bytes + 64);
  pieces.lines = align(memory), pieces.each = CDIV(total, threads * CDIV(total, threads * 32));
  const int failed =
      !memory || run_tasks(read_queries, &pieces, pairs, scratch, values < TASK_VALUES / 4 ? 1 : threads) ||
      run_tasks(attend_pieces, &pieces, CDIV(total, pieces.each), 0,
                values * keys < LEAST_SHARED_VALUES ? 1 : threads) ||
      run_tasks(merge_pieces, &pieces, pairs, scratch, values * pieces.pieces < 4 * TASK_VALUES ? 1 : threads);
  free(memory);
  return failed;
}
