// Runs a kernel on torch's OpenMP threads.
//
// We call the runtime that torch has already loaded, through the entry point that GNU's, LLVM's and Intel's all
// export. `#pragma omp` would link the compiler's own runtime, which need not be torch's: two pools of spinning
// threads would then fight over the cores. This way the compiler needs no OpenMP at all.
#pragma once

#include "vector.h"

static struct {
    void (*parallel)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);
    int (*thread_number)(void);
    int (*thread_count)(void);
} openmp;

// Until this is called, everything runs on the calling thread.
EXPORT void use_openmp(void *parallel, void *thread_number, void *thread_count) {
    openmp.parallel = parallel;
    openmp.thread_number = thread_number;
    openmp.thread_count = thread_count;
}

// Does the items of a job from `first` up to `last`.
typedef void Work(void *job, int64_t first, int64_t last);

typedef struct {
    Work *work;
    void *job;
    int64_t items;
} Team;

static void do_own_share(void *argument) {
    const Team *team = argument;
    int64_t own = openmp.thread_number(), all = openmp.thread_count();
    int64_t first = team->items * own / all, last = team->items * (own + 1) / all;
    if (first < last) team->work(team->job, first, last);
}

// Give each thread an equal run of the items. The team is all the threads or one, since GNU's runtime ends the
// threads that a smaller team leaves out and has to start them again for the next.
static void in_parallel(Work *work, void *job, int64_t items, int64_t threads) {
    if (threads > 1 && items > 1 && openmp.parallel)
        openmp.parallel(do_own_share, &(Team){work, job, items}, threads, 0);
    else if (items > 0)
        work(job, 0, items);
}

// For items of uneven cost: threads take the next one from a counter as they become free.
INLINE int64_t claim(int64_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
