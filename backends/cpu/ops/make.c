/* Ranges and random tensors. */
#include "common/sequence.h"
#include "cpu/simd/random_loops.h"
#include "cpu/strided.h"

typedef struct job {
    sequence terms;
    strided out;
} job;

static void draw(const random_loops *by, const sequence *terms, double *out, int64_t start, int64_t count) {
    if (terms->kind == SEQUENCE_RAND)
        by->uniform(out, terms->seed, terms->start + (uint64_t)start, count, terms->digits);
    else
        by->normal(out, terms->seed, terms->start + (uint64_t)start, count);
}

static void generate_range(const void *data, int64_t start, int64_t end) {
    const job *work = data;
    const sequence terms = work->terms;
    term buffer[BLOCK];
    for (int64_t count; (count = smaller(BLOCK, end - start)) > 0; start += count) {
        if (terms.kind == SEQUENCE_RAND || terms.kind == SEQUENCE_RANDN) {
            const random_loops *best = BEST_LEVEL(random_loops);
            int64_t whole = count & -best->step;
            draw(best, &terms, (double *)buffer, start, whole);
            draw(&random_loops_portable, &terms, (double *)buffer + whole, start + whole, count - whole);
        } else {
            for (int64_t i = 0; i < count; i++)
                buffer[i] = sequence_at(&terms, start + i);
        }
        strided_scatter(&work->out, start, count, terms.whole ? MOTH_INT64 : MOTH_FLOAT64, buffer);
    }
}

static moth_status generate(moth_call *call) {
    job work = {sequence_of(call, *(const sequence_kind *)call->data), strided_of(call->results[0].tensor)};
    cpu_for_ranges(call, work.terms.count, GRAIN / 4, generate_range, &work);
    return MOTH_OK;
}

static moth_status randperm(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    void *memory;
    MOTH_TRY(moth_call_scratch(call, out->numel, sizeof(int64_t), &memory));
    int64_t *order = memory;
    uint64_t seed, start = moth_call_random(call, out->numel, &seed);
    for (int64_t i = 0; i < out->numel; i++) {
        int64_t other = shuffle_place(seed, start, i);
        order[i] = other < i ? order[other] : 0;
        order[other] = i + 1;
    }
    strided target = strided_of(out);
    strided_scatter(&target, 0, out->numel, MOTH_INT64, order);
    return MOTH_OK;
}

#define SEQUENCE(op, kind) KERNEL(op, generate, &(const sequence_kind){kind})

const moth_kernel_options cpu_make_kernels[] = {
    SEQUENCE("range", SEQUENCE_RANGE),
    SEQUENCE("linspace", SEQUENCE_LINSPACE),
    SEQUENCE("rand", SEQUENCE_RAND),
    SEQUENCE("randn", SEQUENCE_RANDN),
    SEQUENCE("randint", SEQUENCE_RANDINT),
    KERNEL("randperm", randperm, NULL),
    {0},
};
