/* A graph that a host runs in slices of time. A slice of 0 seconds is one piece, so no test depends on a
 * clock. */
#include "allocator.h"
#include "state.h"

#include <math.h>

enum { ROWS = 96, COLUMNS = 128, ELEMENTS = ROWS * COLUMNS, TURNS = 9 };

/* Each takes one tensor, and gives one of its shape and a small one. */
static const char GRAPHS[] =
    "moth.seed(1)\n"
    "local filters, widths, weight = {}, { 16, 32, 48, 24, 16 }, moth.randn({ 128, 128 }) / 11\n"
    "for i = 1, 4 do filters[i] = moth.randn({ widths[i + 1], widths[i], 3, 3 }) / 12 end\n"
    "local function turn(y) return y * 0.5 + 1, y:sum() end\n"
    "local graphs = {\n"
    "  network = function(x)\n"
    "    local y = x:view({ 1, 16, 24, 32 })\n"
    "    for i = 1, 4 do y = moth.conv2d(y, filters[i], { padding = 1 }):relu() end\n"
    "    return y:view({ 96, 128 }):linear(weight):softmax(2) + x, y:sum()\n"
    "  end,\n"
    "  recorded = function(x) return moth.scan(turn, x * 2 + 1, 9) end,\n"
    "  nested = function(x)\n"
    "    return moth.scan(function(y) return (moth.scan(turn, y - 1, 4)), y:sum() end, x * 2, 9)\n"
    "  end,\n"
    "  random = function(x) return moth.scan(function(y) return turn(y + moth.rand_like(y)) end, x, 9) end,\n"
    "  failing = function(x) return x * 2 + 1, (x * 3):index_select(1, x[1]:to('int64') + 1) end,\n"
    "  calling = function(x) return moth.ops.game.reenter(x * 2 + 1), x:sum() end,\n"
    "}\n"
    "local saved = {}\n"
    "for name, fn in pairs(graphs) do\n"
    "  local path = os.tmpname()\n"
    "  local graph = moth.trace(fn, moth.zeros({ 96, 128 })):named({ 'x' }, { 'y', 'extra' })\n"
    "  moth.save(path .. '.mothgraph', graph)\n"
    "  local file = io.open(path .. '.mothgraph', 'rb')\n"
    "  saved[name] = file:read('*a')\n"
    "  assert(file:close() and os.remove(path .. '.mothgraph'))\n"
    "  os.remove(path)\n"
    "end\n"
    "return saved";

static const char *const SOUND[] = {"network", "recorded", "nested", "random"};

static ledger books;
static lua_State *saver; /* has the table of files on its stack */
static float numbers[ELEMENTS], written[ELEMENTS];

typedef struct call {
    moth_context *context;
    moth_graph *graph;
    moth_value input, outputs[2];
} call;

static moth_value borrow(moth_context *context, float *data) {
    moth_value made = TENSOR(NULL);
    assert_int_equal(
        moth_tensor_borrow(context, data, MOTH_FLOAT32, 2, (int64_t[]){ROWS, COLUMNS}, NULL, &made.tensor),
        MOTH_OK);
    return made;
}

static call open_call(const char *name) {
    call self = {moth_context_new()};
    size_t size;
    lua_getfield(saver, -1, name);
    const char *bytes = lua_tolstring(saver, -1, &size);
    assert_int_equal(moth_graph_decode(self.context, bytes, size, NULL, &self.graph), MOTH_OK);
    lua_pop(saver, 1);
    for (int i = 0; i < ELEMENTS; i++) {
        numbers[i] = (float)(i % 37) / 8;
        written[i] = 0;
    }
    self.input = borrow(self.context, numbers);
    self.outputs[0] = borrow(self.context, written);
    moth_seed(self.context, 7);
    return self;
}

static void close_call(call *self) {
    moth_value_release(&self->input);
    moth_value_release(&self->outputs[0]);
    moth_value_release(&self->outputs[1]);
    moth_graph_free(self->graph);
    assert_int_equal(close_context((void **)&self->context), 0);
}

