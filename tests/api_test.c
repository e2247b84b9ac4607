/* moth.h, as a C program without a Lua state uses it. */
#include "support.h"

static int64_t early_sum;

__attribute__((constructor(101))) static void sum_early(void) {
    early_sum = sum_to(4);
}

static void works_before_main(void **state) {
    (void)state;
    assert_int_equal(early_sum, 10);
}

static void describes_itself(void **state) {
    const moth_op *op;
    assert_string_equal(moth_version(), MOTH_VERSION);
    assert_string_equal(moth_dtype_name(MOTH_BFLOAT16), "bfloat16");
    assert_int_equal(moth_dtype_size(MOTH_INT64), 8);
    assert_true(moth_dtype_is_float(MOTH_FLOAT16) && !moth_dtype_is_float(MOTH_INT64));
    assert_int_equal(moth_op_find(*state, "to.device", &op), MOTH_OK);
    assert_string_equal(moth_op_name(op), "to");
    assert_contains(moth_op_schema(op), "to.device(Tensor(a) x, device device");
}

static void fills_in_defaults(void **state) {
    moth_tensor *x = run_op(*state, "full", ARGS(INTS(2, 3), REAL(1.5)));
    moth_tensor *plain = run_op(*state, "add", ARGS(TENSOR(x), INT(1)));
    moth_tensor *scaled = run_op(*state, "add", ARGS(TENSOR(x), INT(1), INT(4)));
    moth_tensor *sum = run_op(*state, "sum", ARGS(TENSOR(x), INT(-1), NONE, STRING("float64")));
    assert_true(x->dtype == MOTH_FLOAT32 && x->ndim == 2 && x->numel == 6 && x->strides[0] == 3);
    assert_true(((float *)plain->data)[5] == 2.5F && ((float *)scaled->data)[5] == 5.5F);
    assert_true(sum->ndim == 1 && ((double *)sum->data)[1] == 4.5);
    moth_tensor *made[] = {x, plain, scaled, sum};
    for (int i = 0; i < COUNT(made); i++)
        moth_tensor_release(made[i]);
}

static void gives_several_results_and_numbers(void **state) {
    moth_tensor *x = run_op(*state, "range", ARGS(INT(5), INT(7)));
    moth_value found[2] = {0};
    assert_int_equal(try_op(*state, "max", ARGS(TENSOR(x)), found), MOTH_OK);
    for (int i = 0; i < 2; i++) {
        moth_value number = {.count = -2}; /* what the memory held must not mark the number */
        assert_int_equal(try_op(*state, "item", &found[i], 1, &number), MOTH_OK);
        assert_int_equal(number.kind, MOTH_KIND_INT);
        assert_int_equal(number.count, 0);
        assert_int_equal(number.integer, i == 0 ? 7 : 3);
        moth_tensor_release(found[i].tensor);
    }
    moth_tensor_release(x);
}

static void returns_a_reference_to_what_it_wrote(void **state) {
    moth_tensor *x = run_op(*state, "ones", ARGS(INT(2)));
    moth_tensor *same = run_op(*state, "mul_", ARGS(TENSOR(x), INT(3)));
    assert_ptr_equal(same, x);
    moth_tensor_release(x);
    assert_true(((float *)same->data)[1] == 3);
    moth_tensor_release(same);
}

