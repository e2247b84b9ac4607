/* Moth on several threads of the host. The first test is the first use of the library in this program. */
#include "support.h"

#include <pthread.h>

enum { THREADS = 6, LAST = 300000, ROUNDS = 2000 };

typedef struct worker {
    pthread_t thread;
    pthread_barrier_t *start;
    moth_tensor *shared;
    int64_t result;
} worker;

/* Each worker has a reference to `shared`, if there is one, and must give `expected`. */
static void run_workers(void *(*work)(void *), moth_tensor *shared, int64_t expected) {
    pthread_barrier_t start;
    worker workers[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (worker){.start = &start, .shared = shared ? moth_tensor_retain(shared) : NULL};
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
    moth_tensor_release(shared);
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    pthread_barrier_destroy(&start);
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(workers[i].result, expected);
}

static void *sum_in_parallel(void *data) {
    worker *self = data;
    pthread_barrier_wait(self->start);
    self->result = sum_to(LAST);
    return NULL;
}

static void starts_on_several_threads_at_once(void **state) {
    (void)state;
    run_workers(sum_in_parallel, NULL, (int64_t)LAST * (LAST + 1) / 2);
}

static void *sum_through_views(void *data) {
    worker *self = data;
    moth_context *context = moth_context_new();
    pthread_barrier_wait(self->start);
    moth_value view;
    for (int i = 1; i <= ROUNDS &&
                    try_op(context, "select", ARGS(TENSOR(self->shared), INT(1), INT(i)), &view) == MOTH_OK;
         i++) {
        self->result += *(int64_t *)view.tensor->data;
        moth_tensor_release(view.tensor);
    }
    moth_tensor_release(self->shared);
    moth_context_free(context);
    return NULL;
}

static void frees_a_shared_tensor_on_the_last_thread(void **state) {
    run_workers(sum_through_views, run_op(*state, "range", ARGS(INT(1), INT(ROUNDS))),
                ROUNDS * (ROUNDS + 1) / 2);
}

static void *multiply(void *data) {
    worker *self = data;
    moth_context *context = moth_context_new();
    pthread_barrier_wait(self->start);
    moth_value product;
    if (try_op(context, "matmul", ARGS(TENSOR(self->shared), TENSOR(self->shared)), &product) == MOTH_OK) {
        for (int64_t i = 0; i < product.tensor->numel; i++)
            self->result += (int64_t)((float *)product.tensor->data)[i];
        moth_tensor_release(product.tensor);
    }
    moth_tensor_release(self->shared);
    moth_context_free(context);
    return NULL;
}

static void multiplies_on_several_threads_at_once(void **state) {
    run_workers(multiply, run_op(*state, "ones", ARGS(INTS(200, 200))), (int64_t)200 * 200 * 200);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(starts_on_several_threads_at_once),
        CONTEXT_TEST(frees_a_shared_tensor_on_the_last_thread),
        CONTEXT_TEST(multiplies_on_several_threads_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
