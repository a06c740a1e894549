// The order in which one of attention's tasks reads the KV cache, and the prefetcher that runs ahead of it.
#pragma once

#include "plan.h"

// How many visits prefetching may run ahead. Shared visits are compute-bound and unshared ones memory-bound, so the
// blocks of unshared ones are fetched while the shared ones are computed.
#define LEAD (LANES == 16 ? 32 : 16)

// One span, and the run of the task's queries, from `first` up to `last`, that read it from the same blocks.
typedef struct {
    int64_t span, first, last, blocks;
    const float *keys[SPAN_BLOCKS];    // a span that ends early repeats its last block, whose scores are then masked
    const float *values[SPAN_BLOCKS];  // each [BLOCK][value width]; they are found when its turn comes
} Visit;

// A task's walk through the KV cache, as a sequence of visits, and the prefetcher's position ahead on it.
typedef struct {
    const Cache *cache;
    const Query *queries;
    int64_t count, head;     // count drops to 0 once every visit is found
    int64_t span, position;  // where the search for visits goes on
    uint64_t found, taken;
    Visit visits[LEAD];  // a ring buffer of those found and not yet done
    struct {
        uint64_t visit;
        int64_t block, offset, pace;  // offset and pace count floats
    } ahead;
} Walk;

INLINE bool reaches(const Query *query, int64_t span) {
    return query->length > span * SPAN && query->first < (span + 1) * SPAN;
}

INLINE int64_t first_to_reach_span(const Walk *w, int64_t from) {
    while (from < w->count && !reaches(&w->queries[from], w->span)) from++;
    return from;
}

// The next span that any query sees, if there is one. Sliding windows leave gaps.
INLINE int64_t next_span(const Walk *w) {
    int64_t next = w->span + 1, nearest = INT32_MAX;
    for (int64_t i = 0; i < w->count && nearest > next; i++)
        if (w->queries[i].length > next * SPAN) nearest = least(nearest, w->queries[i].first / SPAN);
    return most(next, nearest);
}

// Finds visits span by span, and within a span run by run, so that each query meets its spans in order.
static bool find_visit(Walk *w, Visit *v) {
    int64_t i = first_to_reach_span(w, w->position);
    if (i == w->count) w->span = next_span(w), i = first_to_reach_span(w, 0);
    if (i == w->count) return false;

    const Query *longest = &w->queries[v->first = i];
    for (i++; i < w->count && w->queries[i].shared > w->span && reaches(&w->queries[i], w->span); i++)
        if (w->queries[i].length > longest->length) longest = &w->queries[i];
    v->last = w->position = i;
    v->span = w->span;
    v->blocks = least(SPAN_BLOCKS, divide_up(longest->length - w->span * SPAN, BLOCK));
    for (int64_t b = 0; b < SPAN_BLOCKS; b++)
        v->keys[b] = keys_of(w->cache, longest->blocks[w->span * SPAN_BLOCKS + least(b, v->blocks - 1)], w->head);
    return true;
}

// NULL at the end of the walk.
static Visit *take_visit(Walk *w) {
    while (w->count && w->found < w->taken + LEAD)
        if (find_visit(w, &w->visits[w->found % LEAD]))
            w->found++;
        else
            w->count = 0;
    return w->taken < w->found ? &w->visits[w->taken++ % LEAD] : NULL;
}

// Prefetch `easy_pace` floats a step, or more if that is needed to fetch the next visit in this one's `steps`.
static void set_pace(Walk *w, int64_t steps, int64_t easy_pace) {
    if (w->ahead.visit < w->taken) w->ahead.visit = w->taken, w->ahead.block = w->ahead.offset = 0;
    int64_t due = 0;
    if (w->ahead.visit == w->taken && w->taken < w->found)
        due = (w->visits[w->taken % LEAD].blocks - w->ahead.block) * w->cache->head_floats;
    w->ahead.pace = round_up(most(easy_pace, divide_up(due, steps)), LINE_FLOATS);
}

// Small, frequent prefetches keep memory busy without filling the processor's queue of outstanding loads.
INLINE void prefetch_step(Walk *w) {
    if (w->ahead.visit == w->found) return;
    const Visit *v = &w->visits[w->ahead.visit % LEAD];
    int64_t end = w->cache->head_floats, stop = least(w->ahead.offset + w->ahead.pace, end);
    for (int64_t i = w->ahead.offset; i < stop; i += LINE_FLOATS) prefetch(v->keys[w->ahead.block] + i);
    w->ahead.offset = stop < end ? stop : 0;
    if (stop == end && ++w->ahead.block == v->blocks) w->ahead.block = 0, w->ahead.visit++;
}