static void reports_bad_calls(void **state) {
    moth_tensor *x = run_op(*state, "ones", ARGS(INTS(2, 3))), *gap[] = {x, NULL};
    const struct {
        const char *op;
        moth_value args[3];
        int count;
        const char *message;
    } rows[] = {
        {"nothing", {NONE}, 0, "nothing"},
        {"exp", {NONE}, 0, "exp: argument 'x'"},
        {"exp", {TENSOR(x), INT(1)}, 2, "takes 1 arguments, got 2"},
        {"exp", {TENSOR(x)}, -1, "got -1"},
        {"exp", {TENSOR(NULL)}, 1, "null"},
        {"exp", {INT(3)}, 1, "must be Tensor, got 3"},
        {"exp", {{.kind = MOTH_KIND_SCRIPT}}, 1, "malformed"},
        {"sum", {TENSOR(x), INT(0)}, 2, "start at 1"},
        {"sum", {TENSOR(x), STRING("C")}, 2, "sum: "},
        {"select", {TENSOR(x), STRING("C"), INT(1)}, 3, "no names"},
        {"select", {TENSOR(x), INT(INT64_MIN), INT(1)}, 3, "out of range"},
        {"view", {TENSOR(x), {MOTH_KIND_INTS, 2}}, 2, "null"},
        {"view", {TENSOR(x), INTS(INT64_MAX, INT64_MAX)}, 2, "too large"},
        {"to", {TENSOR(x), {.kind = MOTH_KIND_DTYPE, .dtype = (moth_dtype)99}}, 2, "'dtype'"},
        {"ones", {INT(1), NONE, STRING("tpu")}, 3, "no device 'tpu'"},
        {"cat", {{MOTH_KIND_TENSORS, 2, .tensors = gap}}, 1, "gap"},
        {"matmul", {TENSOR(x), TENSOR(x)}, 2, "matmul: cannot multiply 2x3 by 2x3"},
        {"dot", {TENSOR(x), INT(1)}, 2, "Lua"},
    };
    for (int i = 0; i < COUNT(rows); i++)
        assert_op_fails(*state, rows[i].op, rows[i].args, rows[i].count, rows[i].message);
    moth_tensor_release(x);
}

static void counts_and_limits_memory(void **state) {
    moth_set_max_bytes(*state, 6000);
    moth_tensor *x = run_op(*state, "ones", ARGS(INT(1000)));
    moth_value copy;
    assert_int_equal(try_op(*state, "clone", ARGS(TENSOR(x)), &copy), MOTH_NO_MEMORY);
    assert_contains(moth_error(*state), "max_bytes at 6000");
    moth_memory used = moth_memory_used(*state);
    assert_true(used.tensors == 1 && used.bytes == 4000 && used.peak_bytes == 4000);
    moth_set_max_bytes(*state, 0);
    moth_tensor_release(run_op(*state, "clone", ARGS(TENSOR(x))));
    moth_tensor_release(x);
}

static void count_release(void *count) {
    ++*(int *)count;
}

static void borrows_until_the_last_view_goes(void **state) {
    float memory[] = {1, 2, 3, 4, 5, 6};
    int releases = 0;
    moth_borrow_options options = {(int64_t[]){12, 4}, count_release, &releases};
    moth_tensor *x = NULL;
    assert_int_equal(moth_tensor_borrow(*state, memory, MOTH_FLOAT32, 2, (int64_t[]){2, 2}, &options, &x),
                     MOTH_OK);
    moth_tensor *column = run_op(*state, "select", ARGS(TENSOR(x), INT(2), INT(2)));
    moth_tensor_release(run_op(*state, "neg_", ARGS(TENSOR(column))));
    assert_memory_equal(memory, ((float[]){1, -2, 3, 4, -5, 6}), sizeof memory);
    assert_int_equal(moth_memory_used(*state).bytes, 0);

    assert_int_equal(moth_tensor_revoke(*state, x), MOTH_OK);
    assert_op_fails(*state, "sum", ARGS(TENSOR(column)), "revoked");
    moth_tensor_release(moth_tensor_retain(column));
    moth_tensor_release(x);
    assert_int_equal(releases, 0);
    moth_tensor_release(column);
    assert_int_equal(releases, 1);
}

