// The memory layout of a packed weight matrix: [panel][depth][PANEL] words of 32 bits.
//
// A panel holds the weights of PANEL outputs, in the order that the matmul reads them. A word is one float32, or
// the bfloat16 weights of two neighbouring inputs, the earlier in its low half. In a gated matrix a panel's first
// vector belongs to the gate and its second to the up projection, so the two meet in registers.
#pragma once

#include "activation.h"
#include "vector.h"

#define PANEL (2 * LANES)
#define STRIP 16  // words; the depth is padded with zeros to whole strips

typedef enum {
    FLOAT32,
    BFLOAT16,      // widened in registers: the same arithmetic, and bits, as FLOAT32
    BFLOAT16_DOT,  // activations are rounded to bfloat16 too, for the AVX512-BF16 instruction
} Format;

// matrix.py declares the same fields.
typedef struct {
    uint32_t *words;
    int64_t outputs, inputs, format, gated;
} Matrix;

INLINE int64_t inputs_per_word(Format format) { return format == FLOAT32 ? 1 : 2; }
INLINE int64_t outputs_per_panel(const Matrix *m) { return m->gated ? LANES : PANEL; }
INLINE int64_t panels_of(const Matrix *m) { return divide_up(m->outputs, outputs_per_panel(m)); }
INLINE int64_t depth_of(const Matrix *m) { return round_up(divide_up(m->inputs, inputs_per_word(m->format)), STRIP); }

INLINE uint32_t *panel_at(const Matrix *m, int64_t panel, int64_t depth) {
    return m->words + (panel * depth_of(m) + depth) * PANEL;
}

// matmul.c. x: [rows, inputs]. result: [rows, outputs]. The activation is for a gated matrix.
// bias: [outputs], or for a gated matrix the gate's and then the up projection's, or NULL.
EXPORT void matmul(const Matrix *m, const float *x, int64_t rows, const Activation *activation, const float *bias,
                   float *result, int64_t threads);
