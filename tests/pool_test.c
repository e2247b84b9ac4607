#include "base/pool.h"
#include "support.h"

static int open_pool(void **state) {
    *state = pool_new();
    return !*state;
}

static int close_pool(void **state) {
    int64_t left = pool_in_use(*state);
    pool_close(*state);
    return left != 0;
}

static void *take(pool *memory, int64_t bytes) {
    return pool_take(memory, (size_t)bytes, (charge){1, bytes});
}

static void give(pool *memory, void *block, int64_t bytes) {
    pool_give(memory, block, (size_t)bytes, (charge){1, bytes});
}

static void gives_aligned_blocks_with_little_waste(void **state) {
    for (int64_t size = 1; size < 100000; size += 1 + size / 64) {
        void *block = take(*state, size);
        assert_int_equal((uintptr_t)block % 64, 0);
        assert_in_range(pool_in_use(*state), size, size < 64 ? 64 : size + size / 4);
        memset(block, 1, (size_t)size);
        give(*state, block, size);
    }
}

static void reuses_a_block_for_a_similar_size(void **state) {
    void *first = take(*state, 1000);
    give(*state, first, 1000);
    void *again = take(*state, 1024), *another = take(*state, 1024);
    assert_ptr_equal(again, first);
    assert_ptr_not_equal(another, first);
    give(*state, another, 1024);
    moth_memory used = pool_used(*state);
    assert_true(used.tensors == 1 && used.bytes == 1024 && used.peak_bytes == 2048 && used.allocations == 2);
    give(*state, again, 1024);
}

static void stops_exactly_at_the_limit(void **state) {
    pool_set_limit(*state, 1000);
    void *most = take(*state, 900);
    assert_null(take(*state, 101));
    void *rest = take(*state, 100);
    assert_non_null(rest);
    assert_int_equal(pool_used(*state).tensors, 2);
    give(*state, most, 900);
    give(*state, rest, 100);
}

static void keeps_its_cache_within_the_limit(void **state) {
    pool *memory = *state;
    give(memory, take(memory, 1 << 20), 1 << 20);
    pool_set_limit(memory, 1 << 16);
    for (int64_t size = 1 << 10; size <= 1 << 16; size += 1 << 10) {
        assert_in_range(memory->held, 0, 1 << 16);
        give(memory, take(memory, size), size);
    }
}

static void refuses_a_size_beyond_its_classes(void **state) {
    assert_null(take(*state, INT64_MAX));
    assert_int_equal(pool_used(*state).bytes, 0);
}

static void stays_until_its_last_block_returns(void **state) {
    (void)state;
    pool *memory = pool_new();
    void *first = take(memory, 128), *last = take(memory, 256);
    pool_close(memory);
    give(memory, first, 128);
    assert_int_equal(memory->held, 256);
    give(memory, last, 256);
}

#define POOL_TEST(test) cmocka_unit_test_setup_teardown(test, open_pool, close_pool)

int main(void) {
    const struct CMUnitTest tests[] = {
        POOL_TEST(gives_aligned_blocks_with_little_waste),
        POOL_TEST(reuses_a_block_for_a_similar_size),
        POOL_TEST(stops_exactly_at_the_limit),
        POOL_TEST(keeps_its_cache_within_the_limit),
        POOL_TEST(refuses_a_size_beyond_its_classes),
        cmocka_unit_test(stays_until_its_last_block_returns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
