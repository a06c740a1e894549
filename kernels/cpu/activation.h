// The gated activations, which specs.py defines.
#pragma once

#include "vector.h"

typedef enum { SILU, GELU_TANH, SIGMOID, CLAMPED_SWIGLU } Activation;  // in the order of specs.py's Activation

#define SWIGLU_ALPHA 1.702f
#define SWIGLU_LIMIT 7

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

INLINE Floats times_sigmoid(Floats x, Floats argument) {
    return x / (1 + power_of_two(-larger(splat(-128), argument * LOG2_E)));
}

INLINE Floats at_most(Floats x, float limit) { return -larger(splat(-limit), -x); }

// Each activation has a sigmoid in it: GELU's (1 + tanh y) / 2 is the sigmoid of 2y.
INLINE Floats apply_gate(Floats g, Floats x, Activation activation) {
    if (activation == SILU) return times_sigmoid(g, g) * x;
    if (activation == GELU_TANH) return times_sigmoid(g, g * (1.59576912f + 0.0713548163f * g * g)) * x;
    if (activation == SIGMOID) return times_sigmoid(x, g);
    g = at_most(g, SWIGLU_LIMIT);
    return times_sigmoid(g, SWIGLU_ALPHA * g) * (larger(splat(-SWIGLU_LIMIT), at_most(x, SWIGLU_LIMIT)) + 1);
}
