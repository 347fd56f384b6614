// Share tasks among the threads of torch's own OpenMP team. A second pool would fight it for the cores.
#pragma once
#include <stdlib.h>

#include "vector.h"

// GOMP_parallel, as torch has loaded it. Python sets it.
void (*run_on_team)(void (*body)(void *), void *context, unsigned threads, unsigned flags);

// `scratch` is this thread's own, and keeps its contents between tasks. Its first 64 bytes start as zeros.
typedef void Task(const void *job, int64_t number, void *scratch);

typedef struct {
  Task *task;
  const void *job;
  int64_t count, scratch_bytes;
  ALIGNED int64_t next;
} Queue;

INLINE void *align(void *memory) { return (void *)ROUND_UP((uintptr_t)memory, 64); }

static void take_tasks(void *context) {
  Queue *queue = context;
  void *memory = malloc(queue->scratch_bytes + 128);
  if (!memory) return;
  memset(align(memory), 0, 64);
  for (int64_t number; (number = __atomic_fetch_add(&queue->next, 1, __ATOMIC_RELAXED)) < queue->count;)
    queue->task(queue->job, number, align(memory));
  free(memory);
}

// Returns 0, or 1 if there was no memory for it.
static int run_tasks(Task *task, const void *job, int64_t count, int64_t scratch_bytes, int64_t threads) {
  Queue queue = {task, job, count, scratch_bytes, 0};
  if (threads > 1 && count > 1 && run_on_team)
    run_on_team(take_tasks, &queue, threads, 0);  // with any other number of threads, OpenMP would rebuild the team
  else
    take_tasks(&queue);
  return queue.next < count;
}

// Rows that are quantized or activated go to a thread in runs of about this many values.
#define TASK_VALUES 16384
INLINE int64_t rows_per_task(int64_t width) { return CDIV(TASK_VALUES, width); }