static void refuses_to_borrow_badly(void **state) {
    double memory[2];
    const struct {
        void *data;
        moth_dtype dtype;
        int ndim;
        int64_t size, stride;
        const char *message;
    } rows[] = {
        {NULL, MOTH_FLOAT32, 1, 2, 4, "null"},         {(char *)memory + 1, MOTH_FLOAT32, 1, 2, 4, "aligned"},
        {memory, (moth_dtype)99, 1, 2, 4, "no dtype"}, {memory, MOTH_FLOAT32, -1, 2, 4, "dimensions"},
        {memory, MOTH_FLOAT32, 1, -2, 4, "negative"},  {memory, MOTH_FLOAT32, 1, 2, 6, "multiple of 4"},
        {memory, MOTH_FLOAT32, 1, 2, -4, "-4"},        {memory, MOTH_UINT8, 1, 2, INT64_MAX, "too large"},
    };
    int releases = 0;
    moth_tensor *x;
    for (int i = 0; i < COUNT(rows); i++) {
        moth_borrow_options options = {&rows[i].stride, count_release, &releases};
        assert_int_equal(moth_tensor_borrow(*state, rows[i].data, rows[i].dtype, rows[i].ndim, &rows[i].size,
                                            &options, &x),
                         MOTH_ERROR);
        assert_contains(moth_error(*state), rows[i].message);
    }
    assert_int_equal(releases, 0);
    x = run_op(*state, "ones", ARGS(INT(1)));
    assert_int_equal(moth_tensor_revoke(*state, x), MOTH_ERROR);
    moth_tensor_release(x);
}

static void lets_a_tensor_outlive_its_context(void **state) {
    moth_context *maker = moth_context_new();
    moth_tensor *x = run_op(maker, "range", ARGS(INT(1), INT(100)));
    moth_context_free(maker);
    moth_tensor *last = run_op(*state, "select", ARGS(TENSOR(x), INT(1), INT(-1)));
    moth_tensor_release(x);
    assert_int_equal(*(int64_t *)last->data, 100);
    moth_tensor_release(last);
}

static void keeps_a_random_stream_for_each_context(void **state) {
    moth_context *other = moth_context_new();
    moth_seed(*state, 7);
    moth_seed(other, 7);
    moth_tensor *a = run_op(*state, "rand", ARGS(INT(4))), *b = run_op(other, "rand", ARGS(INT(4)));
    assert_memory_equal(a->data, b->data, 4 * sizeof(float));
    moth_tensor_release(a);
    moth_tensor_release(b);
    moth_context_free(other);
}

typedef struct fill_job {
    float *out, value;
} fill_job;

static void fill_one(void *data, int64_t index) {
    const fill_job *job = data;
    job->out[index] = job->value;
}

static moth_status fill_with_data(moth_call *call) {
    const moth_tensor *out = call->results[0].tensor;
    void *scratch;
    MOTH_TRY(moth_call_scratch(call, out->numel, sizeof(double), &scratch));
    if (out->dtype != MOTH_FLOAT32)
        return moth_fail(call, "the toy has no %s", moth_dtype_name(out->dtype));
    moth_call_parallel(call, out->numel, fill_one, &(fill_job){out->data, *(const float *)call->data});
    return MOTH_OK;
}

static const char *load_at_second_try(void) {
    static int tries;
    return ++tries == 2 ? NULL : "it is asleep";
}

static void runs_a_backend_of_the_user(void **state) {
    static const float answers[] = {41, 42};
    moth_backend *toy;
    moth_backend_options options = {.name = "toy", .load = load_at_second_try};
    assert_int_equal(moth_backend_add(*state, &options, &toy), MOTH_OK);
    assert_int_equal(moth_backend_add(*state, &options, &toy), MOTH_ERROR);
    assert_int_equal(moth_kernel_add(*state, toy, &(moth_kernel_options){"nothing", fill_with_data}),
                     MOTH_ERROR);
    assert_int_equal(moth_kernel_add(*state, toy, &(moth_kernel_options){"exp"}), MOTH_ERROR);
    for (int i = 0; i < COUNT(answers); i++) {
        moth_kernel_options kernel = {"exp", fill_with_data, &answers[i], MOTH_SOURCE};
        assert_int_equal(moth_kernel_add(*state, toy, &kernel), MOTH_OK);
    }

    assert_op_fails(*state, "empty", ARGS(INT(3), NONE, STRING("toy")), "it is asleep");
    moth_tensor *x = run_op(*state, "empty", ARGS(INT(3), NONE, STRING("toy")));
    moth_tensor *wide = run_op(*state, "empty", ARGS(INT(3), STRING("float64"), STRING("toy")));
    moth_tensor *host = run_op(*state, "ones", ARGS(INT(3)));
    moth_tensor_release(run_op(*state, "exp_", ARGS(TENSOR(x))));
    assert_memory_equal(x->data, ((float[]){42, 42, 42}), 3 * sizeof(float));
    assert_op_fails(*state, "exp", ARGS(TENSOR(wide)), "exp: the toy has no float64");
    assert_op_fails(*state, "sin", ARGS(TENSOR(x)), "'toy' has no kernel for it; it is handled by ");
    assert_op_fails(*state, "clone", ARGS(TENSOR(x)), "clone: it needs copy_");
    assert_op_fails(*state, "add", ARGS(TENSOR(x), TENSOR(host)), "different devices");
    moth_tensor_release(x);
    moth_tensor_release(wide);
    moth_tensor_release(host);
}

