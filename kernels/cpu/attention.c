// Paged causal attention with an online softmax, as in FlashAttention, one span of positions at a time.
//
// A task is one chunk of the plan's queries for one KV head. For each span, it visits each run of queries that read the
// same blocks. So a shared prefix is read once, and each query then carries its softmax state on into its own blocks. A
// query's arithmetic depends only on its position and on the keys that it sees, so the kernel is batch-invariant.
#include "threads.h"
#include "walk.h"

#define TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
#define TILE_FLOATS (TILE_VECTORS * LANES)
#define EASY_PACE (16 * LANES)  // floats to prefetch in a step: about what memory delivers to a core meanwhile

// A query's weights are 2^(score - baseline). The baseline is raised to the highest score only when that exceeds it by
// this much. float32 has the range for that, and most spans then need no maximum across lanes and no rescaling.
#define HEADROOM 16

typedef struct {
    const Plan *plan;
    const float *queries, *sinks;
    float *result;
    Cache cache;
    int64_t kv_heads, group;
    float scale, soft_cap;
    ALIGNED int64_t next_task;
} Attention;

// The online softmax's state for a task's queries. A row is as wide as the cache's keys, or as its values.
typedef struct {
    ALIGNED float queries[CHUNK_QUERIES * MAX_WIDTH], outputs[CHUNK_QUERIES * MAX_WIDTH];
    Floats totals[CHUNK_QUERIES];  // of the weights, lane by lane
    float baselines[CHUNK_QUERIES];
    float soft_cap;                           // of scores to base 2, or 0
    ALIGNED float latents[SPAN * MAX_WIDTH];  // the current visit's, as values
} State;

// Latents are cached only as keys, so a visit lays them out as values, once for all its queries.
static void find_values(State *state, Visit *visit, const Cache *cache) {
    for (int64_t b = 0; b < visit->blocks; b++) {
        float *copy = state->latents + b * BLOCK * cache->value_width;
        const float *tail = visit->keys[b] + (cache->size - cache->latent) * BLOCK;
        if (cache->latent) transpose_block(copy, tail, cache->latent, cache->value_width);
        visit->values[b] = cache->latent ? copy : visit->keys[b] + BLOCK * cache->width;
    }
}

// scores[r][p] = queries[r] · keys[p], for the first `positions` of a span at least.
INLINE void score_tile(int rows, const float *queries, const Visit *visit, int64_t positions, float (*scores)[SPAN],
                       Walk *walk) {
    int64_t width = walk->cache->width;
    for (int64_t start = 0; start < positions; start += TILE_FLOATS) {
        Floats sums[QUERY_TILE][TILE_VECTORS];
        const float *keys[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            keys[v] = visit->keys[start / BLOCK + v * LANES / BLOCK] + start % BLOCK + v * LANES % BLOCK;
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = splat(0);
        }
        for (int64_t line = 0; line < width; line += LINE_FLOATS) {
            prefetch_step(walk);
            ROLLED for (int i = 0; i < LINE_FLOATS; i++) {
                Floats key[TILE_VECTORS];
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) key[v] = load_once(keys[v] + (line + i) * BLOCK);
                UNROLLED for (int r = 0; r < rows; r++) {
                    Floats query = splat(queries[r * width + line + i]);
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = fused(query, key[v], sums[r][v]);
                }
            }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) store(scores[r] + start + v * LANES, sums[r][v]);
    }
}

static __attribute__((noinline)) void cap_scores(float *scores, int64_t positions, float cap) {
    for (int64_t p = 0; p < positions; p += LANES) store(scores + p, capped(load(scores + p), cap));
}

// Turn one query's scores into weights, in place, and add them to its total. It sees those from `from` up to `to`.
INLINE void update_softmax(float *scores, int64_t from, int64_t to, State *state, int64_t row, int64_t width) {
    Floats x[SPAN / LANES], highest = splat(-INFINITY);
    UNROLLED for (int v = 0; v < SPAN / LANES; v++) {
        x[v] = load(scores + v * LANES);
        Ints positions = lane_numbers() + v * LANES;
        if (to < SPAN) x[v] = choose(positions < (int32_t)to, x[v], splat(-INFINITY));
        if (from > 0) x[v] = choose(positions >= (int32_t)from, x[v], splat(-INFINITY));
        highest = larger(x[v], highest);
    }
    float baseline = state->baselines[row];
    Floats total = state->totals[row];
    if (__builtin_expect(any_above(highest, splat(baseline + HEADROOM)), 0)) {
        float raised = lane_max(highest), *output = state->outputs + row * width;
        Floats shrink = power_of_two(splat(baseline - raised));
        for (int64_t i = 0; i < width; i += LANES) store(output + i, load(output + i) * shrink);
        total *= shrink;
        state->baselines[row] = baseline = raised;
    }
    UNROLLED for (int first = 0; first < SPAN / LANES; first += AT_ONCE) {
        UNROLLED for (int v = first; v < first + AT_ONCE; v++) x[v] -= baseline;
        powers_of_two(x + first, AT_ONCE);
        UNROLLED for (int v = first; v < first + AT_ONCE; v++) store(scores + v * LANES, x[v]), total += x[v];
    }
    state->totals[row] = total;
}

