/* The Fourier transform, cut into blocks for the threads. The first one opens libmoth_fft.so. */
#include "common/fourier.h"

#include "base/os.h"
#include "cpu/dense.h"

#include <stdatomic.h>
#include <string.h>

typedef struct transform {
    fourier_function *run;
    fourier_block whole;
    int64_t outer, inner; /* of a block */
    atomic_bool failed;
} transform;

static moth_status load(const moth_call *call, fourier_function **run) {
    static _Atomic(void *) loaded;
    if (!loaded) {
        void *library = os_library_open_plugin("libmoth_fft.so");
        void *found = library ? os_library_symbol(library, FOURIER_FUNCTION) : NULL;
        if (!found)
            return moth_fail(call,
                             "needs libmoth_fft.so, which make builds where it finds g++ and pocketfft: %s",
                             os_library_error());
        loaded = found;
    }
    *(void **)run = loaded;
    return MOTH_OK;
}

static void run_block(void *data, int64_t index) {
    transform *all = data;
    fourier_block block = all->whole;
    int64_t across = divide_up(block.inner, all->inner);
    int64_t outer = index / across * all->outer, inner = index % across * all->inner;
    block.outer = smaller(all->outer, block.outer - outer);
    block.inner = smaller(all->inner, block.inner - inner);
    block.in += outer * block.in_steps[0] + inner * block.in_steps[2];
    block.out += outer * block.out_steps[0] + inner * block.out_steps[2];
    if (!all->run(&block))
        all->failed = true;
}

static void set_steps(int64_t *steps, const moth_tensor *x, int dim, bool is_real, int64_t inner) {
    steps[2] = (int64_t)moth_dtype_size(x->dtype) * (is_real ? 1 : 2);
    steps[1] = steps[2] * inner;
    steps[0] = steps[1] * x->shape[dim];
}

static moth_status fourier(moth_call *call) {
    enum { LINES = 4 }; /* that pocketfft transforms in one vector */
    const moth_tensor *x = call->args[0].tensor, *out = call->results[0].tensor;
    const char *kind = call->args[1].string;
    if (out->numel == 0)
        return MOTH_OK;
    transform all = {.whole = {x->dtype, strcmp(kind, "rfft") == 0, strcmp(kind, "irfft") == 0,
                               kind[0] == 'i', .outer = 1, .n = call->args[3].integer, .inner = 1,
                               .scale = call->args[4].real, .out = out->data}};
    fourier_block *whole = &all.whole;
    int ndim = x->ndim - !whole->from_real, dim = moth_dim_offset(call->args[2].integer, ndim);
    for (int d = 0; d < ndim; d++)
        *(d < dim ? &whole->outer : &whole->inner) *= d == dim ? 1 : x->shape[d];
    dense in;
    MOTH_TRY(load(call, &all.run));
    MOTH_TRY(dense_read(call, strided_of(x), x->dtype, &in));
    whole->in = in.data;
    set_steps(whole->in_steps, x, dim, whole->from_real, whole->inner);
    set_steps(whole->out_steps, out, dim, whole->to_real, whole->inner);
    int64_t lines = divide_up(GRAIN, whole->n * LINES) * LINES;
    all.inner = smaller(lines, whole->inner);
    all.outer = lines / all.inner;
    moth_call_parallel(call, divide_up(whole->outer, all.outer) * divide_up(whole->inner, all.inner),
                       run_block, &all);
    return all.failed ? moth_fail_memory(call, whole->n * whole->out_steps[2]) : MOTH_OK;
}

const moth_kernel_options cpu_fourier_kernels[] = {
    KERNEL("fourier", fourier, NULL),
    {0},
};
