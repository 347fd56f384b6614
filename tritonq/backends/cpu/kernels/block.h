// A whole pre-norm decoder block, for the few rows of a decode step:
//
//   h = x + output(attention(project(x)))
//   out = h + down(up(h))
#pragma once
#include "attention.h"
#include "layer.h"

static int run_step(const Attention *job, const Layer *given, const void *x, const void *residual, void *out) {
  Layer layer = *given;
  layer.threads = job->threads, layer.rows = job->batch * job->tokens, layer.x_dtype = job->dtype;
  layer.x = x, layer.up = layer.gate ? element(x, job->dtype, layer.k) : NULL, layer.residual = residual,
  layer.out = out;
  return run_layer(&layer);
}

static int run_steps(const void *context) {
  const Attention *job = context;
  const int64_t rows = job->batch * job->tokens, dtype = job->dtype, widest = MAX(job->project->n, job->up->n);
  void *wide = malloc(rows * (widest + job->output->k + job->output->n) * size_of(dtype));
  if (!wide) return 1;
  Attention attention = *job;
  attention.qkv = wide, attention.out = element(wide, dtype, rows * widest);
  void *h = element(attention.out, dtype, rows * job->output->k);
  const int failed = run_step(job, job->project, job->qkv, NULL, wide) || attend(&attention) ||
                     run_step(job, job->output, attention.out, job->qkv, h) || run_step(job, job->up, h, NULL, wide) ||
                     run_step(job, job->down, wide, h, job->out);
  free(wide);
  return failed;
}

int run_block(const Attention *job) { return !job->out || !job->qkv || run_as_team(run_steps, job, job->threads); }
