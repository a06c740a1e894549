// Mixture of experts: top-k routing, sorting the tokens by expert, the grouped matmul, and the weighted sum.
#include "activation.h"
#include "matrix.h"
#include "threads.h"

// specs.py's Routing, with a step's tensors.
typedef struct {
    const float *logits, *bias;
    int64_t *choices;
    float *weights;
    int64_t experts, chosen, groups, kept_groups;
    bool normalise, by_sigmoid;
    float scale;
} Routing;

// The indices of the highest `kept` of `count` ranks, best first, by an insertion sort. Ties go to the lowest index.
static void find_best(int64_t *best, int64_t kept, const float *ranks, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t place = least(i, kept);
        for (; place > 0 && ranks[i] > ranks[best[place - 1]]; place--)
            if (place < kept) best[place] = best[place - 1];
        if (place < kept) best[place] = i;
    }
}

// Sinks the ranks of the experts outside the best groups.
static void drop_groups(const Routing *r, float *ranks) {
    int64_t size = r->experts / r->groups, order[r->groups], best[2];
    float group_ranks[r->groups];
    for (int64_t group = 0; group < r->groups; group++) {
        const float *own = ranks + group * size;
        find_best(best, r->by_sigmoid ? 2 : 1, own, size);
        group_ranks[group] = r->by_sigmoid ? own[best[0]] + own[best[1]] : own[best[0]];
    }
    find_best(order, r->groups, group_ranks, r->groups);
    for (int64_t place = r->kept_groups; place < r->groups; place++)
        for (int64_t i = 0; i < size; i++) ranks[order[place] * size + i] = -INFINITY;
}

static float sum_of_exponentials(const float *logits, int64_t count, float baseline) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++) sum += expf(logits[i] - baseline);
    return sum;
}

static void route_rows(void *job, int64_t first, int64_t last) {
    const Routing r = *(Routing *)job;
    float ranks[r.experts];
    for (int64_t token = first; token < last; token++) {
        const float *logits = r.logits + token * r.experts;
        int64_t *choices = r.choices + token * r.chosen;
        for (int64_t i = 0; i < r.experts; i++)
            ranks[i] = r.by_sigmoid ? sigmoid(logits[i]) + (r.bias ? r.bias[i] : 0) : logits[i];
        if (r.kept_groups < r.groups) drop_groups(&r, ranks);
        find_best(choices, r.chosen, ranks, r.experts);

        float highest = logits[choices[0]], total = 0, *weights = r.weights + token * r.chosen;
        for (int64_t i = 0; i < r.chosen; i++)
            total += weights[i] = r.by_sigmoid ? sigmoid(logits[choices[i]]) : expf(logits[choices[i]] - highest);
        if (!r.normalise) total = r.by_sigmoid ? 1 : sum_of_exponentials(logits, r.experts, highest);
        for (int64_t i = 0; i < r.chosen; i++) weights[i] = weights[i] / (total + 1e-20f) * r.scale;  // all may be 0
    }
}

// logits: [tokens, experts]. bias: [experts], or NULL. choices and weights: [tokens, chosen].
EXPORT void route(const float *logits, const float *bias, int64_t tokens, int64_t experts, int64_t chosen,
                  int64_t groups, int64_t kept_groups, int64_t normalise, int64_t by_sigmoid, float scale,
                  int64_t *choices, float *weights, int64_t threads) {
    Routing job = {logits, bias, choices, weights, experts, chosen, groups, kept_groups, normalise, by_sigmoid, scale};
    in_parallel(route_rows, &job, tokens, threads_for(tokens * experts, threads));
}

// A counting sort, into interface.py's Groups. Returns the index of a choice that is no expert, or -1 once it is done.
EXPORT int64_t group(const int64_t *choices, int64_t tokens, int64_t chosen, int64_t experts, int64_t *starts,
                     int64_t *sources, int64_t *places) {
    memset(starts, 0, (experts + 1) * sizeof *starts);
    for (int64_t i = 0; i < tokens * chosen; i++) {
        if (choices[i] < 0 || choices[i] >= experts) return i;
        places[i] = starts[choices[i] + 1]++;
    }
    for (int64_t expert = 0; expert < experts; expert++) starts[expert + 1] += starts[expert];
    for (int64_t i = 0; i < tokens * chosen; i++) sources[places[i] += starts[choices[i]]] = i / chosen;
    return -1;
}

// x: [rows, inputs], in order of expert. result: [rows, outputs]. biases: `matmul`'s for each expert, or NULL.
// Returns an expert whose rows do not follow on from the last one's, or -1 once the work is done.
EXPORT int64_t grouped_matmul(const Matrix *const *matrices, int64_t experts, const int64_t *starts, const float *x,
                              int64_t rows, const Activation *activation, const float *biases, float *result,
                              int64_t threads) {
    for (int64_t e = 0; e < experts; e++)
        if (starts[0] || starts[e] > starts[e + 1] || starts[experts] != rows) return e;
    for (int64_t e = 0; e < experts; e++) {
        const Matrix *m = matrices[e];
        int64_t first = starts[e], count = starts[e + 1] - first;
        const float *bias = biases ? biases + e * (1 + m->gated) * m->outputs : NULL;
        if (count) matmul(m, x + first * m->inputs, count, activation, bias, result + first * m->outputs, threads);
    }
    return -1;
}

typedef struct {
    const float *rows, *weights;
    const int64_t *places;
    float *result;
    int64_t chosen, columns;
} WeightedSum;

static void mix_tokens(void *job, int64_t first, int64_t last) {
    const WeightedSum w = *(WeightedSum *)job;
    for (int64_t token = first; token < last; token++)
        for (int64_t i = 0, left = w.columns; left > 0; i += LANES, left -= LANES) {
            Floats sum = {0};
            for (int64_t c = token * w.chosen; c < (token + 1) * w.chosen; c++)
                sum = fused(splat(w.weights[c]), load_up_to(w.rows + w.places[c] * w.columns + i, left, 0), sum);
            store_up_to(w.result + token * w.columns + i, left, sum);
        }
}

// rows: [tokens * chosen, columns]. Returns the index of a place that is no row, or -1 once the work is done.
EXPORT int64_t mix_experts(const float *rows, const int64_t *places, const float *weights, int64_t tokens,
                           int64_t chosen, int64_t columns, float *result, int64_t threads) {
    for (int64_t i = 0; i < tokens * chosen; i++)
        if (places[i] < 0 || places[i] >= tokens * chosen) return i;
    WeightedSum job = {rows, weights, places, result, chosen, columns};
    in_parallel(mix_tokens, &job, tokens, threads_for(tokens * chosen * columns, threads));
    return -1;
}
