// Attention: turn the new queries and keys, append the keys and values to the cache, and attend.
#pragma once
#include "attend_few.h"
#include "attend_many.h"

// Causality, a window and the usual masks all come down to a span of keys, within which no mask need be read.
static Span span_of(const Heads *job, int64_t row, int64_t position, int64_t seen) {
  const Positions *positions = &job->positions;
  Span span = {job->spec.window ? MAX(position + 1 - job->spec.window, 0) : 0, positions->is_causal
                                                                                   ? MIN(position + 1, seen)
                                                                               : positions->mask ? positions->mask_width
                                                                                                 : seen};
  if (!positions->mask) return span;
  // transformers hides a key by adding the lowest number of the dtype.
  const float lowest = positions->mask_dtype == FLOAT16 ? -65504 : -3e38f;
  int64_t first = span.end, end = 0, zeros = 0;
  for (int64_t i = span.first; i < span.end; i += LANES) {
    const vf added = choose(LANE < (int32_t)(span.end - i), mask_at(job, row, i), splat(HIDDEN));
    const uint32_t shown = lane_bits(~(added <= lowest));
    if (!shown) continue;
    first = MIN(first, i + __builtin_ctz(shown)), end = i + 32 - __builtin_clz(shown);
    zeros += __builtin_popcount(lane_bits(added == 0));
  }
  return end ? (Span){first, end, zeros < end - first} : (Span){span.first, span.end, 1};
}

INLINE int64_t appended_per_task(const Heads *job) { return rows_per_task(2 * job->spec.kv_heads * job->spec.size); }

static void append(const void *context, int64_t number, void *scratch) {
  const Heads *job = context;
  const int64_t size = job->spec.size, heads = job->spec.heads, kv_heads = job->spec.kv_heads;
  const int64_t step = appended_per_task(job), first = number / job->sequences * step;
  const Sequence sequence = sequence_of(job, number % job->sequences);
  const float *offset = job->storage.key_offset;
  float *line = scratch;
  for (int64_t token = first; token < MIN(first + step, sequence.tokens); token++) {
    const int64_t row = sequence.row + token, position = sequence.length + token;
    job->spans[row] = span_of(job, row, position, sequence.length + (job->spec.is_cross ? 0 : sequence.tokens));
    if (job->spec.is_cross) continue;
    for (int64_t head = 0; head < kv_heads; head++) {
      read_turned(job, row, heads + head, line, line + job->width);
      if (offset)
        EACH_VECTOR(i, size) AT(line, i) -= load_some(FLOAT32, offset + head * size + i, size - i);
      write_entry(job, entry(entries_of(job, job->storage.keys, sequence, head), position), line);
      read_line(SET, line, projected(job, row, heads + kv_heads + head), job->dtype, size);
      write_entry(job, entry(entries_of(job, job->storage.values, sequence, head), position), line);
    }
  }
}

// Where a paged batch cuts a prompt depends on the other requests, and on what its cache still holds. So all its tokens
// take the arithmetic of `attend_few`, a few at a time, and no result depends on the cuts.
static int attend_in_slices(const Heads *job, int64_t threads) {
  for (int64_t i = 0; i < job->sequences; i++) {
    const Sequence sequence = sequence_of(job, i);
    for (int64_t first = 0; !has_few(sequence) && first < sequence.tokens; first += FEW_TOKENS) {
      const int64_t end = MIN(first + FEW_TOKENS, sequence.tokens);
      const int64_t rows[] = {sequence.row + first, sequence.row + end}, keys[] = {0, sequence.length + end};
      Heads slice = *job;
      slice.sequences = 1, slice.pages = &(Pages){1, rows, keys, sequence.slots};
      if (attend_few(&slice, threads)) return 1;
    }
  }
  return 0;
}

static int run_attention(const Call *call, const Attention *spec, const Context *context, const void *qkv, void *out) {
  const int64_t rows = call->batch * call->tokens, sequences = context->pages ? context->pages->sequences : call->batch;
  const Heads job = {*spec,
                     *context->storage,
                     *context->positions,
                     context->pages,
                     context->start,
                     context->length,
                     sequences,
                     call->tokens,
                     call->dtype,
                     spec->heads / spec->kv_heads,
                     ROUND_UP(spec->size, LANES),
                     qkv,
                     out,
                     malloc(rows * sizeof(Span))};
  int64_t most = 0;
  for (int64_t i = 0; i < sequences; i++) most = MAX(most, sequence_of(&job, i).tokens);
  const int64_t tasks = sequences * CDIV(most, appended_per_task(&job));
  const int failed =
      !job.spans || run_tasks(append, &job, tasks, 3 * job.width * sizeof(float), call->threads) ||
      attend_few(&job, call->threads) ||
      (job.pages ? attend_in_slices(&job, call->threads) : most > FEW_TOKENS && attend_many(&job, most, call->threads));
  free(job.spans);
  return failed;
}

int attend(const Call *call) {
  return !call->out || !call->x || run_attention(call, call->attention, call->contexts, call->x, call->out);
}

static void turn_rows(const void *context, int64_t number, void *scratch) {
  const Heads *job = context;
  const int64_t size = job->spec.size, kv_heads = job->spec.is_cross ? 0 : job->spec.kv_heads;
  const int64_t turned = job->spec.heads + kv_heads, heads = turned + kv_heads, step = rows_per_task(heads * size);
  float *line = scratch;
  for (int64_t row = number * step; row < MIN((number + 1) * step, job->sequences * job->tokens); row++) {
    for (int64_t head = 0; head < turned; head++) {
      read_turned(job, row, head, line, line + job->width);
      write_floats(element(job->out, job->dtype, (row * heads + head) * size), job->dtype, line, size);
    }
    memcpy(element(job->out, job->dtype, (row * heads + turned) * size), projected(job, row, turned),
           kv_heads * size * size_of(job->dtype));
  }
}

// Only the norms and the rotary embedding. Of its context, it reads just the positions.
int turn(const Call *call) {
  const Heads job = {.spec = *call->attention,
                     .positions = *call->contexts->positions,
                     .sequences = call->batch,
                     .tokens = call->tokens,
                     .dtype = call->dtype,
                     .width = ROUND_UP(call->attention->size, LANES),
                     .qkv = call->x,
                     .out = call->out};
  const int64_t tasks = CDIV(call->batch * call->tokens, rows_per_task(call->features));
  return !call->out || !call->x || run_tasks(turn_rows, &job, tasks, 3 * job.width * sizeof(float), call->threads);
}
