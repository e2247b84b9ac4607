#include "common/philox.h"
#include "support.h"

/* From Random123's kat_vectors: 6627e8d5 e169c58d bc57ac4c 9b00dbd8. */
static const random_bits KNOWN = {0xe169c58d6627e8d5, 0x9b00dbd8bc57ac4c};

static void gives_the_published_answer(void **state) {
    (void)state;
    assert_int_equal(philox(0, 0).low, KNOWN.low);
    assert_int_equal(philox(0, 0).high, KNOWN.high);
}

static void uses_every_bit_of_seed_and_position(void **state) {
    (void)state;
    for (int bit = 0; bit < 64; bit++) {
        assert_in_range(__builtin_popcountll(philox((uint64_t)1 << bit, 0).low ^ KNOWN.low), 16, 48);
        assert_in_range(__builtin_popcountll(philox(0, (uint64_t)1 << bit).low ^ KNOWN.low), 16, 48);
    }
}

static void stays_in_range_at_the_extremes(void **state) {
    (void)state;
    random_bits least = {0, 0}, most = {UINT64_MAX, UINT64_MAX};
    assert_true(random_uniform(0, 24) == 0 && (float)random_uniform(UINT64_MAX, 24) < 1);
    assert_true(isfinite(random_normal(least)) && isfinite(random_normal(most)));
    assert_int_equal(random_up_to(least, 5), 0);
    assert_int_equal(random_up_to(most, 5), 5);
    assert_int_equal(random_up_to(most, UINT64_MAX), UINT64_MAX);
}

static void is_what_rand_draws_from(void **state) {
    moth_seed(*state, 0);
    moth_tensor *x = run_op(*state, "rand", ARGS(INT(1), STRING("float64")));
    assert_true(*(double *)x->data == (double)(KNOWN.low >> 11) * 0x1p-53);
    moth_tensor_release(x);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_the_published_answer),
        cmocka_unit_test(uses_every_bit_of_seed_and_position),
        cmocka_unit_test(stays_in_range_at_the_extremes),
        CONTEXT_TEST(is_what_rand_draws_from),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
