/* A pool of threads that runs one job at a time, for one caller at a time. */
#pragma once

#include <stddef.h>

struct threads;
typedef void task_function(const void *job, int task);

/* `count` includes the caller. Returns NULL, with errno set, on failure. */
struct threads *threads_start(int count);
void threads_stop(struct threads *threads);
int threads_count(const struct threads *threads);

/* Calls `function` once for each of 0 .. tasks - 1. Neighbouring tasks mostly run in order on one thread. */
void threads_run(struct threads *threads, task_function *function, const void *job, int tasks);

/* Memory for the next jobs to share, aligned to a cache line and valid until the next call. NULL if there is none. */
void *threads_scratch(struct threads *threads, size_t bytes);
