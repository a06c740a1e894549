// The memory layout of one layer's KV cache: [block][kv head][keys, then values].
//
// Keys are [width][BLOCK], so that a vector holds one element of many positions, and scores need no sum across
// lanes. Values are [BLOCK][width]. The width is the head size, padded with zeros to whole cache lines.
#pragma once

#include "vector.h"

#define BLOCK 16  // interface.py's BLOCK_SIZE
#define MAX_WIDTH 512

typedef struct {
    float *floats;
    int64_t block_stride, size, width;
} Cache;

INLINE Cache cache_at(float *floats, int64_t block_stride, int64_t size) {
    return (Cache){floats, block_stride, size, round_up(size, 16)};
}

INLINE float *keys_of(const Cache *cache, int64_t block, int64_t head) {
    return cache->floats + block * cache->block_stride + head * 2 * BLOCK * cache->width;
}

INLINE float *values_of(const Cache *cache, int64_t block, int64_t head) {
    return keys_of(cache, block, head) + BLOCK * cache->width;
}
