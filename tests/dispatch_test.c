/* The order of keys, and the choice among them. */
#include "core/dispatch.h"
#include "support.h"

static void orders_keys_by_kind_age_and_placement(void **state) {
    (void)state;
    key *cpu = key_new(KEY_BACKEND, "cpu", 9, NULL), *autograd = key_new(KEY_AUTOGRAD, "autograd", 0, NULL);
    key *older = key_new(KEY_WRAPPER, "older", 1, NULL), *newer = key_new(KEY_WRAPPER, "newer", 2, NULL);
    key *first = key_new(KEY_WRAPPER, "first below newer", 3, newer);
    key *second = key_new(KEY_WRAPPER, "second below newer", 4, newer);
    key *deep = key_new(KEY_WRAPPER, "below second", 5, second);
    key *low = key_new(KEY_WRAPPER, "below autograd", 6, autograd);
    key *rising[] = {cpu, low, autograd, older, first, deep, second, newer};
    int count = sizeof rising / sizeof(key *);
    for (int a = 0; a < count; a++) {
        for (int b = 0; b < count; b++) {
            int order = key_compare(rising[a], rising[b]);
            if ((order > 0) != (a > b) || (order < 0) != (a < b))
                fail_msg("'%s' against '%s' gave %d", rising[a]->name, rising[b]->name, order);
        }
    }
    assert_true(place_compare((place){older, .lift = 1}, (place){older}) > 0);
    assert_true(place_compare((place){older, .lift = 9}, (place){first}) < 0);
    assert_true(place_compare((place){older, .height = 1}, (place){newer}) > 0);
    for (int i = 0; i < count; i++)
        key_release(rising[i]);
}

typedef struct fixture {
    moth_context *context;
    const moth_op *op;
    moth_tensor *x;
    key *a, *b, *wrapper; /* two modes and a wrapper, each with a fallback */
} fixture;

static key *with_fallback(key_kind kind, const char *name, int64_t serial) {
    key *made = key_new(kind, name, serial, NULL);
    made->fallback = HANDLER_SCRIPT;
    return made;
}

static int set_up(void **state) {
    static fixture self;
    self =
        (fixture){moth_context_new(), .a = with_fallback(KEY_MODE, "a", 1),
                  .b = with_fallback(KEY_MODE, "b", 2), .wrapper = with_fallback(KEY_WRAPPER, "wrapper", 3)};
    self.context->autograd->fallback = HANDLER_SCRIPT;
    self.x = run_op(self.context, "ones", ARGS(INT(2)));
    *state = &self;
    return moth_op_find(self.context, "exp", &self.op) != MOTH_OK;
}

/* Fails if the context kept a reference to a key. */
static int tear_down(void **state) {
    fixture *self = *state;
    moth_tensor_release(self->x);
    moth_context_free(self->context);
    int kept = self->a->references + self->b->references + self->wrapper->references - 3;
    key_release(self->a);
    key_release(self->b);
    key_release(self->wrapper);
    return kept;
}

static void enter(const fixture *self, frame entered) {
    assert_true(blocks_push(&self->context->blocks, &self->context->blocks.main, &entered));
}

static void leave_to(const fixture *self, int depth) {
    blocks_leave(&self->context->blocks, &self->context->blocks.main, depth);
}

static choice expect(const fixture *self, const char *name, route how) {
    choice chosen = {0};
    assert_true(!self->context->blocks.stale || blocks_refresh(&self->context->blocks));
    assert_int_equal(dispatch_choose(self->context, self->op, &TENSOR(self->x), &chosen), MOTH_OK);
    assert_string_equal(chosen.key->name, name);
    assert_int_equal(chosen.route, how);
    return chosen;
}

/* Expects a key's fallback to get the call, and starts it. */
static void descend(const fixture *self, const char *name) {
    choice chosen = expect(self, name, ROUTE_FALLBACK);
    enter(self, (frame){FRAME_HANDLER, .key = chosen.key, .at = chosen.at, .op = self->op});
}

