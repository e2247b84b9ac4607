/* Sequences and random tensors. Each element is a function of its position. */
#include "../philox.h"
#include "convert.h"
#include "strided.h"

typedef union number {
    int64_t integer;
    double real;
} number;

typedef struct sequence sequence;
struct sequence {
    number (*at)(const sequence *self, int64_t position);
    moth_dtype dtype; /* of the numbers: int64 or float64 */
    number first, last, step;
    int digits;
    uint64_t seed, start; /* in the random stream */
    strided out;
};

static void generate_range(const void *data, int64_t start, int64_t end) {
    const sequence *self = data;
    number buffer[BLOCK];
    for (int64_t count; (count = smaller(BLOCK, end - start)) > 0; start += count) {
        for (int64_t i = 0; i < count; i++)
            buffer[i] = self->at(self, start + i);
        strided_scatter(&self->out, start, count, self->dtype, buffer);
    }
}

static moth_status generate(const moth_call *call, sequence self) {
    self.out = strided_of(call->results[0].tensor);
    cpu_for_ranges(call, call->results[0].tensor->numel, GRAIN / 4, generate_range, &self);
    return MOTH_OK;
}

static number number_of(const moth_value *value, moth_dtype dtype) {
    number converted;
    convert_one(&converted, dtype, &value->integer, number_dtype(value));
    return converted;
}

static number counted(const sequence *self, int64_t position) {
    if (self->dtype == MOTH_INT64)
        return (number){.integer = self->first.integer + position * self->step.integer};
    return (number){.real = self->first.real + (double)position * self->step.real};
}

static moth_status range(moth_call *call) {
    bool whole = call->args[0].kind != MOTH_KIND_FLOAT && call->args[2].kind != MOTH_KIND_FLOAT;
    moth_dtype dtype = whole ? MOTH_INT64 : MOTH_FLOAT64;
    return generate(call, (sequence){counted, dtype, .first = number_of(&call->args[0], dtype),
                                     .step = number_of(&call->args[2], dtype)});
}

/* The second half counts back from the last number, so that both ends are exact. */
static number spaced(const sequence *self, int64_t position) {
    int64_t to_go = self->out.shape[0] - 1 - position;
    if (position <= to_go)
        return counted(self, position);
    return (number){.real = self->last.real - (double)to_go * self->step.real};
}

static moth_status linspace(moth_call *call) {
    double first = call->args[0].real, last = call->args[1].real, gaps = (double)(call->args[2].integer - 1);
    return generate(call, (sequence){spaced, MOTH_FLOAT64, .first.real = first, .last.real = last,
                                     .step.real = gaps > 0 ? (last - first) / gaps : 0});
}

static moth_status draw(moth_call *call, sequence self) {
    self.start = moth_call_random(call, call->results[0].tensor->numel, &self.seed);
    return generate(call, self);
}

static random_bits bits_at(const sequence *self, int64_t position) {
    return philox(self->seed, self->start + (uint64_t)position);
}

static number uniform(const sequence *self, int64_t position) {
    return (number){.real = random_uniform(bits_at(self, position).low, self->digits)};
}

static number normal(const sequence *self, int64_t position) {
    return (number){.real = random_normal(bits_at(self, position))};
}

static number between(const sequence *self, int64_t position) {
    uint64_t low = (uint64_t)self->first.integer, high = (uint64_t)self->last.integer;
    return (number){.integer = (int64_t)(low + random_up_to(bits_at(self, position), high - low))};
}

static moth_status rand_uniform(moth_call *call) {
    static const int digits[] = {
        [MOTH_FLOAT16] = 11, [MOTH_BFLOAT16] = 8, [MOTH_FLOAT32] = 24, [MOTH_FLOAT64] = 53};
    return draw(call, (sequence){uniform, MOTH_FLOAT64, .digits = digits[call->results[0].tensor->dtype]});
}

static moth_status rand_normal(moth_call *call) {
    return draw(call, (sequence){normal, MOTH_FLOAT64});
}

static moth_status randint(moth_call *call) {
    return draw(call, (sequence){between, MOTH_INT64, .first.integer = call->args[0].integer,
                                 .last.integer = call->args[1].integer});
}

/* The inside-out form of the Fisher-Yates shuffle. */
static moth_status randperm(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    void *memory;
    MOTH_TRY(moth_call_scratch(call, out->numel, sizeof(int64_t), &memory));
    int64_t *order = memory;
    uint64_t seed, start = moth_call_random(call, out->numel, &seed);
    for (uint64_t i = 0; i < (uint64_t)out->numel; i++) {
        uint64_t other = random_up_to(philox(seed, start + i), i);
        order[i] = other < i ? order[other] : 0;
        order[other] = (int64_t)i + 1;
    }
    strided target = strided_of(out);
    strided_scatter(&target, 0, out->numel, MOTH_INT64, order);
    return MOTH_OK;
}

const moth_kernel_options cpu_make_kernels[] = {
    KERNEL("range", range, NULL),
    KERNEL("linspace", linspace, NULL),
    KERNEL("rand", rand_uniform, NULL),
    KERNEL("randn", rand_normal, NULL),
    KERNEL("randint", randint, NULL),
    KERNEL("randperm", randperm, NULL),
    {0},
};
