/* DLPack, by its own header. */
#include "support.h"

#include <dlpack/dlpack.h>

#ifndef DLPACK_MAJOR_VERSION /* Debian 12's header is older than this struct */
typedef struct DLManagedTensorVersioned {
    struct {
        uint32_t major, minor;
    } version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
#define DLPACK_FLAG_BITMASK_READ_ONLY 1
#endif

static void describes_a_view_that_outlives_its_tensor(void **state) {
    moth_tensor *x = run_op(*state, "range", ARGS(INT(1), INT(6))),
                *grid = run_op(*state, "view", ARGS(TENSOR(x), INTS(2, 3)));
    moth_tensor *column = run_op(*state, "select", ARGS(TENSOR(grid), INT(2), INT(2)));
    DLManagedTensor *managed;
    assert_int_equal(moth_tensor_to_dlpack(*state, column, &managed), MOTH_OK);
    const DLTensor *seen = &managed->dl_tensor;
    assert_ptr_equal((char *)seen->data + seen->byte_offset, column->data);
    moth_tensor_release(x);
    moth_tensor_release(grid);
    moth_tensor_release(column);
    assert_true(seen->device.device_type == kDLCPU && seen->device.device_id == 0);
    assert_true(seen->dtype.code == kDLInt && seen->dtype.bits == 64 && seen->dtype.lanes == 1);
    assert_true(seen->ndim == 1 && seen->shape[0] == 2 && seen->strides[0] == 3);
    assert_int_equal(((int64_t *)seen->data)[3], 5);
    managed->deleter(managed);
}

static void count_deletion(DLManagedTensor *self) {
    ++*(int *)self->manager_ctx;
}

static void count_versioned_deletion(DLManagedTensorVersioned *self) {
    ++*(int *)self->manager_ctx;
}

static void writes_through_and_deletes_once(void **state) {
    float numbers[] = {9, 1, 2, 3, 4};
    int deleted = 0;
    DLManagedTensor managed = {
        {numbers, {kDLCPU}, 2, {kDLFloat, 32, 1}, (int64_t[]){2, 2}, NULL, sizeof(float)},
        &deleted,
        count_deletion};
    moth_tensor *x;
    assert_int_equal(moth_tensor_from_dlpack(*state, &managed, &x), MOTH_OK);
    moth_tensor *row = run_op(*state, "select", ARGS(TENSOR(x), INT(1), INT(2)));
    moth_tensor_release(x);
    moth_tensor_release(run_op(*state, "mul_", ARGS(TENSOR(row), INT(10))));
    assert_memory_equal(numbers, ((float[]){9, 1, 2, 30, 40}), sizeof numbers);
    assert_int_equal(deleted, 0);
    moth_tensor_release(row);
    assert_int_equal(deleted, 1);
}

static void copies_what_is_read_only(void **state) {
    static const double numbers[] = {1, 2, 3};
    int deleted = 0;
    DLManagedTensorVersioned managed = {
        {2, 0},
        &deleted,
        count_versioned_deletion,
        DLPACK_FLAG_BITMASK_READ_ONLY,
        {(void *)numbers, {kDLCPU}, 2, {kDLFloat, 64, 1}, (int64_t[]){1, 2}, (int64_t[]){-7, 2}}};
    moth_tensor *x;
    assert_int_equal(moth_tensor_from_dlpack_versioned(*state, &managed, &x), MOTH_ERROR);
    assert_contains(moth_error(*state), "got version 2");
    managed.version.major = 1;
    assert_int_equal(moth_tensor_from_dlpack_versioned(*state, &managed, &x), MOTH_OK);
    assert_true(deleted == 1 && x->data != numbers);
    assert_memory_equal(x->data, ((double[]){1, 3}), 2 * sizeof(double));
    moth_tensor_release(x);
}

static void leaves_what_it_refuses_with_the_caller(void **state) {
    float numbers[4];
    int64_t two[] = {2};
    const DLDataType float32 = {kDLFloat, 32, 1};
    const struct {
        DLTensor given;
        const char *error;
    } cases[] = {
        {{numbers, {kDLCPU}, 1, {kDLInt, 16, 1}, two},
         "from_dlpack: no dtype is like the type of code 0, 16 bits"},
        {{numbers, {kDLCPU}, 1, {kDLFloat, 32, 2}, two}, "2 lanes"},
        {{numbers, {kDLMetal}, 1, float32, two}, "device type 8"},
        {{numbers, {kDLCPU}, 9, float32, two}, "at most 8 dimensions"},
        {{numbers, {kDLCPU}, 1, float32, NULL}, "bad shape"},
        {{numbers, {kDLCPU}, 1, float32, (int64_t[]){-1}}, "negative"},
        {{numbers + 1, {kDLCPU}, 1, float32, two, (int64_t[]){-1}}, "got -1"},
        {{numbers, {kDLCPU}, 1, float32, two, (int64_t[]){INT64_MAX}}, "a stride is from 0"},
        {{numbers, {kDLCPU}, 1, float32, two, NULL, 1}, "not aligned"},
        {{NULL, {kDLCPU}, 1, float32, two}, "null"},
    };
    int deleted = 0;
    for (int i = 0; i < COUNT(cases); i++) {
        moth_tensor *x;
        DLManagedTensor managed = {cases[i].given, &deleted, count_deletion};
        assert_int_equal(moth_tensor_from_dlpack(*state, &managed, &x), MOTH_ERROR);
        assert_contains(moth_error(*state), cases[i].error);
    }
    assert_int_equal(deleted, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(describes_a_view_that_outlives_its_tensor),
        CONTEXT_TEST(writes_through_and_deletes_once),
        CONTEXT_TEST(copies_what_is_read_only),
        CONTEXT_TEST(leaves_what_it_refuses_with_the_caller),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