static void descends_through_the_layers(void **state) {
    const fixture *self = *state;
    tensor_of(self->x)->requires_grad = true;
    enter(self, (frame){FRAME_INCLUDE, .key = self->b});
    enter(self, (frame){FRAME_INCLUDE, .key = self->a});
    enter(self, (frame){FRAME_INCLUDE, .key = self->wrapper});
    static const char *const order[] = {"a", "b", "wrapper", "autograd"};
    for (int i = 0; i < 4; i++)
        descend(self, order[i]);
    expect(self, "cpu", ROUTE_NATIVE);
    leave_to(self, 3);
    expect(self, "a", ROUTE_FALLBACK);
}

static void lets_the_innermost_block_decide(void **state) {
    const fixture *self = *state;
    enter(self, (frame){FRAME_INCLUDE, .key = self->a});
    enter(self, (frame){FRAME_EXCLUDE, .key = self->a});
    expect(self, "cpu", ROUTE_NATIVE);
    enter(self, (frame){FRAME_INCLUDE, .key = self->a});
    enter(self, (frame){FRAME_INCLUDE, .key = self->a});
    descend(self, "a");
    expect(self, "cpu", ROUTE_NATIVE);
    enter(self, (frame){FRAME_INCLUDE, .key = self->b});
    expect(self, "b", ROUTE_FALLBACK);
}

static void lets_an_excluding_switch_win(void **state) {
    const fixture *self = *state;
    assert_true(blocks_switch(&self->context->blocks, self->a, true, true));
    assert_true(blocks_switch(&self->context->blocks, self->a, false, true));
    expect(self, "cpu", ROUTE_NATIVE);
    assert_true(blocks_switch(&self->context->blocks, self->a, true, false));
    expect(self, "a", ROUTE_FALLBACK);
}

static void prefers_handler_to_fallback_to_composite(void **state) {
    const fixture *self = *state;
    int id = self->op->id;
    enter(self, (frame){FRAME_INCLUDE, .key = self->a});
    assert_true(handler_kinds_set(&self->context->composites, id, HANDLER_SCRIPT));
    assert_true(handler_kinds_set(&self->a->handlers, id, HANDLER_FALLTHROUGH));
    expect(self, "cpu", ROUTE_NATIVE);
    handler_kinds_set(&self->a->handlers, id, HANDLER_SCRIPT);
    expect(self, "a", ROUTE_HANDLER);
    handler_kinds_set(&self->a->handlers, id, HANDLER_NONE);
    expect(self, "a", ROUTE_FALLBACK);
    self->a->fallback = HANDLER_NONE;
    expect(self, "a", ROUTE_COMPOSITE);
    handler_kinds_set(&self->context->composites, id, HANDLER_NONE);
    expect(self, "cpu", ROUTE_NATIVE);
}

static void never_excludes_a_carried_wrapper(void **state) {
    fixture *self = *state;
    moth_tensor *inner = self->x;
    self->x = tensor_wrapper(self->context->pool, inner, inner, self->wrapper, (place){self->wrapper});
    moth_tensor_release(inner);
    enter(self, (frame){FRAME_EXCLUDE, .key = self->wrapper});
    descend(self, "wrapper");
    assert_ptr_equal(expect(self, "wrapper", ROUTE_FALLBACK).opened, self->x);
    assert_op_fails(self->context, "exp", ARGS(TENSOR(self->x)), "'wrapper' handles it in Lua");
    self->wrapper->fallback = HANDLER_NONE;
    assert_op_fails(self->context, "exp", ARGS(TENSOR(self->x)), "'wrapper' has no handler");
}

#define DISPATCH_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(orders_keys_by_kind_age_and_placement),
        DISPATCH_TEST(descends_through_the_layers),
        DISPATCH_TEST(lets_the_innermost_block_decide),
        DISPATCH_TEST(lets_an_excluding_switch_win),
        DISPATCH_TEST(prefers_handler_to_fallback_to_composite),
        DISPATCH_TEST(never_excludes_a_carried_wrapper),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