// outputs[r] += weights[r][p] * values[p], for p from `from` up to `to` and `vectors` of elements from `start` on.
INLINE void add_value_vectors(int rows, int vectors, int64_t start, float *outputs, float (*weights)[SPAN],
                              const Visit *visit, int64_t from, int64_t to, int64_t width, Walk *walk) {
    Floats sums[QUERY_TILE][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = load(outputs + r * width + start + v * LANES);
    for (uint64_t p = from; p < (uint64_t)to;) {
        prefetch_step(walk);
        const float *values = visit->values[p / BLOCK] + p % BLOCK * width + start;
        for (uint64_t stop = least(to, (p / BLOCK + 1) * BLOCK); p < stop; p++, values += width) {
            Floats value[TILE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) value[v] = load_once(values + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) {
                Floats weight = splat(weights[r][p]);
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = fused(weight, value[v], sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(outputs + r * width + start + v * LANES, sums[r][v]);
}

INLINE void add_value_tile(int rows, float *outputs, float (*weights)[SPAN], const Visit *visit, int64_t from,
                           int64_t to, int64_t width, Walk *walk) {
    int64_t start = 0;
    for (; start + TILE_FLOATS <= width; start += TILE_FLOATS)
        add_value_vectors(rows, TILE_VECTORS, start, outputs, weights, visit, from, to, width, walk);
    for (; start + 2 * LANES <= width; start += 2 * LANES)
        add_value_vectors(rows, 2, start, outputs, weights, visit, from, to, width, walk);
    if (start < width) add_value_vectors(rows, 1, start, outputs, weights, visit, from, to, width, walk);
}

// Makes the row count a constant, so that each gets a loop of its own.
#define WITH_CONSTANT_ROWS(function, rows, ...)  \
    switch (rows) {                              \
        case 1: function(1, __VA_ARGS__); break; \
        case 2: function(2, __VA_ARGS__); break; \
        case 3: function(3, __VA_ARGS__); break; \
        case 4: function(4, __VA_ARGS__); break; \
        case 5: function(5, __VA_ARGS__); break; \
        case 6: function(6, __VA_ARGS__); break; \
    }

static __attribute__((noinline)) void score(int rows, const float *queries, const Visit *visit, int64_t positions,
                                            float (*scores)[SPAN], Walk *walk) {
    WITH_CONSTANT_ROWS(score_tile, rows, queries, visit, positions, scores, walk)
}

static __attribute__((noinline)) void add_values(int rows, float *outputs, float (*weights)[SPAN], const Visit *visit,
                                                 int64_t from, int64_t to, int64_t width, Walk *walk) {
    WITH_CONSTANT_ROWS(add_value_tile, rows, outputs, weights, visit, from, to, width, walk)
}

// `add_values` for rows that see different ranges of positions, each clipped to the range from `low` up to `high`.
static void add_values_ragged(int rows, float *outputs, float (*weights)[SPAN], const Visit *visit, const int64_t *from,
                              const int64_t *to, int64_t low, int64_t high, Walk *walk) {
    int64_t width = walk->cache->value_width;
    for (int r = 0, end; r < rows; r = end) {
        for (end = r + 1; end < rows && from[end] == from[r] && to[end] == to[r];) end++;
        int64_t start = most(from[r], low), stop = least(to[r], high);
        if (start < stop) add_values(end - r, outputs + r * width, weights + r, visit, start, stop, width, walk);
    }
}

static void attend_tile(State *state, int64_t first, int rows, const Visit *visit, Walk *walk) {
    ALIGNED float scores[QUERY_TILE][SPAN];
    int64_t from[QUERY_TILE], to[QUERY_TILE], common_from = 0, common_to = SPAN, furthest = 0;
    int64_t width = walk->cache->value_width;
    for (int r = 0; r < rows; r++) {
        from[r] = most(0, walk->queries[first + r].first - visit->span * SPAN);
        to[r] = least(SPAN, walk->queries[first + r].length - visit->span * SPAN);
        common_from = most(common_from, from[r]);
        common_to = least(common_to, to[r]);
        furthest = most(furthest, to[r]);
    }
    common_to = most(common_from, common_to);
    score(rows, state->queries + first * walk->cache->width, visit, furthest, scores, walk);
    for (int r = 0; r < rows && state->soft_cap; r++) cap_scores(scores[r], to[r], state->soft_cap);
    for (int r = 0; r < rows; r++) update_softmax(scores[r], from[r], to[r], state, first + r, width);

    // 0 * NaN is NaN, so a masked value must not be read at all.
    float *outputs = state->outputs + first * width;
    if (common_from) add_values_ragged(rows, outputs, scores, visit, from, to, 0, common_from, walk);
    add_values(rows, outputs, scores, visit, common_from, common_to, width, walk);
    if (common_to < furthest) add_values_ragged(rows, outputs, scores, visit, from, to, common_to, SPAN, walk);
}

static void attend(State *state, Visit *visit, Walk *walk) {
    int64_t rows = visit->last - visit->first, tiles = divide_up(rows, QUERY_TILE);
    set_pace(walk, 2 * tiles * divide_up(visit->blocks * walk->cache->width, TILE_FLOATS), EASY_PACE);
    find_values(state, visit, walk->cache);
    for (int64_t tile = 0, start = 0, end; tile < tiles; tile++, start = end) {
        end = rows * (tile + 1) / tiles;
        attend_tile(state, visit->first + start, end - start, visit, walk);
    }
}

static void run_task(const Attention *a, State *state, int64_t task) {
    const int32_t *starts = a->plan->chunk_starts + task / a->kv_heads;
    int64_t count = starts[1] - starts[0], head = task % a->kv_heads;
    const Query *queries = a->plan->queries + starts[0];
    Walk walk = {.cache = &a->cache, .queries = queries, .count = count, .head = head};
    int64_t size = a->cache.size, width = a->cache.width;
    int64_t value_size = a->cache.value_size, value_width = a->cache.value_width;

    for (int64_t row = 0; row < count; row++) {
        const float *query = a->queries + (queries[row].index + head * a->group) * size;
        for (int64_t i = 0; i < width; i += LANES)
            store(state->queries + row * width + i, load_up_to(query + i, size - i, 0) * (a->scale * LOG2_E));
        for (int64_t i = 0; i < value_width; i += LANES) store(state->outputs + row * value_width + i, splat(0));
        // A sink starts the softmax like a first key, with a weight of 1 and a value of 0.
        int64_t query_head = queries[row].index % (a->kv_heads * a->group) + head * a->group;
        const float *sink = a->sinks ? a->sinks + query_head : NULL;
        state->totals[row] = sink ? (Floats){1} : splat(0);
        state->baselines[row] = sink ? *sink * LOG2_E : -INFINITY;
    }
    state->soft_cap = a->soft_cap * LOG2_E;
    for (Visit *visit; (visit = take_visit(&walk));) attend(state, visit, &walk);
    for (int64_t row = 0; row < count; row++) {
        float *result = a->result + (queries[row].index + head * a->group) * value_size;
        float inverse_total = 1 / lane_sum(state->totals[row]);
        for (int64_t i = 0; i < value_size; i += LANES)
            store_up_to(result + i, value_size - i, load(state->outputs + row * value_width + i) * inverse_total);
    }
}

// Tasks differ in cost, so threads claim them one by one from a counter, and ignore `first` and `last`.
static void run_tasks(void *job, int64_t first, int64_t last) {
    static _Thread_local State state;
    Attention *a = job;
    (void)first, (void)last;
    for (int64_t task; (task = claim(&a->next_task)) < a->plan->chunks * a->kv_heads;) run_task(a, &state, task);
}

// A soft cap of 0 is none. sinks: [query heads], or NULL.
// Returns a block of the plan that lies outside the cache, or -1 once the work is done.
EXPORT int64_t attention(const Plan *plan, const float *queries, float scale, float soft_cap, const float *sinks,
                         float *cache, int64_t blocks, int64_t block_stride, int64_t query_heads, int64_t kv_heads,
                         int64_t size, int64_t latent, float *result, int64_t threads) {
    if (plan->blocks_needed > blocks) return plan->blocks_needed - 1;
    Cache layer = cache_at(cache, block_stride, size, latent);
    Attention job = {plan, queries, sinks, result, layer, kv_heads, query_heads / kv_heads, scale, soft_cap, 0};
    in_parallel(run_tasks, &job, plan->chunks * kv_heads, threads);
    return -1;
}
