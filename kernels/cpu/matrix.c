// Puts weights into panels, and reads rows back out of them.
#include "matrix.h"
#include "threads.h"

EXPORT int64_t matrix_bytes(const Matrix *m) { return panels_of(m) * depth_of(m) * PANEL * sizeof(uint32_t); }

typedef struct {
    const Matrix *matrix;
    const char *weight, *up;
} Packing;

static void pack_panels(void *job, int64_t first, int64_t last) {
    const Packing *p = job;
    const Matrix *m = p->matrix;
    int64_t row_bytes = m->inputs * sizeof(uint32_t) / inputs_per_word(m->format), depth = depth_of(m);
    for (int64_t panel = first; panel < last; panel++)
        for (int64_t at = 0; at < depth; at += STRIP) {
            uint32_t strips[PANEL][STRIP], *to = panel_at(m, panel, at);
            for (int column = 0; column < PANEL; column++) {
                int64_t output = panel * outputs_per_panel(m) + (m->gated ? column % LANES : column);
                int64_t bytes_left = output < m->outputs ? row_bytes - at * 4 : 0;
                const char *from = (m->gated && column >= LANES ? p->up : p->weight) + output * row_bytes + at * 4;
                if (bytes_left >= STRIP * 4) {
                    memcpy(strips[column], from, STRIP * 4);
                    prefetch(from + 4 * CACHE_LINE);
                } else {
                    memset(strips[column], 0, STRIP * 4);
                    if (bytes_left) memcpy(strips[column], from, bytes_left);
                }
            }
            for (int k = 0; k < STRIP; k++)
                for (int column = 0; column < PANEL; column++) to[k * PANEL + column] = strips[column][k];
        }
}

// weight, and up if the matrix is gated: [outputs, inputs], of the matrix's own type.
EXPORT void pack(const Matrix *matrix, const void *weight, const void *up, int64_t threads) {
    in_parallel(pack_panels, &(Packing){matrix, weight, up}, panels_of(matrix), threads);
}

typedef struct {
    const Matrix *table;
    const int64_t *tokens;
    uint32_t *result;
} Embedding;

static void embed_tokens(void *job, int64_t first, int64_t last) {
    const Embedding *e = job;
    int64_t inputs = e->table->inputs;
    for (int64_t i = first; i < last; i++) {
        const uint32_t *column = panel_at(e->table, e->tokens[i] / PANEL, 0) + e->tokens[i] % PANEL;
        uint32_t *row = e->result + i * inputs;
        if (e->table->format == FLOAT32)
            for (int64_t k = 0; k < inputs; k++) row[k] = column[k * PANEL];
        else
            for (int64_t k = 0; k < inputs; k++) row[k] = column[k / 2 * PANEL] >> (k % 2 * 16) << 16;
    }
}

// Returns the index of a token that lies outside the table, or -1 once the work is done.
EXPORT int64_t embed(const Matrix *table, const int64_t *tokens, int64_t count, void *result, int64_t threads) {
    for (int64_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= table->outputs) return i;
    in_parallel(embed_tokens, &(Embedding){table, tokens, result}, count, threads);
    return -1;
}