static moth_status begin(call *self) {
    return moth_graph_begin(self->context, self->graph, &self->input, 1, self->outputs, 2);
}

static moth_status run_whole(call *self) {
    return moth_graph_run_into(self->context, self->graph, &self->input, 1, self->outputs, 2);
}

static void assert_untouched(const call *self) {
    static const float zeros[ELEMENTS];
    assert_true(memcmp((const char *)written, (const char *)zeros, sizeof zeros) == 0);
    assert_int_equal(self->outputs[1].kind, MOTH_KIND_NONE);
}

/* Gives how many slices it took, or -1 if one failed. */
static int advance_all(call *self, double seconds) {
    int slices = 0;
    for (bool done = false; !done; slices++) {
        assert_untouched(self);
        if (moth_graph_advance(self->context, seconds, &done) != MOTH_OK)
            return -1;
    }
    return slices;
}

static void assert_has_no_run(const call *self) {
    bool done = true;
    assert_int_equal(moth_graph_advance(self->context, 1, &done), MOTH_ERROR);
    assert_contains(moth_error(self->context), "the context has no run");
    assert_false(done);
}

typedef struct outcome {
    float y[ELEMENTS], extra[TURNS];
} outcome;

static void read_outcome(const call *self, outcome *into) {
    const moth_tensor *extra = self->outputs[1].tensor;
    memset(into, 0, sizeof *into);
    memcpy(into->y, written, sizeof written);
    memcpy(into->extra, extra->data, (size_t)extra->numel * sizeof(float));
}

static outcome wanted;

static void want_as_whole(const char *name) {
    call whole = open_call(name);
    assert_int_equal(run_whole(&whole), MOTH_OK);
    read_outcome(&whole, &wanted);
    assert_true(wanted.y[ELEMENTS - 1] != 0 && wanted.extra[0] != 0);
    close_call(&whole);
}

static void assert_as_wanted(const call *self) {
    static outcome got;
    read_outcome(self, &got);
    assert_memory_equal(&got, &wanted, sizeof got);
}

static void gives_the_bits_of_a_whole_run_in_its_last_slice(void **state) {
    (void)state;
    for (int i = 0; i < 2 * COUNT(SOUND); i++) {
        want_as_whole(SOUND[i / 2]);
        call self = open_call(SOUND[i / 2]);
        assert_int_equal(begin(&self), MOTH_OK);
        if (i % 2)
            assert_int_equal(advance_all(&self, INFINITY), 1);
        else
            assert_true(advance_all(&self, 0) >= TURNS);
        assert_as_wanted(&self);
        assert_has_no_run(&self);
        close_call(&self);
    }
}

/* The layers are recorded first, and then run as one plan. Each result has another size. */
static void pauses_between_the_kernels_of_a_plan(void **state) {
    (void)state;
    call self = open_call("network");
    int changes = 0;
    assert_int_equal(begin(&self), MOTH_OK);
    for (bool done = false; !done;) {
        int64_t before = moth_memory_used(self.context).bytes;
        assert_int_equal(moth_graph_advance(self.context, 0, &done), MOTH_OK);
        changes += moth_memory_used(self.context).bytes != before;
    }
    assert_true(changes >= 5);
    close_call(&self);
}

static void can_be_cancelled_after_any_slice(void **state) {
    (void)state;
    for (int i = 0; i < COUNT(SOUND); i++) {
        want_as_whole(SOUND[i]);
        call self = open_call(SOUND[i]);
        bool done = false;
        for (int slices = 0; !done; slices++) {
            assert_untouched(&self);
            moth_seed(self.context, 7);
            assert_int_equal(begin(&self), MOTH_OK);
            for (int k = 0; k < slices; k++)
                assert_int_equal(moth_graph_advance(self.context, 0, &done), MOTH_OK);
            moth_graph_cancel(self.context);
            assert_has_no_run(&self);
        }
        assert_as_wanted(&self);
        close_call(&self);
    }
}

