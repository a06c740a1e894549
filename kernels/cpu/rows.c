// The operations that take one token's row at a time: the norm, and the rotation with its write to the cache.
#include "cache.h"
#include "threads.h"

#define WORTH_THREADS 8192  // floats; below this, waking the other threads costs more than they save

typedef struct {
    float *residual, *result;
    const float *update, *weight;
    int64_t hidden;
    float eps;
} Norm;

static void normalise_rows(void *job, int64_t first, int64_t last) {
    const Norm n = *(Norm *)job;
    for (int64_t row = first; row < last; row++) {
        float *residual = n.residual + row * n.hidden, *result = n.result + row * n.hidden;
        Floats squares = {0};
        for (int64_t i = 0, left = n.hidden; left > 0; i += LANES, left -= LANES) {
            Floats x = load_up_to(residual + i, left, 0);
            if (n.update) {
                x += load_up_to(n.update + row * n.hidden + i, left, 0);
                store_up_to(residual + i, left, x);
            }
            squares = fused(x, x, squares);
        }
        float scale = 1 / sqrtf(lane_sum(squares) / n.hidden + n.eps);
        for (int64_t i = 0; i < n.hidden; i++) result[i] = n.weight[i] * (residual[i] * scale);
    }
}

// residual, update (or NULL) and result: [rows, hidden]. weight: [hidden].
EXPORT void add_rms_norm(float *residual, const float *update, const float *weight, float eps, int64_t rows,
                         int64_t hidden, float *result, int64_t threads) {
    Norm norm = {residual, result, update, weight, hidden, eps};
    in_parallel(normalise_rows, &norm, rows, rows * hidden < WORTH_THREADS ? 1 : threads);
}

typedef struct {
    const float *qkv, *rotation;
    const int64_t *slots;
    float *queries;
    Cache cache;
    int64_t query_heads, kv_heads;
} Rotation;

INLINE void rotate(float *restrict to, const float *restrict x, const float *restrict rotation, int64_t half) {
    for (int64_t i = 0; i < half; i++) {
        float cosine = rotation[i], sine = rotation[half + i];
        to[i] = x[i] * cosine - x[half + i] * sine;
        to[half + i] = x[half + i] * cosine + x[i] * sine;
    }
}

static void rotate_rows(void *job, int64_t first, int64_t last) {
    const Rotation r = *(Rotation *)job;
    int64_t size = r.cache.size, width = r.cache.width;
    float key[MAX_WIDTH] = {0};
    for (int64_t token = first; token < last; token++) {
        const float *x = r.qkv + token * (r.query_heads + 2 * r.kv_heads) * size, *rotation = r.rotation + token * size;
        for (int64_t head = 0; head < r.query_heads; head++, x += size)
            rotate(r.queries + (token * r.query_heads + head) * size, x, rotation, size / 2);

        int64_t block = r.slots[token] / BLOCK, offset = r.slots[token] % BLOCK;
        for (int64_t head = 0; head < r.kv_heads; head++, x += size) {
            float *keys = keys_of(&r.cache, block, head) + offset;
            rotate(key, x, rotation, size / 2);
            for (int64_t i = 0; i < width; i++) keys[i * BLOCK] = key[i];

            const float *value = x + r.kv_heads * size;
            float *to = values_of(&r.cache, block, head) + offset * width;
            for (int64_t i = 0; i < width; i += LANES) store(to + i, load_up_to(value + i, size - i, 0));
        }
    }
}

// Returns the index of a slot that lies outside the cache, or -1 once the work is done.
EXPORT int64_t rotate_and_store(const float *qkv, const float *rotation, const int64_t *slots, int64_t tokens,
                                float *cache, int64_t blocks, int64_t block_stride, int64_t query_heads,
                                int64_t kv_heads, int64_t size, float *queries, int64_t threads) {
    for (int64_t i = 0; i < tokens; i++)
        if (slots[i] < 0 || slots[i] >= blocks * BLOCK) return i;
    Rotation job = {qkv, rotation, slots, queries, cache_at(cache, block_stride, size), query_heads, kv_heads};
    in_parallel(rotate_rows, &job, tokens, tokens * query_heads * size < WORTH_THREADS ? 1 : threads);
    return -1;
}
