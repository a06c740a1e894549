// The matmul x Wᵀ, with the gated MLP's activation fused in, and the packing of its weights.
//
// It is blocked as BLAS is. Rows are cut into bands that fit the L2 cache, and each thread gets a run of (band, panel)
// pairs. The inputs (the depth) are cut into slabs. A band is cut into tiles, whose sums fill the registers. Whatever
// the blocking, each output is one chain of multiply-adds over its inputs in order, so it is batch-invariant.
#include "activation.h"
#include "matrix.h"
#include "threads.h"

#define TILE_ROWS (REGISTERS == 32 ? 12 : 6)
#define BAND_FLOATS (LANES == 16 ? 96 * 1024 : 48 * 1024)  // under half the L2 of such a processor
#define BAND_ROWS 192
#define SLAB_INPUTS (LANES == 16 ? 1024 : 768)
#define PANELS_AT_ONCE 32  // whose sums are kept from one slab to the next

typedef struct {
    const Matrix *matrix;
    const float *x, *bias;
    float *result;
    int64_t rows, bands, slab_depth;
    const Activation *activation;
} Matmul;

typedef Floats Sums[2];  // one row's, over one panel

// One tile's pass through one slab of one panel.
typedef struct {
    const float *x;  // as `stage` leaves it
    const uint32_t *weights;
    int64_t depth;
    const Sums *before;  // NULL in the first slab
    Sums *after;         // NULL in the last slab, which writes `result`
    const float *bias;   // from the panel's first output on, or NULL
    float *result;
    int64_t result_stride, columns_left;
    bool gated;
    const Activation *activation;
    const char *ahead;  // weights to prefetch meanwhile
    int64_t ahead_step;
} Pass;

