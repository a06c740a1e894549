// Row-wise operations: the residual add fused with RMSNorm, sums of squares, gates, and the soft cap of logits.
#include "activation.h"
#include "threads.h"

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
    in_parallel(normalise_rows, &norm, rows, threads_for(rows * hidden, threads));
}

// x: [rows, columns]. result: [rows].
EXPORT void sum_of_squares(const float *x, int64_t stride, int64_t rows, int64_t columns, float *result) {
    for (int64_t row = 0; row < rows; row++, x += stride) result[row] = dot(x, x, columns);
}

typedef struct {
    const float *gates, *x;
    float *result;
    int64_t gate_stride, x_stride, columns;
    bool one_gate;
    const Activation *activation;
} Gating;

static void gate_rows(void *job, int64_t first, int64_t last) {
    const Gating g = *(Gating *)job;
    for (int64_t row = first; row < last; row++) {
        const float *gates = g.gates + row * g.gate_stride, *x = g.x + row * g.x_stride;
        for (int64_t i = 0, left = g.columns; left > 0; i += LANES, left -= LANES) {
            Floats gate = g.one_gate ? splat(*gates) : load_up_to(gates + i, left, 0);
            Floats gated = apply_gate(gate, load_up_to(x + i, left, 0), g.activation);
            store_up_to(g.result + row * g.columns + i, left, gated);
        }
    }
}

// gates: [rows, columns], or with `one_gate` [rows, 1]. x and result: [rows, columns].
EXPORT void gate(const float *gates, int64_t gate_stride, int64_t one_gate, const float *x, int64_t x_stride,
                 int64_t rows, int64_t columns, const Activation *activation, float *result, int64_t threads) {
    Gating job = {gates, x, result, gate_stride, x_stride, columns, one_gate, activation};
    in_parallel(gate_rows, &job, rows, threads_for(rows * columns, threads));
}

typedef struct {
    float *logits;
    int64_t vocabulary;
    float cap;
} Cap;

static void cap_rows(void *job, int64_t first, int64_t last) {
    const Cap c = *(Cap *)job;
    for (float *row = c.logits + first * c.vocabulary; first < last; first++, row += c.vocabulary)
        for (int64_t i = 0, left = c.vocabulary; left > 0; i += LANES, left -= LANES)
            store_up_to(row + i, left, capped(load_up_to(row + i, left, 0), c.cap));
}

// logits: [rows, vocabulary].
EXPORT void soft_cap(float *logits, int64_t rows, int64_t vocabulary, float cap, int64_t threads) {
    in_parallel(cap_rows, &(Cap){logits, vocabulary, cap}, rows, threads_for(rows * vocabulary, threads));
}
