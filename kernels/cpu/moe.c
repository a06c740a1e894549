// Mixture of experts: top-k routing, sorting the tokens by expert, the grouped matmul, and the weighted sum.
#include "matrix.h"
#include "threads.h"

typedef struct {
    const float *logits;
    int64_t *choices;
    float *weights;
    int64_t experts, chosen;
    bool normalise;
} Routing;

static void route_rows(void *job, int64_t first, int64_t last) {
    const Routing r = *(Routing *)job;
    for (int64_t token = first; token < last; token++) {
        const float *logits = r.logits + token * r.experts;
        int64_t *choices = r.choices + token * r.chosen;
        for (int64_t expert = 0; expert < r.experts; expert++) {  // an insertion sort that keeps the top k
            int64_t place = least(expert, r.chosen);
            for (; place > 0 && logits[expert] > logits[choices[place - 1]]; place--)
                if (place < r.chosen) choices[place] = choices[place - 1];
            if (place < r.chosen) choices[place] = expert;
        }
        float highest = logits[choices[0]], total = 0, *weights = r.weights + token * r.chosen;
        for (int64_t i = 0; i < (r.normalise ? r.chosen : r.experts); i++)
            total += expf(logits[r.normalise ? choices[i] : i] - highest);
        for (int64_t i = 0; i < r.chosen; i++) weights[i] = expf(logits[choices[i]] - highest) / total;
    }
}

// logits: [tokens, experts]. choices and weights: [tokens, chosen].
EXPORT void route(const float *logits, int64_t tokens, int64_t experts, int64_t chosen, int64_t normalise,
                  int64_t *choices, float *weights, int64_t threads) {
    Routing job = {logits, choices, weights, experts, chosen, normalise};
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

// x: [rows, inputs], in order of expert. result: [rows, outputs].
// Returns an expert whose rows do not follow on from the last one's, or -1 once the work is done.
EXPORT int64_t grouped_matmul(const Matrix *const *matrices, int64_t experts, const int64_t *starts,
                              const float *x, int64_t rows, int64_t activation, float *result, int64_t threads) {
    for (int64_t e = 0; e < experts; e++)
        if (starts[0] || starts[e] > starts[e + 1] || starts[experts] != rows) return e;
    for (int64_t e = 0; e < experts; e++) {
        const Matrix *m = matrices[e];
        int64_t first = starts[e], count = starts[e + 1] - first;
        if (count) matmul(m, x + first * m->inputs, count, activation, result + first * m->outputs, threads);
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
