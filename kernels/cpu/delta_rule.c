// The gated delta rule and its convolution, as kernels/delta_rule.py defines them, for all of a step's runs.
//
// There are two phases. The first convolves the tokens, which do not wait for one another. In the second, a task takes
// one sequence's tokens in order through one value head's memory. A prompt's token and a decode go through the same
// arithmetic, so the kernel is batch-invariant. The chunkwise form that GPUs use would round them differently.
#include "activation.h"
#include "threads.h"

// The columns of a memory do not meet, so it is cut into tiles of columns that fit the L1 cache: [tile][key][column].
#define MEMORY_VECTORS (LANES == 16 ? 2 : 4)
#define MEMORY_COLUMNS (MEMORY_VECTORS * LANES)
#define MEMORY_LEAD 1024  // floats that prefetching runs ahead

enum { FRESH = -1, NEXT, REPEAT, NO_SLOT = -1 };  // interface.py's

// What a token brings to one value head, beside its query, key and value.
typedef struct {
    float decay, strength, overlap;  // the overlap is query · key
} Scalars;

typedef struct {
    const float *x, *decay, *strength, *tap_weights, *decay_rates, *decay_biases;
    int64_t x_stride, decay_stride, strength_stride;
    int64_t key_heads, value_heads, key_size, value_size, taps, channels;
    const int32_t *first_runs, *token_starts, *beginnings, *slots, *snapshots;
    int64_t sequences, tokens;
    float *states;
    int64_t state_stride;
    float *convolved;  // [query, key or value head][token][size]
    Scalars *scalars;  // [value head][token]
    float *result;
    ALIGNED int64_t next_task;
} Delta;

// One value head's part of a state. The memory lacks the last token's update, whose terms lie beside it. So a token
// applies that update and reads the memory in a single pass, and to repeat a token is only to drop its update.
typedef struct {
    float *memory, *key, *correction, *decay;
} HeadState;

// A slot holds all the heads' memories, then their keys, corrections and decays, and then the convolution's window.
static HeadState head_state(const Delta *d, int64_t slot, int64_t head) {
    float *memories = d->states + slot * d->state_stride;
    float *keys = memories + d->value_heads * d->key_size * d->value_size;
    float *corrections = keys + d->value_heads * d->key_size, *decays = corrections + d->value_heads * d->value_size;
    return (HeadState){memories + head * d->key_size * d->value_size, keys + head * d->key_size,
                       corrections + head * d->value_size, decays + head};
}

// [taps][channels], the latest inputs.
static float *window_of(const Delta *d, int64_t slot) { return head_state(d, slot, 0).decay + d->value_heads; }

// The input at `token`, for the sequence that begins with `run`. Those before its start come from its window.
static const float *input_at(const Delta *d, int64_t run, int64_t token) {
    int64_t before = d->token_starts[run] - token;
    if (before <= 0) return d->x + token * d->x_stride;
    return window_of(d, d->slots[run]) + (d->taps - (d->beginnings[run] == REPEAT) - before) * d->channels;
}

INLINE float *query_at(const Delta *d, int64_t head, int64_t token) {
    return d->convolved + (head * d->tokens + token) * d->key_size;
}

INLINE float *key_at(const Delta *d, int64_t head, int64_t token) { return query_at(d, d->key_heads + head, token); }

INLINE float *value_at(const Delta *d, int64_t head, int64_t token) {
    return key_at(d, d->key_heads, 0) + (head * d->tokens + token) * d->value_size;
}

// A memory that decays passes through the denormal numbers, on which an x86 may be a hundred times slower. So a thread
// flushes them to zero while it works here.
static void without_denormals(Work *work, void *job, int64_t first, int64_t last) {
#ifdef __SSE2__
    const unsigned flush_to_zero = 0x8000, denormals_are_zero = 0x40, usual = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(usual | flush_to_zero | denormals_are_zero);
    work(job, first, last);
    __builtin_ia32_ldmxcsr(usual);
#else
    work(job, first, last);
#endif
}

// The convolution and its SiLU, for `size` channels from `start` on. inputs: a row for each tap.
static void convolve_head(const Delta *d, float *to, const float *const *inputs, int64_t start, int64_t size) {
    for (int64_t i = 0, left = size; left > 0; i += LANES, left -= LANES) {
        Floats sum = {0};
        for (int64_t tap = 0; tap < d->taps; tap++)
            sum = fused(load_up_to(d->tap_weights + tap * d->channels + start + i, left, 0),
                        load_up_to(inputs[tap] + start + i, left, 0), sum);
        store_up_to(to + i, left, times_sigmoid(sum, sum));
    }
}

