#include "core/schema.h"
#include "support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char EVERYTHING[] =
    " game::hit.all( Tensor(a!) x, Tensor?[] picks, int[2]? size=3, *, Tensor|Scalar k=-1.5e1,"
    " str how='a, b', float[] at=[1, .5]) -> (Tensor(a!) x, int)";

static schema *parse(moth_context *context, const char *text) {
    schema *parsed = NULL;
    if (schema_parse(context, text, &parsed) != MOTH_OK)
        fail_msg("%s", moth_error(context));
    return parsed;
}

static void reads_every_part(void **state) {
    schema *parsed = parse(*state, EVERYTHING);
    const parameter *args = parsed->args;
    assert_string_equal(parsed->name, "game::hit");
    assert_string_equal(parsed->overload, "all");
    assert_true(parsed->arg_count == 6 && parsed->positional_count == 3 && parsed->result_count == 2);
    assert_true(args[0].alias == 'a' && args[0].written && !args[0].has_default);
    assert_true(args[1].list && args[1].optional_items && !args[1].optional);
    assert_string_equal(args[2].type_text, "int[2]?");
    assert_true(args[2].optional && args[2].length == 2 && !args[2].keyword_only);
    assert_true(args[2].default_value.count == 2 && args[2].default_value.integers[1] == 3);
    assert_true(args[3].type == TYPE_OPERAND && args[3].keyword_only && args[3].default_value.real == -15);
    assert_string_equal(args[4].default_value.string, "a, b");
    assert_true(args[5].default_value.count == 2 && args[5].default_value.reals[1] == 0.5);
    assert_string_equal(parsed->results[0].name, "x");
    assert_null(parsed->results[1].name);
    moth_free(parsed);
}

static void gives_defaults_their_type(void **state) {
    const struct {
        const char *argument;
        moth_value expected;
    } rows[] = {
        {"int x=-9223372036854775808", INT(INT64_MIN)},
        {"Scalar x=2", INT(2)},
        {"Scalar x=2.0", REAL(2)},
        {"float x=2", REAL(2)},
        {"float x=0.1", REAL(0.1)},
        {"float x=1e-8", REAL(1e-8)},
        {"float x=-inf", REAL(-INFINITY)},
        {"Tensor? x=None", NONE},
    };
    for (int i = 0; i < COUNT(rows); i++) {
        char text[80];
        snprintf(text, sizeof text, "f(%s) -> ()", rows[i].argument);
        schema *parsed = parse(*state, text);
        assert_int_equal(parsed->args[0].default_value.kind, rows[i].expected.kind);
        assert_int_equal(parsed->args[0].default_value.integer, rows[i].expected.integer);
        moth_free(parsed);
    }
}

static void says_what_is_wrong_and_where(void **state) {
    static const char *const rows[][2] = {
        {"", "the op's name at its end"},
        {"a::(int x) -> ()", "the op's name"},
        {"f.(int x) -> ()", "the overload's name"},
        {"f(Tensors x) -> ()", "expected a type at 'Tensors"},
        {"f(int) -> ()", "the argument's name"},
        {"f(int x, int x) -> ()", "same name"},
        {"f(int x,) -> ()", "expected a type"},
        {"f(*, int x, *, int y) -> ()", "expected a type at '*"},
        {"f(int(a) x) -> ()", "an alias"},
        {"f(str[] x) -> ()", "form lists"},
        {"f(int?[] x) -> ()", "optional items"},
        {"f(int[99999999999] x) -> ()", "at most 8"},
        {"f(int x=1.5) -> ()", "default"},
        {"f(int x=9223372036854775808) -> ()", "default"},
        {"f(int x=None) -> ()", "default"},
        {"f(int[2] x=[1, 2, 3]) -> ()", "default"},
        {"f(int[] x=[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]) -> ()", "default"},
        {"f(str x='open) -> ()", "default"},
        {"f(dtype x=float8) -> ()", "default"},
        {"f(Tensor x)", "expected '->'"},
        {"f(Tensor(a) x) -> Tensor(a!)", "no argument has this alias"},
        {"f() -> Tensor, Tensor", "nothing more"},
    };
    for (int i = 0; i < COUNT(rows); i++) {
        schema *parsed;
        assert_int_equal(schema_parse(*state, rows[i][0], &parsed), MOTH_ERROR);
        assert_contains(moth_error(*state), rows[i][1]);
    }
}

static void limits_the_number_of_arguments(void **state) {
    char text[512] = "f(int a";
    for (int count = 2, used = (int)strlen(text); count <= MAX_ARGS + 1; count++) {
        used += snprintf(text + used, sizeof text - used, ",int a%d", count);
        snprintf(text + used, sizeof text - used, ")->()");
        schema *parsed = NULL;
        assert_int_equal(schema_parse(*state, text, &parsed), count <= MAX_ARGS ? MOTH_OK : MOTH_ERROR);
        moth_free(parsed);
    }
}

/* Each text has an allocation of its own size, so that a sanitizer sees a read past its end. */
static void refuses_every_truncation(void **state) {
    for (size_t length = 0; length < strlen(EVERYTHING); length++) {
        char *text = calloc(length + 1, 1);
        memcpy(text, EVERYTHING, length);
        schema *parsed;
        moth_status status = schema_parse(*state, text, &parsed);
        free(text);
        assert_int_equal(status, MOTH_ERROR);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(reads_every_part),
        CONTEXT_TEST(gives_defaults_their_type),
        CONTEXT_TEST(says_what_is_wrong_and_where),
        CONTEXT_TEST(limits_the_number_of_arguments),
        CONTEXT_TEST(refuses_every_truncation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
