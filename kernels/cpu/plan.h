// Attention's plan for a step: its queries, ordered so that those with a shared prefix are neighbours.
#pragma once

#include "cache.h"

#define SPAN_BLOCKS 4
#define SPAN (SPAN_BLOCKS * BLOCK)  // positions to one update of the softmax; spans start at multiples of this
#define QUERY_TILE 6                // queries to a register tile
#define CHUNK_QUERIES 96            // at most, to one task

// One (token, query head) pair of the first KV head's group. The other KV heads follow the same plan.
typedef struct {
    const int32_t *blocks;  // its sequence's block table
    int32_t index;          // token * query heads + head
    int32_t length;         // it sees the positions from `first` up to this
    int32_t shared;         // leading spans that it reads from the same blocks as the query before it
    int32_t first;
} Query;

typedef struct {
    int64_t chunks, blocks_needed;
    int32_t *chunk_starts;  // [chunks + 1], offsets into the queries
    Query queries[];
} Plan;