static void set_length(float *x, int64_t size, float length) {
    float scale = length / sqrtf(dot(x, x, size) + 1e-6f);
    for (int64_t i = 0; i < size; i++) x[i] *= scale;
}

static void prepare_token(const Delta *d, int64_t run, int64_t token) {
    const float *inputs[d->taps];
    for (int64_t tap = 0; tap < d->taps; tap++) inputs[tap] = input_at(d, run, token + tap + 1 - d->taps);
    int64_t size = d->key_size, group = d->value_heads / d->key_heads;
    for (int64_t key_head = 0; key_head < d->key_heads; key_head++) {
        float *query = query_at(d, key_head, token), *key = key_at(d, key_head, token);
        convolve_head(d, query, inputs, key_head * size, size);
        convolve_head(d, key, inputs, (d->key_heads + key_head) * size, size);
        set_length(query, size, 1 / sqrtf(size));
        set_length(key, size, 1);
        float overlap = dot(query, key, size);
        for (int64_t head = key_head * group; head < (key_head + 1) * group; head++) {
            int64_t start = 2 * d->key_heads * size + head * d->value_size;
            convolve_head(d, value_at(d, head, token), inputs, start, d->value_size);
            float a = d->decay[token * d->decay_stride + head] + d->decay_biases[head];
            float b = d->strength[token * d->strength_stride + head], softplus = a > 20 ? a : log1pf(expf(a));
            d->scalars[head * d->tokens + token] =
                (Scalars){expf(-d->decay_rates[head] * softplus), sigmoid(b), overlap};
        }
    }
}

static __attribute__((noinline)) void prepare_tokens(void *job, int64_t first, int64_t last) {
    const Delta *d = job;
    for (int64_t token = first, sequence = 0; token < last; token++) {
        while (d->token_starts[d->first_runs[sequence + 1]] <= token) sequence++;
        prepare_token(d, d->first_runs[sequence], token);
    }
}

// Takes a run's tokens through the tile of `columns` from `start` on.
INLINE void advance_tile(const Delta *d, const HeadState *state, int64_t run, int64_t head, int64_t start,
                         int64_t columns) {
    int64_t key_size = d->key_size, key_head = head / (d->value_heads / d->key_heads);
    const float *last_key = state->key;
    float last_decay = *state->decay, *corrections = state->correction + start;
    for (int64_t token = d->token_starts[run]; token < d->token_starts[run + 1]; token++) {
        const float *query = query_at(d, key_head, token), *key = key_at(d, key_head, token);
        const float *value = value_at(d, head, token) + start;
        float *row = state->memory + start * key_size;
        float *result = d->result + (token * d->value_heads + head) * d->value_size + start;
        for (int64_t i = 0; i < columns; i += LINE_FLOATS) prefetch(value + i), prefetch_to_write(result + i);

        Floats correction[MEMORY_VECTORS], by_query[MEMORY_VECTORS], by_key[MEMORY_VECTORS];
        UNROLLED for (int v = 0; v < MEMORY_VECTORS; v++) {
            correction[v] = load_up_to(corrections + v * LANES, columns - v * LANES, 0);
            by_query[v] = by_key[v] = splat(0);
        }
        int64_t lead = token == d->token_starts[run] ? MEMORY_LEAD : 0;  // later tokens find the tile in the cache
        ROLLED for (int64_t i = 0; i < key_size; i++, row += columns) {
            UNROLLED for (int line = 0; line < MEMORY_COLUMNS; line += LINE_FLOATS) prefetch(row + lead + line);
            Floats written = splat(last_key[i]), q = splat(query[i]), k = splat(key[i]);
            UNROLLED for (int v = 0; v < MEMORY_VECTORS; v++) {
                Floats memory = load_up_to(row + v * LANES, columns - v * LANES, 0) * last_decay;
                memory = fused(written, correction[v], memory);
                store_up_to(row + v * LANES, columns - v * LANES, memory);
                by_query[v] = fused(q, memory, by_query[v]);
                by_key[v] = fused(k, memory, by_key[v]);
            }
        }

        Scalars s = d->scalars[head * d->tokens + token];
        UNROLLED for (int v = 0; v < MEMORY_VECTORS; v++) {
            int64_t left = columns - v * LANES;
            Floats next = s.strength * (load_up_to(value + v * LANES, left, 0) - s.decay * by_key[v]);
            store_up_to(corrections + v * LANES, left, next);
            store_up_to(result + v * LANES, left, s.decay * by_query[v] + s.overlap * next);
        }
        last_key = key, last_decay = s.decay;
    }
}

