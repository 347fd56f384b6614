// A mixture of experts: choose each token's experts, run them, and add up their weighted results.
#pragma once
#include "layer.h"

// `given` on `rows` rows. For experts, `index` names the expert of each slot.
static int run_rows(const Call *call, const Layer *given, const void *x, int64_t rows, const int64_t *index,
                    int64_t slots, const void *residual, void *out) {
  Layer layer = *given;
  layer.threads = call->threads, layer.x_dtype = call->dtype, layer.rows = rows, layer.x = x;
  layer.up = layer.gate ? element(x, call->dtype, layer.k) : NULL;
  layer.index = index, layer.slots = slots, layer.residual = residual, layer.out = out;
  return run_layer(&layer);
}

typedef struct {
  const Call *call;
  const Half *half;
  const void *x;  // already normalised
  int64_t rows, step;
  int64_t *index;                 // [rows, top_k]
  float *weights;                 // [rows, top_k + 1], with that of the shared expert last
  void *copies;                   // of each row for each of its experts, if they need their own
  void *wide, *hidden, *results;  // of the first projection, the gate and the second projection, for each slot
  void *out;
} Mixture;

INLINE float dot_line(int dtype, const float *line, const void *weight, int64_t count) {
  vf sums[4] = {0};
  int64_t i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES) {
    __builtin_prefetch((char *)element(weight, dtype, i) + AHEAD);
    UNROLL for (int j = 0; j < 4; j++)
      sums[j] = multiply_add(load(dtype, element(weight, dtype, i + j * LANES)), AT(line, i + j * LANES), sums[j]);
  }
  for (; i < count; i += LANES) sums[0] += load_some(dtype, element(weight, dtype, i), count - i) * AT(line, i);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// The index of the largest value, which it replaces by minus infinity.
