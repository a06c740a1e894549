// Paged causal attention with an online softmax, as in FlashAttention, one span of positions at a time.
//
// A task is one chunk of the plan's queries for one KV head. For each span, it visits each run of queries that read the
// same blocks. So a shared prefix is read once, and each query then carries its softmax state on into its own blocks. A
// query's arithmetic depends only on its position and on the keys that it sees, so the kernel is batch-invariant.
#include "plan.h"
#include "threads.h"

#define TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
#define TILE_FLOATS (TILE_VECTORS * LANES)
#define EASY_PACE (16 * LANES)  // floats to prefetch in a step: about what memory delivers to a core meanwhile

// A query's weights are 2^(score - baseline). The baseline is raised to the highest score only when that exceeds it by
// this much. float32 has the range for that, and most spans then need no maximum across lanes and no rescaling.
#define HEADROOM 16

// How many visits prefetching may run ahead. Shared visits are compute-bound and unshared ones memory-bound, so the
// blocks of unshared ones are fetched while the shared ones are computed.
#define LEAD (LANES == 16 ? 32 : 16)

// One span, and the run of the task's queries, from `first` up to `last`, that read it from the same blocks.
typedef struct {
    int64_t span, first, last, blocks;
    const float *keys[SPAN_BLOCKS];  // a span that ends early repeats its last block, whose scores are then masked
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
static const Visit *take_visit(Walk *w) {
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
    float soft_cap;                    // of scores to base 2, or 0
    const float *values[SPAN_BLOCKS];  // of the current visit's blocks, each [BLOCK][value width]
    ALIGNED float latents[SPAN * MAX_WIDTH];
} State;

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

INLINE Quad interleave_low(Quad a, Quad b) { return (Quad){a[0], b[0], a[1], b[1]}; }
INLINE Quad interleave_high(Quad a, Quad b) { return (Quad){a[2], b[2], a[3], b[3]}; }

// From [size][BLOCK] to [BLOCK][width], in squares of four.
static void transpose_block(float *to, const float *from, int64_t size, int64_t width) {
    int64_t i = 0;
    for (; i + 4 <= size; i += 4)
        UNROLLED for (int p = 0; p < BLOCK; p += 4) {
            Quad x[4];
            UNROLLED for (int j = 0; j < 4; j++) x[j] = *(const Quad *)(from + (i + j) * BLOCK + p);
            Quad low[2] = {interleave_low(x[0], x[2]), interleave_low(x[1], x[3])};
            Quad high[2] = {interleave_high(x[0], x[2]), interleave_high(x[1], x[3])};
            *(Quad *)(to + p * width + i) = interleave_low(low[0], low[1]);
            *(Quad *)(to + (p + 1) * width + i) = interleave_high(low[0], low[1]);
            *(Quad *)(to + (p + 2) * width + i) = interleave_low(high[0], high[1]);
            *(Quad *)(to + (p + 3) * width + i) = interleave_high(high[0], high[1]);
        }
    for (; i < size; i++)
        for (int p = 0; p < BLOCK; p++) to[p * width + i] = from[i * BLOCK + p];
}

// Latents are cached only as keys, so a visit lays them out as values, once for all its queries.
static void find_values(State *state, const Visit *visit, const Cache *cache) {
    for (int64_t b = 0; b < visit->blocks; b++) {
        float *copy = state->latents + b * BLOCK * cache->value_width;
        const float *tail = visit->keys[b] + (cache->size - cache->latent) * BLOCK;
        if (cache->latent) transpose_block(copy, tail, cache->latent, cache->value_width);
        state->values[b] = cache->latent ? copy : visit->keys[b] + BLOCK * cache->width;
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
                              const float *const *blocks, int64_t from, int64_t to, int64_t width, Walk *walk) {
    Floats sums[QUERY_TILE][TILE_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = load(outputs + r * width + start + v * LANES);
    for (uint64_t p = from; p < (uint64_t)to;) {
        prefetch_step(walk);
        const float *values = blocks[p / BLOCK] + p % BLOCK * width + start;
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

INLINE void add_value_tile(int rows, float *outputs, float (*weights)[SPAN], const float *const *blocks, int64_t from,
                           int64_t to, int64_t width, Walk *walk) {
    int64_t start = 0;
    for (; start + TILE_FLOATS <= width; start += TILE_FLOATS)
        add_value_vectors(rows, TILE_VECTORS, start, outputs, weights, blocks, from, to, width, walk);
    for (; start + 2 * LANES <= width; start += 2 * LANES)
        add_value_vectors(rows, 2, start, outputs, weights, blocks, from, to, width, walk);
    if (start < width) add_value_vectors(rows, 1, start, outputs, weights, blocks, from, to, width, walk);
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

static __attribute__((noinline)) void add_values(int rows, float *outputs, float (*weights)[SPAN],
                                                 const float *const *blocks, int64_t from, int64_t to, int64_t width,
                                                 Walk *walk) {
    WITH_CONSTANT_ROWS(add_value_tile, rows, outputs, weights, blocks, from, to, width, walk)
}

// `add_values` for rows that see different ranges of positions, each clipped to the range from `low` up to `high`.
static void add_values_ragged(int rows, float *outputs, float (*weights)[SPAN], const float *const *blocks,
                              const int64_t *from, const int64_t *to, int64_t low, int64_t high, Walk *walk) {
    int64_t width = walk->cache->value_width;
    for (int r = 0, end; r < rows; r = end) {
        for (end = r + 1; end < rows && from[end] == from[r] && to[end] == to[r];) end++;
        int64_t start = most(from[r], low), stop = least(to[r], high);
        if (start < stop) add_values(end - r, outputs + r * width, weights + r, blocks, start, stop, width, walk);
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
    if (common_from) add_values_ragged(rows, outputs, scores, state->values, from, to, 0, common_from, walk);
    add_values(rows, outputs, scores, state->values, common_from, common_to, width, walk);
    if (common_to < furthest) add_values_ragged(rows, outputs, scores, state->values, from, to, common_to, SPAN, walk);
}

static void attend(State *state, const Visit *visit, Walk *walk) {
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
    for (const Visit *visit; (visit = take_visit(&walk));) attend(state, visit, &walk);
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
