/* Ranges and random tensors, for all backends. Each element is a function of its position. */
#ifndef MOTH_SEQUENCE_H
#define MOTH_SEQUENCE_H

#include "moth.h"
#include "philox.h"

typedef enum sequence_kind {
    SEQUENCE_RANGE,
    SEQUENCE_LINSPACE,
    SEQUENCE_RAND,
    SEQUENCE_RANDN,
    SEQUENCE_RANDINT
} sequence_kind;

typedef union term {
    int64_t integer;
    double real;
} term;

typedef struct sequence {
    sequence_kind kind;
    int64_t count;
    bool whole; /* its terms are integers */
    term first, last, step;
    int digits;
    uint64_t seed, start; /* in the random stream */
} sequence;

static inline term term_of(const moth_value *value, bool whole) {
    term made;
    made.integer = value->kind == MOTH_KIND_BOOL ? value->boolean : value->integer;
    if (!whole)
        made.real = value->kind == MOTH_KIND_FLOAT ? value->real : (double)made.integer;
    return made;
}

/* Claims the positions in the random stream that it needs. */
static inline sequence sequence_of(moth_call *call, sequence_kind kind) {
    const moth_value *args = call->args;
    moth_dtype dtype = call->results[0].tensor->dtype;
    sequence self = {kind, call->results[0].tensor->numel, kind == SEQUENCE_RANDINT};
    if (kind == SEQUENCE_RANGE) {
        self.whole = args[0].kind != MOTH_KIND_FLOAT && args[2].kind != MOTH_KIND_FLOAT;
        self.step = term_of(&args[2], self.whole);
    } else if (kind == SEQUENCE_LINSPACE) {
        self.step.real = self.count > 1 ? (args[1].real - args[0].real) / (double)(self.count - 1) : 0;
    } else {
        self.start = moth_call_random(call, self.count, &self.seed);
        self.digits = dtype == MOTH_FLOAT16    ? 11
                      : dtype == MOTH_BFLOAT16 ? 8
                      : dtype == MOTH_FLOAT32  ? 24
                                               : 53;
    }
    if (kind != SEQUENCE_RAND && kind != SEQUENCE_RANDN) {
        self.first = term_of(&args[0], self.whole);
        self.last = term_of(&args[1], self.whole);
    }
    return self;
}

/* For any kind but the random floats, whose terms are random_uniform and random_normal. */
SCALAR term sequence_at(const sequence *self, int64_t position) {
    uint64_t first = (uint64_t)self->first.integer, drawn = self->start + (uint64_t)position;
    int64_t to_go = self->count - 1 - position;
    term made;
    if (self->kind == SEQUENCE_RANDINT)
        made.integer =
            (int64_t)(first + random_up_to(philox(self->seed, drawn), (uint64_t)self->last.integer - first));
    else if (self->whole)
        made.integer = (int64_t)(first + (uint64_t)position * (uint64_t)self->step.integer);
    else if (self->kind == SEQUENCE_LINSPACE && position > to_go) /* so that both ends are exact */
        made.real = self->last.real - (double)to_go * self->step.real;
    else
        made.real = self->first.real + (double)position * self->step.real;
    return made;
}

/* randperm is the inside-out form of the Fisher-Yates shuffle: step i, from 0, moves what is at this place to
 * place i, and puts i + 1 here. */
SCALAR int64_t shuffle_place(uint64_t seed, uint64_t start, int64_t i) {
    return (int64_t)random_up_to(philox(seed, start + (uint64_t)i), (uint64_t)i);
}

#endif