static int64_t take_largest(float *values, int64_t count) {
  int64_t best = 0;
  for (int64_t i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
  values[best] = -__builtin_inff();
  return best;
}

// Only the experts of the best groups can be chosen. A group counts as much as its two best experts together.
static void drop_groups(const Router *router, float *merits, int64_t experts, float *spare) {
  const int64_t size = experts / router->groups;
  float *totals = spare + size;
  for (int64_t group = 0; group < router->groups; group++) {
    const float *members = merits + group * size;
    memcpy(spare, members, size * sizeof(float));
    totals[group] = members[take_largest(spare, size)];
    totals[group] += members[take_largest(spare, size)];
  }
  for (int64_t i = 0; i < router->top_groups; i++) take_largest(totals, router->groups);
  for (int64_t i = 0; i < experts; i++)
    if (totals[i / size] != -__builtin_inff()) merits[i] = -__builtin_inff();
}

static void route_rows(const void *context, int64_t number, void *scratch) {
  const Mixture *job = context;
  const Router *router = job->half->router;
  const int64_t k = job->call->features, dtype = job->call->dtype, experts = job->half->first->items,
                top_k = router->top_k;
  float *line = scratch, *scores = line + ROUND_UP(k, LANES), *merits = scores + ROUND_UP(experts, LANES);
  float *spare = merits + ROUND_UP(experts, LANES);
  for (int64_t row = number * job->step; row < MIN((number + 1) * job->step, job->rows); row++) {
    read_line(SET, line, element(job->x, dtype, row * k), dtype, k);
    for (int64_t i = 0; i < experts; i++)
      scores[i] = WITH_FLOAT_DTYPE(router->dtype, dot_line, line, element(router->weight, router->dtype, i * k), k);
    if (router->bias) read_line(ADD_TO, scores, router->bias, router->dtype, experts);
    memcpy(merits, scores, experts * sizeof(float));
    float total = 1;
    if (router->is_sigmoid)
      activate(scores, experts, SIGMOID, 0);
    else
      total = exponentiate(scores, experts);
    if (router->choice_bias) {
      memcpy(merits, scores, experts * sizeof(float));
      read_line(ADD_TO, merits, router->choice_bias, router->choice_dtype, experts);
    }
    if (router->top_groups < router->groups) drop_groups(router, merits, experts, spare);

    float *weights = job->weights + row * (top_k + 1), chosen = 1e-20f;
    for (int64_t i = 0; i < top_k; i++)
      chosen += weights[i] = scores[job->index[row * top_k + i] = take_largest(merits, experts)];
    for (int64_t i = 0; i < top_k; i++) {
      weights[i] *= router->scale / (router->normalizes ? chosen : total);
      if (!job->copies) continue;
      EACH_VECTOR(j, k) AT(spare, j) = AT(line, j) * (router->weighs_input ? weights[i] : 1);
      write_floats(element(job->copies, dtype, (row * top_k + i) * k), dtype, spare, k);
      if (router->weighs_input) weights[i] = 1;
    }
    weights[top_k] = 1;
    if (router->shared_gate)
      weights[top_k] = times_sigmoid(
          splat(1), splat(WITH_FLOAT_DTYPE(router->shared_dtype, dot_line, line, router->shared_gate, k)))[0];
  }
}

#define ALTERNATE(start, i) ((start) + 2 * (i))

// gpt-oss's gate, whose channels alternate with those that it multiplies.
static void gate_rows(const void *context, int64_t number, void *scratch) {
  const Mixture *job = context;
  const Router *router = job->half->router;
  const int64_t k = job->half->second->k, dtype = job->call->dtype, top_k = router->top_k;
  const float limit = router->gate_limit, slope = router->gate_slope;
  float *line = scratch;
  for (int64_t slot = number * job->step * top_k; slot < MIN((number + 1) * job->step, job->rows) * top_k; slot++) {
    read_line(SET, line, element(job->wide, dtype, slot * 2 * k), dtype, 2 * k);
    EACH_VECTOR(i, k) {
      const vf low = AT(line, 2 * i), high = AT(line, 2 * i + LANES);
      const vf gate = clamp(__builtin_shufflevector(low, high, EACH_LANE(ALTERNATE, 0)), -__builtin_inff(), limit);
      const vf up = clamp(__builtin_shufflevector(low, high, EACH_LANE(ALTERNATE, 1)), -limit, limit);
      AT(line, i) = (up + 1.0f) * times_sigmoid(gate, gate * slope);
    }
    write_floats(element(job->hidden, dtype, slot * k), dtype, line, k);
  }
}

// `out` has the shared expert's result, if there is one.
static void sum_rows(const void *context, int64_t number, void *scratch) {
  const Mixture *job = context;
  const int64_t k = job->call->features, dtype = job->call->dtype, top_k = job->half->router->top_k;
  float *sum = scratch, *line = sum + ROUND_UP(k, LANES);
  for (int64_t row = number * job->step; row < MIN((number + 1) * job->step, job->rows); row++) {
    memset(sum, 0, ROUND_UP(k, LANES) * sizeof(float));
    for (int64_t i = 0; i < top_k + (job->half->router->shared_up != NULL); i++) {
      read_line(SET, line,
                i < top_k ? element(job->results, dtype, (row * top_k + i) * k) : element(job->out, dtype, row * k),
                dtype, k);
      EACH_VECTOR(j, k) AT(sum, j) = multiply_add(AT(line, j), splat(job->weights[row * (top_k + 1) + i]), AT(sum, j));
    }
    write_floats(element(job->out, dtype, row * k), dtype, sum, k);
  }
}

// `out` may be `x`.
static int run_mixture(const Call *call, const Half *half, const void *x, void *out) {
  const Router *router = half->router;
  const Layer *first = half->first, *second = half->second, *shared = router->shared_up;
  const int64_t rows = call->batch * call->tokens, slots = rows * router->top_k, k = call->features,
                dtype = call->dtype;
  const int64_t wide = MAX(slots * first->n, shared ? rows * shared->n : 0),
                hidden = router->gate_limit ? slots * second->k : 0;
  Mixture job = {call, half, x, rows, CDIV(rows_per_task(k), 4), .out = out};
  job.index =
      malloc(slots * sizeof(int64_t) + (slots + rows) * sizeof(float) + (wide + hidden + slots * k) * size_of(dtype));
  if (!job.index) return 1;
  job.weights = (float *)(job.index + slots), job.wide = job.weights + slots + rows;
  job.hidden = hidden ? element(job.wide, dtype, wide) : job.wide,
  job.results = element(job.wide, dtype, wide + hidden);
  job.copies = router->weighs_input || first->multiplier_stride ? job.results : NULL;
  const int64_t tasks = CDIV(rows, job.step),
                scratch = (2 * k + first->n + 4 * first->items + 8 * LANES) * sizeof(float);
  const int failed =
      run_tasks(route_rows, &job, tasks, scratch, call->threads) ||
      run_rows(call, first, job.copies ? job.copies : x, job.copies ? slots : rows, job.index, slots, NULL, job.wide) ||
      (hidden && run_tasks(gate_rows, &job, tasks, scratch, call->threads)) ||
      run_rows(call, second, job.hidden, slots, job.index, slots, NULL, job.results) ||
      (shared && (run_rows(call, shared, x, rows, NULL, 0, NULL, job.wide) ||
                  run_rows(call, router->shared_down, job.wide, rows, NULL, 0, NULL, out))) ||
      run_tasks(sum_rows, &job, tasks, scratch, call->threads);
  free(job.index);
  return failed;
}
