// The gated activations, which specs.py defines.
#pragma once

#include "vector.h"

// calls.py has its twin.
typedef struct {
    enum { SILU, GELU_TANH, SIGMOID, CLAMPED_SWIGLU } kind;
    float alpha, limit;  // of the last
} Activation;

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

INLINE Floats times_sigmoid(Floats x, Floats argument) {
    return x / (1 + power_of_two(-larger(splat(-128), argument * LOG2_E)));
}

INLINE Floats at_most(Floats x, float limit) { return -larger(splat(-limit), -x); }

// Each activation has a sigmoid in it: GELU's (1 + tanh y) / 2 is the sigmoid of 2y.
INLINE Floats apply_gate(Floats g, Floats x, const Activation *activation) {
    if (activation->kind == SILU) return times_sigmoid(g, g) * x;
    if (activation->kind == GELU_TANH) return times_sigmoid(g, g * (1.59576912f + 0.0713548163f * g * g)) * x;
    if (activation->kind == SIGMOID) return times_sigmoid(x, g);
    float limit = activation->limit;
    g = at_most(g, limit);
    return times_sigmoid(g, activation->alpha * g) * (larger(splat(-limit), at_most(x, limit)) + 1);
}
