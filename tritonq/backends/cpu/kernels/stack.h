// The halves of decoder blocks, one after another, in one call that wakes the threads once.
#pragma once
#include "attention.h"
#include "route.h"

// out = residual + scale * norm(x), where the norm and the residual may be missing. `out` may be either input.
typedef struct {
  const Call *call;
  const void *x;
  const Norm *norm;
  float scale;
  const void *residual;
  void *out;
} Sum;

static void add_rows(const void *context, int64_t number, void *scratch) {
  const Sum *job = context;
  const int64_t k = job->call->features, dtype = job->call->dtype, step = rows_per_task(k);
  float *line = scratch;
  for (int64_t row = number * step; row < MIN((number + 1) * step, job->call->batch * job->call->tokens); row++) {
    read_line(SET, line, element(job->x, dtype, row * k), dtype, k);
    if (job->norm) normalize(line, job->norm);
    EACH_VECTOR(i, k) AT(line, i) *= job->scale;
    if (job->residual) read_line(ADD_TO, line, element(job->residual, dtype, row * k), dtype, k);
    write_floats(element(job->out, dtype, row * k), dtype, line, k);
  }
}

static int run_sum(Sum job) {
  const int64_t k = job.call->features, tasks = CDIV(job.call->batch * job.call->tokens, rows_per_task(k));
  return run_tasks(add_rows, &job, tasks, ROUND_UP(k, LANES) * sizeof(float), job.call->threads);
}

// `out` may be `x`.
static int run_half(const Call *call, const Half *half, const Context *context, const void *x, void *out) {
  const Layer *first = half->first, *second = half->second;
  if (!first) return run_sum((Sum){call, x, half->before, 1, NULL, out});
  const int64_t rows = call->batch * call->tokens, dtype = call->dtype;
  const int adds_later = half->router || half->after || half->scale != 1;  // or else in the second layer's epilogue
  const int64_t wide = half->router ? 0 : rows * first->n, inner = half->attention ? rows * second->k : 0;
  void *memory = malloc((wide + inner + adds_later * rows * call->features) * size_of(dtype));
  if (!memory) return 1;
  void *middle = inner ? element(memory, dtype, wide) : memory, *y = adds_later ? element(memory, dtype, wide + inner) : out;
  int failed;
  if (half->router)
    failed = run_sum((Sum){call, x, half->before, 1, NULL, y}) || run_mixture(call, half, y, y);
  else
    failed = run_rows(call, first, x, rows, NULL, 0, NULL, memory) ||
             (half->attention && run_attention(call, half->attention, context, memory, middle)) ||
             run_rows(call, second, middle, rows, NULL, 0, adds_later ? NULL : x, y);
  failed = failed || (adds_later && run_sum((Sum){call, y, half->after, half->scale, x, out}));
  free(memory);
  return failed;
}

static int run_halves(const void *job) {
  const Call *call = job;
  const Context *context = call->contexts;
  for (const Half *half = call->halves; half < call->halves + call->count; context += half++->attention != NULL)
    if (run_half(call, half, context, half == call->halves ? call->x : call->out, call->out)) return 1;
  return 0;
}

int run_stack(const Call *call) {
  return !call->out || !call->x || run_as_team(run_halves, call, call->halves->first ? call->threads : 1);
}
