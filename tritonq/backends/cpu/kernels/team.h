// Share tasks among the threads of torch's own OpenMP team. A second pool would fight it for the cores.
#pragma once
#include <sched.h>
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

// A team that stays together for several queues. One thread leads: it runs `body`, and offers the others each queue.
typedef struct {
  int (*body)(const void *job);
  const void *job;
  int result;
  ALIGNED Queue *_Atomic queue;
  _Atomic int64_t arrivals, offers, is_done;
  ALIGNED _Atomic int64_t helpers;  // that may be reading the queue
} Team;

static _Thread_local Team *led;  // by this thread

INLINE void wait_a_moment(int64_t waits) {
  if (waits > 2000) sched_yield();  // there may be more threads than cores
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

static void join_team(void *context) {
  Team *team = context;
  if (team->arrivals++ == 0) {
    led = team, team->result = team->body(team->job), led = NULL;
    team->is_done = 1;
  }
  for (int64_t taken = 0, waits = 0; !team->is_done; wait_a_moment(waits++)) {
    if (team->offers == taken) continue;
    taken = team->offers, waits = 0, team->helpers++;
    Queue *queue = team->queue;
    if (queue) take_tasks(queue);
    team->helpers--;
  }
}

// `body(job)`, which wakes OpenMP's threads once rather than for each of its queues.
static int run_as_team(int (*body)(const void *), const void *job, int64_t threads) {
  if (threads == 1 || !run_on_team) return body(job);
  Team team = {body, job};
  run_on_team(join_team, &team, threads, 0);
  return team.result;
}

// Returns 0, or 1 if there was no memory for it.
static int run_tasks(Task *task, const void *job, int64_t count, int64_t scratch_bytes, int64_t threads) {
  Queue queue = {task, job, count, scratch_bytes, 0};
  if (threads == 1 || count <= 1 || !run_on_team) {
    take_tasks(&queue);
  } else if (led) {
    led->queue = &queue, led->offers++;
    take_tasks(&queue);
    led->queue = NULL;
    for (int64_t waits = 0; led->helpers; waits++) wait_a_moment(waits);
  } else {
    run_on_team(take_tasks, &queue, threads, 0);  // with any other number of threads, OpenMP would rebuild the team
  }
  return queue.next < count;
}

// Rows that are quantized or activated go to a thread in runs of about this many values.
#define TASK_VALUES 16384
INLINE int64_t rows_per_task(int64_t width) { return CDIV(TASK_VALUES, width); }