static void advance_head(const Delta *d, int64_t run, int64_t head) {
    HeadState state = head_state(d, d->slots[run], head);
    size_t key_bytes = d->key_size * sizeof(float), memory_bytes = key_bytes * d->value_size;
    if (d->beginnings[run] == FRESH) memset(state.memory, 0, memory_bytes);
    if (d->beginnings[run] != NEXT) {  // an update that changes no bit: adding -0 keeps even the sign of a zero
        memset(state.key, 0, key_bytes);
        for (int64_t i = 0; i < d->value_size; i++) state.correction[i] = -0.f;
        *state.decay = 1;
    }
    int64_t start = 0, last = d->token_starts[run + 1] - 1;
    for (; start + MEMORY_COLUMNS <= d->value_size; start += MEMORY_COLUMNS)
        advance_tile(d, &state, run, head, start, MEMORY_COLUMNS);
    if (start < d->value_size) advance_tile(d, &state, run, head, start, d->value_size - start);
    memcpy(state.key, key_at(d, head / (d->value_heads / d->key_heads), last), key_bytes);
    *state.decay = d->scalars[head * d->tokens + last].decay;

    if (d->snapshots[run] == NO_SLOT) return;
    HeadState copy = head_state(d, d->snapshots[run], head);
    memcpy(copy.memory, state.memory, memory_bytes);
    memcpy(copy.key, state.key, key_bytes);
    memcpy(copy.correction, state.correction, d->value_size * sizeof(float));
    *copy.decay = *state.decay;
}

// Writes to `slot` the window that follows `run`. Rows only move down, so that may be the slot which they come from.
static void save_window(const Delta *d, int64_t first_run, int64_t run, int64_t slot) {
    for (int64_t tap = 0; tap < d->taps; tap++)
        memmove(window_of(d, slot) + tap * d->channels,
                input_at(d, first_run, d->token_starts[run + 1] - d->taps + tap), d->channels * sizeof(float));
}

// A sequence has a task for each value head, and one for its window. They differ in cost, so threads claim them.
static __attribute__((noinline)) void advance_states(void *job, int64_t first, int64_t last) {
    Delta *d = job;
    (void)first, (void)last;
    for (int64_t task, parts = d->value_heads + 1; (task = claim(&d->next_task)) < d->sequences * parts;) {
        int64_t start = d->first_runs[task / parts], end = d->first_runs[task / parts + 1], head = task % parts;
        if (head < d->value_heads) {
            for (int64_t run = start; run < end; run++) advance_head(d, run, head);
            continue;
        }
        for (int64_t run = start; run < end; run++)
            if (d->snapshots[run] != NO_SLOT) save_window(d, start, run, d->snapshots[run]);
        save_window(d, start, end - 1, d->slots[start]);
    }
}

static void first_phase(void *job, int64_t first, int64_t last) { without_denormals(prepare_tokens, job, first, last); }
static void next_phase(void *job, int64_t first, int64_t last) { without_denormals(advance_states, job, first, last); }

// first_runs: [sequences + 1], offsets into the runs. slots and snapshots: [runs], this layer's column.
// scratch: [tokens, channels + 3 * value heads].
EXPORT void delta_rule(const float *x, int64_t x_stride, const float *decay, int64_t decay_stride,
                       const float *strength, int64_t strength_stride, const float *tap_weights,
                       const float *decay_rates, const float *decay_biases, int64_t key_heads, int64_t value_heads,
                       int64_t key_size, int64_t value_size, int64_t taps, int64_t sequences, const int32_t *first_runs,
                       const int32_t *token_starts, const int32_t *beginnings, const int32_t *slots,
                       const int32_t *snapshots, float *states, int64_t state_stride, float *scratch, float *result,
                       int64_t threads) {
    int64_t tokens = token_starts[first_runs[sequences]];
    int64_t channels = 2 * key_heads * key_size + value_heads * value_size;
    Delta d = {
        x, decay, strength, tap_weights, decay_rates, decay_biases,
        x_stride, decay_stride, strength_stride,
        key_heads, value_heads, key_size, value_size, taps, channels,
        first_runs, token_starts, beginnings, slots, snapshots,
        sequences, tokens, states, state_stride,
        .convolved = scratch, .scalars = (Scalars *)(scratch + tokens * channels), .result = result,
    };
    for (int64_t run = 0; run < first_runs[sequences]; run++)
        if (beginnings[run] == FRESH) memset(window_of(&d, slots[run]), 0, taps * channels * sizeof(float));
    in_parallel(first_phase, &d, tokens, threads_for(tokens * channels, threads));
    in_parallel(next_phase, &d, sequences * (value_heads + 1), threads_for(tokens * channels * key_size, threads));
}