#ifdef __AVX512BF16__
#define HAS_BFLOAT16_DOT 1
INLINE Floats dot_pairs(Floats a, Floats b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
INLINE Floats round_to_pairs(Floats first, Floats second) { return (Floats)_mm512_cvtne2ps_pbh(second, first); }
#else
#define HAS_BFLOAT16_DOT 0
Floats dot_pairs(Floats a, Floats b, Floats sum), round_to_pairs(Floats first, Floats second);  // never called
#endif

EXPORT int64_t has_bfloat16_dot(void) { return HAS_BFLOAT16_DOT; }

// Floats of a staged row that go with one word of weights.
INLINE int64_t staged_per_word(Format format) { return format == BFLOAT16 ? 2 : 1; }

// Copies a tile's rows to [strip][row][floats of a strip], so that they are read as one stream at constant offsets.
static void stage(float *to, const float *x, int64_t rows, const Matrix *m, int64_t from_depth, int64_t depth) {
    int64_t per_word = inputs_per_word(m->format), width = STRIP * staged_per_word(m->format);
    int64_t inputs = m->inputs, start = from_depth * per_word, end = start + depth * per_word;
    bool rounded = HAS_BFLOAT16_DOT && m->format == BFLOAT16_DOT;
    for (int64_t r = 0; r < rows; r++, x += inputs) {
        float *strip = to + r * width;
        for (int64_t k = start; k < end; k += STRIP * per_word, strip += rows * width)
            if (rounded)
                store(strip, round_to_pairs(load_up_to(x + k, inputs - k, 0),
                                            load_up_to(x + k + LANES, inputs - k - LANES, 0)));
            else
                for (int64_t i = 0; i < width; i += LANES) store(strip + i, load_up_to(x + k + i, inputs - k - i, 0));
    }
}

INLINE void accumulate(Sums *sums, int rows, const float *x, Floats left, Floats right, Format format) {
    UNROLLED for (int r = 0; r < rows; r++) {
        Floats input = splat(x[r * STRIP * staged_per_word(format)]);
        sums[r][0] = format == BFLOAT16_DOT ? dot_pairs(input, left, sums[r][0]) : fused(input, left, sums[r][0]);
        sums[r][1] = format == BFLOAT16_DOT ? dot_pairs(input, right, sums[r][1]) : fused(input, right, sums[r][1]);
    }
}

INLINE Floats low_halves(const uint32_t *words) { return (Floats)((Words)load(words) << 16); }
INLINE Floats high_halves(const uint32_t *words) { return (Floats)((Words)load(words) & 0xFFFF0000); }

INLINE void multiply_tile(const Pass *pass, int rows, Format format, Sums *totals) {
    Sums sums[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) sums[r][v] = pass->before ? pass->before[r][v] : splat(0);

    const float *x = pass->x;
    const uint32_t *w = pass->weights;
    const char *ahead = pass->ahead;
    for (int64_t at = 0; at < pass->depth; at += STRIP, x += (rows - 1) * STRIP * staged_per_word(format)) {
        ROLLED for (int k = 0; k < STRIP; k++, w += PANEL, x += staged_per_word(format)) {
            prefetch(ahead);
            if (PANEL * 4 > CACHE_LINE) prefetch(ahead + CACHE_LINE);
            ahead += pass->ahead_step;
            if (format == BFLOAT16) {
                accumulate(sums, rows, x, low_halves(w), low_halves(w + LANES), format);
                accumulate(sums, rows, x + 1, high_halves(w), high_halves(w + LANES), format);
            } else {
                accumulate(sums, rows, x, load_once(w), load_once(w + LANES), format);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < 2; v++) totals[r][v] = sums[r][v];
}

// Makes the row count and the format constants, so that each pair gets a loop of its own.
static __attribute__((noinline)) void multiply_any_tile(const Pass *pass, int rows, Format format, Sums *totals) {
#define CASE(n)                                                                                          \
    case n:                                                                                              \
        if (n > TILE_ROWS) break;                                                                        \
        if (format == FLOAT32) multiply_tile(pass, n, FLOAT32, totals);                                  \
        if (format == BFLOAT16) multiply_tile(pass, n, BFLOAT16, totals);                                \
        if (format == BFLOAT16_DOT && HAS_BFLOAT16_DOT) multiply_tile(pass, n, BFLOAT16_DOT, totals);    \
        break;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12) }
#undef CASE
}

static void add_bias(const Pass *pass, int rows, Sums *totals) {
    int64_t left = pass->columns_left;
    Floats first = load_up_to(pass->bias, left, 0);
    Floats second = pass->gated ? load_up_to(pass->bias + pass->result_stride, left, 0)
                                : load_up_to(pass->bias + LANES, left - LANES, 0);
    for (int r = 0; r < rows; r++) totals[r][0] += first, totals[r][1] += second;
}

static void run_pass(const Pass *pass, int rows, Format format) {
    Sums totals[TILE_ROWS];
    for (int r = 0; r < rows && !pass->after; r++) {
        prefetch_to_write(pass->result + r * pass->result_stride);
        if (!pass->gated) prefetch_to_write(pass->result + r * pass->result_stride + LANES);
    }
    multiply_any_tile(pass, rows, format, pass->after ? pass->after : totals);
    if (pass->after) return;
    if (pass->bias) add_bias(pass, rows, totals);
    for (int r = 0; r < rows; r++) {
        float *to = pass->result + r * pass->result_stride;
        if (pass->gated) {
            store_up_to(to, pass->columns_left, apply_gate(totals[r][0], totals[r][1], pass->activation));
        } else {
            store_up_to(to, pass->columns_left, totals[r][0]);
            store_up_to(to + LANES, pass->columns_left - LANES, totals[r][1]);
        }
    }
}

// Rows from `row` on, times the panels from `first` up to `last`. The thread's next panel will be `following`.
static void multiply_band(const Matmul *mm, int64_t row, int64_t rows, int64_t first, int64_t last, int64_t following) {
    static _Thread_local ALIGNED float staged[BAND_FLOATS];
    static _Thread_local Sums kept[PANELS_AT_ONCE][BAND_ROWS];
    const Matrix *m = mm->matrix;
    int64_t full_depth = depth_of(m), tiles = divide_up(rows, TILE_ROWS), starts[BAND_ROWS / TILE_ROWS + 1];
    for (int64_t tile = 0; tile <= tiles; tile++) starts[tile] = rows * tile / tiles;

    for (int64_t at = 0; at < full_depth; at += mm->slab_depth) {
        int64_t depth = least(mm->slab_depth, full_depth - at), row_floats = depth * staged_per_word(m->format);
        bool last_slab = at + depth == full_depth;
        for (int64_t panel = first; panel < last; panel++) {
            // The tiles share out the prefetch of the next weights, so that memory is read at an even pace.
            const uint32_t *next = panel + 1 < last ? panel_at(m, panel + 1, at)
                                   : last_slab      ? panel_at(m, following, 0)
                                                    : panel_at(m, first, at + depth);
            int64_t ahead_step = divide_up(PANEL * 4, tiles), column = panel * outputs_per_panel(m);
            for (int64_t tile = 0; tile < tiles; tile++) {
                int64_t start = starts[tile], count = starts[tile + 1] - start;
                float *x = staged + start * row_floats;
                if (panel == first) stage(x, mm->x + (row + start) * m->inputs, count, m, at, depth);
                Pass pass = {
                    .x = x,
                    .weights = panel_at(m, panel, at),
                    .depth = depth,
                    .before = at ? &kept[panel - first][start] : NULL,
                    .after = last_slab ? NULL : &kept[panel - first][start],
                    .bias = mm->bias ? mm->bias + column : NULL,
                    .result = mm->result + (row + start) * m->outputs + column,
                    .result_stride = m->outputs,
                    .columns_left = m->outputs - column,
                    .gated = m->gated,
                    .activation = mm->activation,
                    .ahead = (const char *)next + tile * depth * ahead_step,
                    .ahead_step = ahead_step,
                };
                run_pass(&pass, count, m->format);
            }
        }
    }
}

static void multiply_pairs(void *job, int64_t first, int64_t last) {
    const Matmul *mm = job;
    int64_t panels = panels_of(mm->matrix), at_once = mm->slab_depth < depth_of(mm->matrix) ? PANELS_AT_ONCE : panels;
    while (first < last) {
        int64_t band = first / panels, panel = first % panels;
        int64_t count = least(at_once, least(panels - panel, last - first));
        int64_t row = mm->rows * band / mm->bands, end = mm->rows * (band + 1) / mm->bands;
        first += count;
        multiply_band(mm, row, end - row, panel, panel + count, least(first, last - 1) % panels);
    }
}

// The fewest bands that fit the cache, or more if the (band, panel) pairs then divide better among the threads.
static int64_t count_bands(int64_t rows, int64_t row_floats, int64_t panels, int64_t threads) {
    const int64_t reading_cost = 4;  // of a panel, in rows' worth of arithmetic
    int64_t fewest = divide_up(rows, least(BAND_ROWS, BAND_FLOATS / row_floats));
    int64_t best = fewest, best_cost = INT64_MAX;
    for (int64_t bands = fewest; bands < fewest + threads && bands <= divide_up(rows, TILE_ROWS); bands++) {
        int64_t cost = divide_up(bands * panels, threads) * (divide_up(rows, bands) + reading_cost);
        if (cost < best_cost) best = bands, best_cost = cost;
    }
    return best;
}

EXPORT void matmul(const Matrix *m, const float *x, int64_t rows, const Activation *activation, const float *bias,
                   float *result, int64_t threads) {
    int64_t depth = depth_of(m), slabs = divide_up(depth * staged_per_word(m->format), SLAB_INPUTS);
    int64_t slab_depth = round_up(divide_up(depth, slabs), STRIP);
    int64_t bands = count_bands(rows, slab_depth * staged_per_word(m->format), panels_of(m), threads);
    Matmul job = {m, x, bias, result, rows, bands, slab_depth, activation};
    in_parallel(multiply_pairs, &job, bands * panels_of(m), threads);
}

// Packing weights into panels, and reading rows back out of them for the embedding.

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
