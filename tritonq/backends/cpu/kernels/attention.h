// Self-attention in fp32: turn the new queries and keys, append the keys and values to the cache, and attend.
#pragma once
#include "attend_one.h"
#include "attend_many.h"

// The keys and values of a shorter cache, summed over the heads, are read before a second thread has started.
#define LEAST_SHARED_VALUES 16384

static void append(const void *context, int64_t number, void *scratch) {
  const Attention *job = context;
  const int64_t sequence = number / job->kv_heads, head = number % job->kv_heads;
  float *line = scratch;
  for (int64_t token = 0; token < job->tokens; token++) {
    read_turned(job, sequence, token, job->heads + head, line, line + ROUND_UP(job->size, LANES));
    write_floats(cached(job, 0, sequence, head, job->length + token), job->dtype, line, job->size);
    memcpy(cached(job, 1, sequence, head, job->length + token),
           projected(job, sequence, token, job->heads + job->kv_heads + head), job->size * size_of(job->dtype));
  }
}

int attend(const Attention *job) {
  if (!job->out || !job->qkv || !job->store) return 1;
  const int64_t pairs = job->batch * job->kv_heads, seen = job->length + job->tokens;
  const int64_t threads =
      job->batch * job->heads * job->tokens * seen * job->size < LEAST_SHARED_VALUES ? 1 : job->threads;
  const int64_t scratch = 3 * ROUND_UP(job->size, LANES) * sizeof(float);
  if (run_tasks(append, job, pairs, scratch, pairs * job->tokens * job->size < TASK_VALUES ? 1 : threads)) return 1;
  return job->tokens == 1 ? attend_one(job, threads) : attend_many(job, threads);
}
