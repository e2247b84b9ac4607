/* Adding and removing from C: in any order, all or nothing, and while other threads call. */
#include "core/implementation.h"
#include "support.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

static moth_status give_data(moth_call *call) {
    call->results[0] = INT(*(const int *)call->data);
    return MOTH_OK;
}

static moth_backend *backend_named(moth_context *context, const char *name) {
    moth_backend *backend = NULL;
    assert_int_equal(moth_backend_find(context, name, &backend), MOTH_OK);
    return backend;
}

MOTH_TYPED_CALL(ask, "_test::ask", INT, DEVICE)

/* ---- Every order ---- */

enum { DEFINITION, ON_CPU, ON_META, COMPOSITE, ON_MODE, KINDS };

static moth_key *mode;

static moth_registration add_one(moth_context *context, int kind) {
    static const int kinds[] = {DEFINITION, ON_CPU, ON_META, COMPOSITE, ON_MODE};
    moth_registration made = {0};
    moth_kernel_options code = {"_test::ask", give_data, &kinds[kind], MOTH_SOURCE, .registration = &made};
    moth_op_options op = {"_test::ask(device device) -> int", .registration = &made};
    moth_status status =
        kind == DEFINITION ? moth_op_add(context, &op)
        : kind < COMPOSITE
            ? moth_kernel_add(context, backend_named(context, kind == ON_CPU ? "cpu" : "meta"), &code)
            : moth_handler_add(context, kind == ON_MODE ? mode : NULL, &code);
    assert_int_equal(status, MOTH_OK);
    return made;
}

/* Gives who answered, or -1. */
static int64_t answer_on(moth_context *context, const char *name) {
    const moth_device *device;
    int64_t given;
    return moth_device_find(context, name, &device) == MOTH_OK && ask(context, device, &given) == MOTH_OK
               ? given
               : -1;
}

static moth_status answer_on_cpu(moth_context *context, void *given) {
    *(int64_t *)given = answer_on(context, "cpu");
    return MOTH_OK;
}

/* The table must follow from the set that is present, whatever led to it. */
static void check_table(moth_context *context, const bool *has) {
    int64_t split = has[COMPOSITE] ? COMPOSITE : -1, cpu = has[ON_CPU] ? ON_CPU : split, in_mode;
    int64_t expected[] = {cpu, has[ON_META] ? ON_META : split,
                          has[ON_MODE]     ? ON_MODE
                          : has[COMPOSITE] ? split
                                           : cpu};
    assert_int_equal(moth_with(context, mode, answer_on_cpu, &in_mode), MOTH_OK);
    int64_t got[] = {answer_on(context, "cpu"), answer_on(context, "meta"), in_mode};
    for (int i = 0; i < COUNT(got); i++)
        assert_int_equal(got[i], has[DEFINITION] ? expected[i] : -1);
}