static double first_random(moth_context *context, moth_value generator) {
    moth_tensor *x = run_op(context, "rand", ARGS(INT(3), STRING("float64"), NONE, generator));
    double first = *(double *)x->data;
    moth_tensor_release(x);
    return first;
}

static void draws_from_the_generator_that_it_is_given(void **state) {
    moth_generator own = {.seed = 7};
    moth_value given = {.kind = MOTH_KIND_GENERATOR, .generator = &own};
    moth_seed(*state, 7);
    double first = first_random(*state, given);
    assert_true(own.position == 3 && moth_default_generator(*state)->position == 0);
    assert_true(first_random(*state, NONE) == first);
    moth_generator checkpoint = own;
    double second = first_random(*state, given);
    own = checkpoint;
    assert_true(second != first && first_random(*state, given) == second);
    assert_op_fails(*state, "rand", ARGS(given), "got a generator");
    given.generator = NULL;
    assert_op_fails(*state, "rand", ARGS(INT(3), NONE, NONE, given), "a null pointer");
}

/* A tensor shares a block with its first storage, and either may be the last to go. */
static void resizes_a_tensor_that_has_a_view(void **state) {
    for (int round = 0; round < 4; round++) {
        int64_t count = round < 2 ? 3 : 300;
        moth_tensor *x = run_op(*state, "range", ARGS(INT(1), INT(count)));
        moth_tensor *pair[] = {x, run_op(*state, "slice", ARGS(TENSOR(x), INT(1), INT(2)))};
        for (int64_t rows = 2; rows < 4; rows++) {
            assert_ptr_equal(run_op(*state, "resize_", ARGS(TENSOR(x), INTS(rows, count))), x);
            moth_tensor_release(x);
        }
        assert_true(x->ndim == 2 && x->numel == 3 * count && ((int64_t *)x->data)[count - 1] == count);
        moth_tensor_release(pair[round % 2]);
        moth_tensor *left = pair[1 - round % 2];
        assert_int_equal(*(int64_t *)left->data, left == x ? 1 : 2);
        assert_int_equal(moth_memory_used(*state).bytes, 8 * count * (left == x ? 3 : 1));
        moth_tensor_release(left);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(works_before_main),
        CONTEXT_TEST(describes_itself),
        CONTEXT_TEST(fills_in_defaults),
        CONTEXT_TEST(gives_several_results_and_numbers),
        CONTEXT_TEST(returns_a_reference_to_what_it_wrote),
        CONTEXT_TEST(reports_bad_calls),
        CONTEXT_TEST(counts_and_limits_memory),
        CONTEXT_TEST(borrows_until_the_last_view_goes),
        CONTEXT_TEST(refuses_to_borrow_badly),
        CONTEXT_TEST(lets_a_tensor_outlive_its_context),
        CONTEXT_TEST(keeps_a_random_stream_for_each_context),
        CONTEXT_TEST(draws_from_the_generator_that_it_is_given),
        CONTEXT_TEST(resizes_a_tensor_that_has_a_view),
        CONTEXT_TEST(runs_a_backend_of_the_user),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