static void holds_its_tensors_and_ends_with_its_context(void **state) {
    (void)state;
    for (int i = 0; i < COUNT(SOUND); i++) {
        call self = open_call(SOUND[i]);
        assert_int_equal(begin(&self), MOTH_OK);
        moth_value_release(&self.input);
        moth_value_release(&self.outputs[0]);
        for (int k = 0; k < TURNS - 1; k++)
            assert_int_equal(moth_graph_advance(self.context, 0, &(bool){false}), MOTH_OK);
        moth_context_free(self.context);
        moth_graph_free(self.graph);
    }
}

static void leaves_the_context_free_for_ops_but_not_for_graphs(void **state) {
    (void)state;
    want_as_whole("recorded");
    call self = open_call("recorded");
    assert_int_equal(begin(&self), MOTH_OK);
    for (bool done = false; !done;) {
        moth_tensor_release(run_op(self.context, "mul", ARGS(self.input, INT(3))));
        assert_int_equal(begin(&self), MOTH_ERROR);
        assert_int_equal(run_whole(&self), MOTH_ERROR);
        assert_contains(moth_error(self.context), "the context is running a graph in slices");
        assert_int_equal(moth_set_deterministic(self.context, true), MOTH_ERROR);
        assert_int_equal(moth_graph_advance(self.context, 0, &done), MOTH_OK);
    }
    assert_as_wanted(&self);
    close_call(&self);
}

static void fails_after(int slices, call *self, void (*change)(call *self), const char *message) {
    assert_int_equal(begin(self), MOTH_OK);
    while (slices-- > 0)
        assert_int_equal(moth_graph_advance(self->context, 0, &(bool){false}), MOTH_OK);
    if (change)
        change(self);
    assert_int_equal(advance_all(self, 0), -1);
    assert_contains(moth_error(self->context), message);
    assert_untouched(self);
    assert_has_no_run(self);
    close_call(self);
}

static void revoke_input(call *self) {
    assert_int_equal(moth_tensor_revoke(self->context, self->input.tensor), MOTH_OK);
}

static void revoke_buffer(call *self) {
    assert_int_equal(moth_tensor_revoke(self->context, self->outputs[0].tensor), MOTH_OK);
}

static void resize_input(call *self) {
    moth_tensor_release(run_op(self->context, "resize_", ARGS(self->input, INTS(COLUMNS, ROWS))));
}

static void spoil_an_index(call *self) {
    (void)self;
    numbers[3] = 1000;
}

static void ends_at_a_failure_and_says_why(void **state) {
    (void)state;
    call self = open_call("network");
    fails_after(5, &self, revoke_input, "input 'x' was revoked between two slices");
    self = open_call("recorded");
    fails_after(6, &self, revoke_buffer, "the buffer for output 'y' was revoked between two slices");
    self = open_call("network");
    fails_after(5, &self, resize_input, "input 'x' was resized between two slices");
    self = open_call("failing");
    fails_after(0, &self, spoil_an_index, "index_select: ");
}

static void refuses_a_wrong_start(void **state) {
    (void)state;
    call self = open_call("network");
    assert_int_equal(moth_graph_begin(self.context, self.graph, ARGS(INT(1)), self.outputs, 2), MOTH_ERROR);
    assert_contains(moth_error(self.context), "input 'x' must be float32 96x128");
    assert_int_equal(moth_graph_begin(self.context, self.graph, &self.input, 1, self.outputs, 1), MOTH_ERROR);
    assert_contains(moth_error(self.context), "gives 2 outputs, got room for 1");
    assert_has_no_run(&self);
    moth_context *scripted = moth_lua_context(saver);
    assert_int_equal(moth_graph_begin(scripted, self.graph, &self.input, 1, self.outputs, 2), MOTH_ERROR);
    assert_contains(moth_error(scripted), "a Lua state's context cannot run a graph in slices");
    assert_int_equal(begin(&self), MOTH_OK);
    assert_int_equal(advance_all(&self, NAN), -1);
    assert_contains(moth_error(self.context), "seconds must be a number");
    close_call(&self);
}

static const moth_graph *inner;

