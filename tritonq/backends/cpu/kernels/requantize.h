// Activations and softmax, from codes to codes.
#pragma once
#include "activation.h"
#include "jobs.h"
#include "team.h"

// A softmax takes whole rows. An activation takes long ones in pieces.
INLINE int64_t piece_of(const Requantize *job) { return job->softmax ? job->k : MIN(job->k, TASK_VALUES); }

static void requantize_pieces(const void *context, int64_t number, void *scratch) {
  const Requantize *job = context;
  const int64_t piece = piece_of(job), pieces = CDIV(job->k, piece), step = rows_per_task(piece);
  const float scale = job->x_scale, zero_point = job->x_zero_point;
  float *line = scratch;
  for (int64_t at = number * step; at < MIN((number + 1) * step, job->rows * pieces); at++) {
    const int64_t row = at / pieces, start = at % pieces * piece, count = MIN(piece, job->k - start);
    read_line(SET, line, element(job->x, job->x_dtype, row * job->k + start), job->x_dtype, count);
    EACH_VECTOR(i, count) AT(line, i) = (AT(line, i) - zero_point) * scale;
    if (job->softmax) {
      const float sum = exponentiate(line, count);
      EACH_VECTOR(i, count) AT(line, i) /= sum;
    }
    activate(line, count, job->activation, job->slopes ? job->slopes[row % job->channels] : job->activation_param);
    write_codes(job->out + row * job->k + start, line, count, job->out_inverse, job->out_zero_point);
  }
}

int requantize(const Requantize *job) {
  if (!job->out) return 1;
  const int64_t piece = piece_of(job), tasks = CDIV(job->rows * CDIV(job->k, piece), rows_per_task(piece));
  return run_tasks(requantize_pieces, job, tasks, ROUND_UP(piece, LANES) * sizeof(float), job->threads);
}
