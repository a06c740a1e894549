// The memory layout of one layer's KV cache: [block][kv head][keys, then values].
//
// Keys are [width][BLOCK], so that a vector holds one element of many positions, and scores need no sum across
// lanes. Values are [BLOCK][width]. The width is the head size, padded with zeros to whole cache lines.
// Latent attention has keys alone: the last `latent` elements of each are its value.
#pragma once

#include "vector.h"

#define BLOCK 16  // specs.py's BLOCK_SIZE
#define MAX_WIDTH 576

typedef struct {
    float *floats;
    int64_t block_stride, size, width, latent;  // `latent` is 0 if values are stored
    int64_t value_size, value_width, head_floats;
} Cache;

INLINE Cache cache_at(float *floats, int64_t block_stride, int64_t size, int64_t latent) {
    int64_t width = round_up(size, 16), value_size = latent ? latent : size;
    int64_t head_floats = (latent ? 1 : 2) * BLOCK * width;
    return (Cache){floats, block_stride, size, width, latent, value_size, round_up(value_size, 16), head_floats};
}

INLINE float *keys_of(const Cache *cache, int64_t block, int64_t head) {
    return cache->floats + block * cache->block_stride + head * cache->head_floats;
}

INLINE float *values_of(const Cache *cache, int64_t block, int64_t head) {
    return keys_of(cache, block, head) + BLOCK * cache->width;
}