static moth_status like_input(moth_call *op) {
    const moth_tensor *x = op->args[0].tensor;
    return moth_call_output(op, 0, x->dtype, x->ndim, x->shape);
}

/* A library's op that is a model of its own. It also tries to take over the run that it is in. */
static moth_status reenter(moth_call *op) {
    moth_value outputs[] = {op->results[0], NONE};
    moth_graph_cancel(op->context);
    if (moth_graph_advance(op->context, 0, &(bool){false}) == MOTH_OK)
        return moth_fail(op, "it has advanced the run");
    moth_status status = inner ? moth_graph_run_into(op->context, inner, op->args, 1, outputs, 2) : MOTH_OK;
    moth_value_release(&outputs[1]);
    return status;
}

static void lets_an_op_run_a_graph_of_its_own(void **state) {
    (void)state;
    call model = open_call("recorded");
    inner = model.graph;
    want_as_whole("calling");
    call self = open_call("calling");
    assert_int_equal(begin(&self), MOTH_OK);
    assert_true(advance_all(&self, 0) > 1);
    assert_as_wanted(&self);
    close_call(&self);
    close_call(&model);
}

static void survives_each_failed_allocation(void **state) {
    (void)state;
    for (int i = 0; i < COUNT(SOUND); i++) {
        want_as_whole(SOUND[i]);
        for (int allowed = 1, has_refused = true; has_refused; allowed++) {
            call self = open_call(SOUND[i]);
            books.refused = books.requests + allowed;
            bool worked = begin(&self) == MOTH_OK && advance_all(&self, 0) > 0;
            has_refused = books.requests >= books.refused;
            books.refused = 0;
            if (!worked)
                assert_contains(moth_error(self.context), "out of memory");
            if (!has_refused)
                assert_as_wanted(&self);
            assert_has_no_run(&self);
            close_call(&self);
        }
    }
}

static void asks_for_no_memory_once_it_is_warm(void **state) {
    (void)state;
    call self = open_call("recorded");
    int64_t before = 0;
    for (int round = 0; round < 4; round++) {
        before = books.requests;
        assert_int_equal(begin(&self), MOTH_OK);
        assert_true(advance_all(&self, 0) > 0);
        moth_value_release(&self.outputs[1]);
        memset(written, 0, sizeof written);
    }
    assert_int_equal(books.requests, before);
    close_call(&self);
}

static int save_graphs(void **state) {
    (void)state;
    moth_config config = config_of(&books);
    config.threads = 1;
    assert_int_equal(moth_init(&config), MOTH_OK);
    saver = moth_state();
    moth_context *context = moth_lua_context(saver);
    moth_backend *cpu;
    assert_int_equal(moth_backend_find(context, "cpu", &cpu), MOTH_OK);
    assert_int_equal(
        moth_op_add(context, &(moth_op_options){"game::reenter(Tensor x) -> Tensor", like_input}), MOTH_OK);
    assert_int_equal(moth_kernel_add(context, cpu, &(moth_kernel_options){"game::reenter", reenter}),
                     MOTH_OK);
    run(saver, GRAPHS);
    return 0;
}

static void leaves_nothing_behind(void **state) {
    (void)state;
    lua_close(saver);
    assert_shuts_down(&books);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gives_the_bits_of_a_whole_run_in_its_last_slice),
        cmocka_unit_test(pauses_between_the_kernels_of_a_plan),
        cmocka_unit_test(can_be_cancelled_after_any_slice),
        cmocka_unit_test(holds_its_tensors_and_ends_with_its_context),
        cmocka_unit_test(leaves_the_context_free_for_ops_but_not_for_graphs),
        cmocka_unit_test(ends_at_a_failure_and_says_why),
        cmocka_unit_test(refuses_a_wrong_start),
        cmocka_unit_test(lets_an_op_run_a_graph_of_its_own),
        cmocka_unit_test(survives_each_failed_allocation),
        cmocka_unit_test(asks_for_no_memory_once_it_is_warm),
        cmocka_unit_test(leaves_nothing_behind),
    };
    return cmocka_run_group_tests(tests, save_graphs, NULL);
}
