// The thread pool that runs the kernels.
//
// A step makes hundreds of short calls, so threads must stay awake between them. OpenMP's do so by spinning at a
// barrier that all must reach, so when another program takes one of the cores, every call waits out a time slice. Here
// a waiting thread yields its core, and nobody waits for a thread that has not begun: whoever is free takes the next
// share.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include "vector.h"

#define TURNS_BEFORE_YIELDING 256
#define TURNS_BEFORE_SLEEPING 8192  // a few milliseconds, which covers the gap between two steps

// Processes a job's items from `first` up to `last`.
typedef void Work(void *job, int64_t first, int64_t last);

// The job's fields are written only while no share is claimed, and read only by whoever has claimed one.
static struct {
    ALIGNED int64_t unclaimed;  // shares that no thread has taken yet; it may go below 0
    Work *work;
    void *job;
    int64_t items, shares;
    ALIGNED int64_t unfinished;
    ALIGNED int64_t sleepers, helpers;
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
} pool = {.caller = PTHREAD_MUTEX_INITIALIZER, .sleep = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

INLINE int64_t peek(int64_t *counter) { return __atomic_load_n(counter, __ATOMIC_SEQ_CST); }
INLINE int64_t add(int64_t *counter, int64_t amount) { return __atomic_add_fetch(counter, amount, __ATOMIC_SEQ_CST); }

static void wait_a_turn(int64_t turn) {
    if (turn >= TURNS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void do_share(int64_t share) {
    pool.work(pool.job, pool.items * share / pool.shares, pool.items * (share + 1) / pool.shares);
    add(&pool.unfinished, -1);
}

static bool do_next_share(void) {
    int64_t left = peek(&pool.unclaimed) > 0 ? add(&pool.unclaimed, -1) : -1;
    if (left >= 0) do_share(left + 1);
    return left >= 0;
}

static void *help(void *unused) {
    for (;;) {
        for (int64_t turn = 0; turn < TURNS_BEFORE_SLEEPING; turn = do_next_share() ? 0 : turn + 1) wait_a_turn(turn);
        pthread_mutex_lock(&pool.sleep);
        add(&pool.sleepers, 1);
        if (peek(&pool.unclaimed) <= 0) pthread_cond_wait(&pool.wake, &pool.sleep);
        add(&pool.sleepers, -1);
        pthread_mutex_unlock(&pool.sleep);
    }
    return unused;
}

// Helper threads block all signals. If one cannot be started, the caller does its shares.
static void start_helpers(int64_t count) {
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual);
    for (pthread_t thread; pool.helpers < count; pool.helpers++)
        if (!pthread_create(&thread, NULL, help, NULL)) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

// Cut the items into an equal run for each thread. A caller that finds the pool in use works alone.
static void in_parallel(Work *work, void *job, int64_t items, int64_t threads) {
    int64_t shares = least(items, threads);
    if (shares < 2 || pthread_mutex_trylock(&pool.caller)) {
        if (items > 0) work(job, 0, items);
        return;
    }
    if (pool.helpers < shares - 1) start_helpers(shares - 1);
    pool.work = work, pool.job = job, pool.items = items, pool.unfinished = pool.shares = shares;
    __atomic_store_n(&pool.unclaimed, shares - 1, __ATOMIC_SEQ_CST);
    if (peek(&pool.sleepers)) {
        pthread_mutex_lock(&pool.sleep);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleep);
    }
    do_share(0);
    while (do_next_share()) continue;
    for (int64_t turn = 0; peek(&pool.unfinished); turn++) wait_a_turn(turn);
    pthread_mutex_unlock(&pool.caller);
}

// The threads for memory-bound work on so many floats. With few, waking other threads costs more than it saves.
INLINE int64_t threads_for(int64_t floats, int64_t threads) { return floats < 8192 ? 1 : threads; }

// For items of uneven cost: threads take the next one from a counter as they become free.
INLINE int64_t claim(int64_t *counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
