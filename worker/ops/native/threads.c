/* Each thread gets a run of a job's tasks, works through it from the front, then steals from the back of the others'.
 *
 * The cores are shared with other processes, so a job waits for its tasks and never for a thread: one that is asleep
 * or descheduled loses its run to the rest. A thread reads the job only while it holds a task, and the job cannot end
 * before that task is reported, so a thread that comes late needs no handshake.
 */
#include "threads.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    SPIN_NS = 4000,    /* Most waits for another thread's last task end sooner. */
    YIELD_NS = 200000, /* The gaps between one step's jobs end sooner. */
};

/* A count that threads can wait on. */
struct event {
    _Alignas(64) atomic_uint count;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t raised;
};

struct member {
    _Alignas(64) _Atomic uint64_t run; /* unclaimed tasks: the first in the low half, the end in the high half */
    struct threads *threads;
    pthread_t id;
};

struct threads {
    struct event published, finished;
    _Alignas(64) atomic_int unfinished;
    task_function *function;
    const void *job;
    atomic_bool stopping;
    int count, started;
    void *scratch;
    size_t scratch_bytes;
    struct member members[]; /* The caller is the first. */
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void event_raise(struct event *event) {
    event->count++;
    if (event->sleepers) {
        pthread_mutex_lock(&event->mutex);
        pthread_mutex_unlock(&event->mutex);
        pthread_cond_broadcast(&event->raised);
    }
}

static void event_wait(struct event *event, unsigned seen) {
    for (int64_t start = now_ns(), waited = 0; waited < YIELD_NS; waited = now_ns() - start) {
        if (event->count != seen) return;
        if (waited > SPIN_NS) sched_yield();
    }
    pthread_mutex_lock(&event->mutex);
    event->sleepers++;
    while (event->count == seen) pthread_cond_wait(&event->raised, &event->mutex);
    event->sleepers--;
    pthread_mutex_unlock(&event->mutex);
}

/* Returns -1 when the run is empty. */
static int claim(struct member *owner, bool from_front) {
    uint64_t run = owner->run;
    for (;;) {
        uint32_t first = (uint32_t)run, end = run >> 32;
        if (first == end) return -1;
        if (atomic_compare_exchange_weak(&owner->run, &run, from_front ? run + 1 : run - (UINT64_C(1) << 32)))
            return from_front ? first : end - 1;
    }
}

static void work(struct threads *threads, int self) {
    int done = 0;
    for (int i = 0; i < threads->count; i++) {
        struct member *owner = &threads->members[(self + i) % threads->count];
        for (int task; (task = claim(owner, i == 0)) >= 0; done++) threads->function(threads->job, task);
    }
    if (done && (threads->unfinished -= done) == 0) event_raise(&threads->finished);
}

static void *serve(void *argument) {
    struct member *self = argument;
    struct threads *threads = self->threads;
    for (;;) {
        unsigned seen = threads->published.count;
        if (threads->stopping) return NULL;
        work(threads, self - threads->members);
        event_wait(&threads->published, seen);
    }
}

void threads_run(struct threads *threads, task_function *function, const void *job, int tasks) {
    if (tasks <= 1 || threads->count == 1) {
        for (int task = 0; task < tasks; task++) function(job, task);
        return;
    }
    unsigned finished = threads->finished.count;
    threads->function = function;
    threads->job = job;
    threads->unfinished = tasks;
    for (uint64_t i = 0, first = 0, count = threads->count; i < count; i++) {
        uint64_t end = ((i + 1) * tasks + count - 1) / count;
        threads->members[i].run = end << 32 | first;
        first = end;
    }
    event_raise(&threads->published);
    work(threads, 0);
    event_wait(&threads->finished, finished);
}

int threads_count(const struct threads *threads) { return threads->count; }

void *threads_scratch(struct threads *threads, size_t bytes) {
    if (!threads->scratch || bytes > threads->scratch_bytes) {
        free(threads->scratch);
        threads->scratch_bytes = (bytes / 64 + 1) * 64;
        threads->scratch = aligned_alloc(64, threads->scratch_bytes);
    }
    return threads->scratch;
}

struct threads *threads_start(int count) {
    size_t size = sizeof(struct threads) + count * sizeof(struct member);
    struct threads *threads = aligned_alloc(_Alignof(struct threads), size);
    if (!threads) return NULL;
    memset(threads, 0, size);
    threads->published = threads->finished =
        (struct event){.mutex = PTHREAD_MUTEX_INITIALIZER, .raised = PTHREAD_COND_INITIALIZER};
    threads->count = count;
    for (threads->started = 1; threads->started < count; threads->started++) {
        struct member *member = &threads->members[threads->started];
        member->threads = threads;
        int error = pthread_create(&member->id, NULL, serve, member);
        if (error) {
            threads_stop(threads);
            errno = error;
            return NULL;
        }
    }
    return threads;
}

void threads_stop(struct threads *threads) {
    threads->stopping = true;
    event_raise(&threads->published);
    for (int i = 1; i < threads->started; i++) pthread_join(threads->members[i].id, NULL);
    free(threads->scratch);
    free(threads);
}