static void permutation(int number, int *order) {
    for (int i = 0; i < KINDS; number /= ++i) {
        int other = number % (i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

static void gives_the_same_table_in_every_order(void **state) {
    enum { ORDERS = 120 };
    assert_int_equal(moth_key_add(*state, &(moth_key_options){"asker"}, &mode), MOTH_OK);
    for (int round = 0; round < ORDERS * ORDERS; round++) {
        int adding[KINDS], removing[KINDS];
        bool has[KINDS] = {0};
        moth_registration made[KINDS];
        permutation(round / ORDERS, adding);
        permutation(round % ORDERS, removing);
        for (int i = 0; i < KINDS; i++) {
            made[adding[i]] = add_one(*state, adding[i]);
            has[adding[i]] = true;
            if (round % ORDERS == 0)
                check_table(*state, has);
        }
        for (int i = 0; i < KINDS; i++) {
            moth_remove(made[removing[i]]);
            moth_remove(made[removing[i]]);
            has[removing[i]] = false;
            check_table(*state, has);
        }
        assert_null(symbol_find("_test::ask")->newest);
    }
}

/* ---- Conflicts and signatures ---- */

static void assert_fails(moth_context *context, moth_status status, const char *part,
                         const char *other_part) {
    assert_int_equal(status, MOTH_ERROR);
    assert_contains(moth_error(context), part);
    assert_contains(moth_error(context), other_part);
}

static moth_status define_twice(moth_context *context) {
    MOTH_TRY(moth_op_add(context, &(moth_op_options){"game::hit() -> ()", .source = "first.c:1"}));
    return moth_op_add(context, &(moth_op_options){"game::hit(int n) -> ()", .source = "second.c:2"});
}

static moth_status define_once(moth_context *context) {
    return moth_op_add(context, &(moth_op_options){"game::hit() -> ()"});
}

static moth_status fail_in_silence(moth_context *context) {
    (void)context;
    return MOTH_ERROR;
}

static void reports_conflicts_and_changes_nothing(void **state) {
    moth_context *context = *state;
    moth_registration library;
    const moth_op *op;
    moth_key *other;
    assert_fails(context, moth_library_add(context, &(moth_library_options){"game", define_twice}),
                 "first.c:1", "second.c:2");
    assert_fails(context, moth_library_add(context, &(moth_library_options){"toy", define_once}), "game::hit",
                 "'toy'");
    assert_fails(context, moth_library_add(context, &(moth_library_options){"toy", fail_in_silence}), "toy",
                 "reason");
    assert_fails(context, moth_op_add(context, &(moth_op_options){"hit() -> ()"}), "hit", "namespace");
    assert_fails(context, moth_key_add(context, &(moth_key_options){"cpu"}, &other), "already", "cpu");
    assert_fails(context, moth_key_add(context, &(moth_key_options){"m", .level = true}, &other), "'m'",
                 "wrapper");
    assert_int_equal(moth_key_find(context, "cpu", &other), MOTH_OK);
    assert_fails(context, moth_key_add(context, &(moth_key_options){"w", true, .below = other}, &other),
                 "below", "autograd");
    assert_int_equal(moth_op_find(context, "game::hit", &op), MOTH_ERROR);
    assert_int_equal(
        moth_library_add(context, &(moth_library_options){"game", define_once, "a.c:1", &library}), MOTH_OK);
    assert_fails(context, moth_library_add(context, &(moth_library_options){"game", define_once, "b.c:2"}),
                 "a.c:1", "b.c:2");
    assert_int_equal(moth_op_find(context, "game::hit", &op), MOTH_OK);
    moth_remove(library);
    assert_fails(context, moth_op_call(context, op, NULL, 0, NULL), "game::hit", "has gone");
}

static moth_status total(moth_call *call, const int64_t *items, int count, double start) {
    for (int i = 0; i < count; i++)
        start += (double)items[i];
    call->results[0] = REAL(start);
    return MOTH_OK;
}
MOTH_TYPED_KERNEL(typed_total, total, INTS, FLOAT);
MOTH_TYPED_CALL(call_total, "_test::total", FLOAT, INTS)
MOTH_TYPED_CALL(call_badly, "_test::total", FLOAT, TENSOR, FLOAT)
MOTH_TYPED_CALL(expect_badly, "_test::total", TENSOR, INTS)

static void checks_signatures_in_either_order(void **state) {
    moth_context *context = *state;
    moth_backend *cpu = backend_named(context, "cpu");
    moth_op_options unsuited = {"_test::total(int[] items, int start) -> float"};
    moth_op_options suited = {"_test::total(int[]? items, float start=0.5) -> float"};
    moth_tensor *none;
    moth_value absent = {0};
    double sum;
    assert_int_equal(
        moth_kernel_add(context, cpu, &(moth_kernel_options){"_test::total", .typed = &typed_total}),
        MOTH_OK);
    assert_fails(context, moth_op_add(context, &unsuited), "(INTS, FLOAT)", unsuited.schema);
    assert_int_equal(moth_op_add(context, &suited), MOTH_OK);
    assert_fails(context, moth_kernel_add(context, cpu, &(moth_kernel_options){"exp", .typed = &typed_total}),
                 "(INTS, FLOAT)", "exp(Tensor");
    assert_true(call_total(context, (int64_t[]){1, 2}, 2, &sum) == MOTH_OK && sum == 3.5);
    assert_int_equal(try_op(context, "_test::total", ARGS({MOTH_KIND_NONE, 9}), &absent), MOTH_OK);
    assert_true(absent.real == 0.5);
    assert_fails(context, call_badly(context, NULL, 1, &sum), "(TENSOR, FLOAT) -> FLOAT", suited.schema);
    assert_fails(context, expect_badly(context, NULL, 0, &none), "(INTS) -> TENSOR", suited.schema);
    assert_fails(context, moth_typed_call(context, &(moth_typed_op){"exp", "(TENSR)"}, NULL, &none),
                 "bad signature", "TENSR");
}

/* ---- Closures, and other threads ---- */

typedef struct closure {
    atomic_int running;
    moth_registration own;
    bool removes_itself;
} closure;

static atomic_int destroyed, destroyed_while_running, calls;
static atomic_bool stop;

static moth_status run_closure(moth_call *call) {
    closure *self = (closure *)call->data;
    self->running++;
    if (self->removes_itself)
        moth_remove(self->own);
    sched_yield();
    call->results[0] = INT(ON_CPU);
    self->running--;
    return MOTH_OK;
}

static void destroy_closure(void *data) {
    destroyed_while_running += ((closure *)data)->running;
    destroyed++;
    free(data);
}

static moth_registration add_closure(moth_context *context, bool as_handler, bool removes_itself) {
    closure *self = calloc(1, sizeof *self);
    moth_key *cpu;
    moth_kernel_options code = {"_test::ask", run_closure,     self,
                                MOTH_SOURCE,  destroy_closure, .registration = &self->own};
    self->removes_itself = removes_itself;
    assert_int_equal(moth_key_find(context, "cpu", &cpu), MOTH_OK);
    assert_int_equal(as_handler ? moth_handler_add(context, cpu, &code)
                                : moth_kernel_add(context, backend_named(context, "cpu"), &code),
                     MOTH_OK);
    return self->own;
}

static void *keep_asking(void *wrong) {
    moth_context *context = moth_context_new();
    for (; !stop; calls++) {
        int64_t given = answer_on(context, "cpu");
        *(atomic_int *)wrong += given != ON_CPU && given != -1;
    }
    moth_context_free(context);
    return NULL;
}

static void destroys_a_closure_once_after_its_last_call(void **state) {
    enum { ROUNDS = 300 };
    moth_registration op = add_one(*state, DEFINITION);
    for (int as_handler = 0; as_handler < 2; as_handler++) {
        add_closure(*state, as_handler, true);
        assert_int_equal(answer_on(*state, "cpu"), ON_CPU);
        assert_int_equal(destroyed, as_handler + 1);
    }
    pthread_t threads[3];
    atomic_int wrong = 0;
    for (int i = 0; i < COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, keep_asking, &wrong), 0);
    for (int round = 0; round < ROUNDS; round++) {
        moth_registration added = add_closure(*state, round % 2, false);
        for (int seen = calls; calls < seen + 2;)
            sched_yield();
        moth_remove(added);
        if (round % 10 == 0) {
            moth_remove(op);
            op = add_one(*state, DEFINITION);
        }
    }
    stop = true;
    for (int i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    moth_remove(op);
    assert_int_equal(destroyed, ROUNDS + 2);
    assert_int_equal(destroyed_while_running + wrong, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(destroys_a_closure_once_after_its_last_call),
        CONTEXT_TEST(reports_conflicts_and_changes_nothing),
        CONTEXT_TEST(checks_signatures_in_either_order),
        CONTEXT_TEST(gives_the_same_table_in_every_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
