/* Moth on a fiber that has no more stack than moth.h asks for. Below it lies a guard, wider than any frame.
 */
#include "state.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { STACK_BYTES = MOTH_STACK_BYTES, GUARD_BYTES = 1 << 20 };

/* A sanitizer's frames are larger, so under one the same calls run on the usual stack. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { IS_SANITIZED = true };
#else
enum { IS_SANITIZED = false };
#endif

static char *stack;
static moth_context *plain; /* has no Lua state */

static struct {
    moth_status (*body)(void *data);
    void *data;
    moth_status status;
} job;

static void run_job(void) {
    job.status = job.body(job.data);
}

static moth_status on_fiber(moth_status (*body)(void *data), void *data) {
    if (IS_SANITIZED)
        return body(data);
    ucontext_t caller, fiber;
    getcontext(&fiber);
    fiber.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    fiber.uc_link = &caller;
    makecontext(&fiber, run_job, 0);
    job.body = body;
    job.data = data;
    swapcontext(&caller, &fiber);
    return job.status;
}

static moth_status start(void *unused) {
    (void)unused;
    MOTH_TRY(moth_init(NULL));
    plain = moth_context_new();
    moth_set_threads(plain, 1); /* so that every task runs on the fiber */
    return MOTH_OK;
}

static moth_status shut_down(void *unused) {
    (void)unused;
    moth_context_free(plain);
    return moth_shutdown();
}

/* ---- Ops ---- */

static int calls;

static moth_status call_op(void *data) {
    moth_call *call = data;
    return moth_op_call(plain, call->op, call->args, call->count, call->results);
}

/* A mode's handler, which moves each call of a native op to the fiber. */
static moth_status move_to_fiber(moth_call *call) {
    const moth_op *native;
    bool has_script_value = false;
    for (int i = 0; i < call->count; i++)
        has_script_value |= call->args[i].kind == MOTH_KIND_SCRIPT;
    if (has_script_value || moth_op_find(plain, moth_op_name(call->op), &native) != MOTH_OK)
        return moth_call_forward(call);
    if (on_fiber(call_op, call) != MOTH_OK)
        return moth_call_forward(call); /* the op may have a composite, and otherwise fails again */
    calls++;
    return MOTH_OK;
}

/* Each op's samples, small and large, in each dtype; and the large ones again with transposed operands. */
static const char EVERY_SAMPLE[] =
    "local cases, fiber = require('moth.testing.cases'), moth.key('fiber')\n"
    "local function transposed(t) return #t:shape() < 2 and t or t:transpose(-1, "
    "-2):contiguous():transpose(-1, "
    "-2) end\n"
    "local function try(case)\n"
    "  moth.with(fiber, case.run, case, case:tensors())\n"
    "  if case.is_large then moth.with(fiber, case.run, case, moth.map(case:tensors(), transposed)) end\n"
    "end\n"
    "for _, name in ipairs(cases.ops()) do\n"
    "  for _, case in ipairs(cases.of(name, math.huge, 1)) do moth.scope(try, case) end\n"
    "  for _, case in ipairs(cases.groups[name] and cases.of(name, 2, 1, 4099) or {}) do moth.scope(try, "
    "case) end\n"
    "end";

#define LARGE_WORK                                                                                           \
    "function work(x, image, weight)\n"                                                                      \
    "  local y = moth.linear(x, x, x[1]):mul(2):add(x:t()):tanh():sub(x[1]):add(x:t():contiguous())\n"       \
    "  y = y + moth.attention(x, x, x)\n"                                                                    \
    "  return y:matmul(x:slice(2, 1, 20)) + (x:t() + x):sum() + moth.conv2d(image, weight):sum()\n"          \
    "end\n"                                                                                                  \
    "function operands(dtype)\n"                                                                             \
    "  local function ones(...) return moth.ones({ ... }, { dtype = dtype }) end\n"                          \
    "  return ones(300, 300), ones(2, 16, 40, 40), ones(32, 16, 3, 3)\n"                                     \
    "end\n"

static void runs_every_op(void **state) {
    (void)state;
    assert_int_equal(on_fiber(start, NULL), MOTH_OK);
    moth_key *mode;
    assert_int_equal(moth_key_add(plain, &(moth_key_options){"fiber"}, &mode), MOTH_OK);
    assert_int_equal(moth_handler_add(plain, mode, &(moth_kernel_options){.kernel = move_to_fiber}), MOTH_OK);
    lua_State *L = moth_state();
    for (int threads = 1; threads <= 2; threads++) { /* the fiber loads OpenBLAS, and then starts a thread */
        moth_set_threads(plain, threads);
        run(L, LARGE_WORK "for _, dtype in ipairs({ 'float16', 'float32', 'float64' }) do\n"
                          "  local got = moth.with(moth.key('fiber'), work, operands(dtype))\n"
                          "  assert(got:equal(work(operands(dtype))))\n"
                          "end");
    }
    moth_set_threads(plain, 1);
    run(L, "for _, dtype in ipairs({ 'float32', 'float64' }) do\n" /* LAPACK in blocks, and recursively */
           "  local x = moth.rand({ 200, 200 }, { dtype = dtype }) + moth.eye(200) * 200\n"
           "  for name in ('inv cholesky qr eigh svd'):gmatch('%S+') do\n"
           "    moth.with(moth.key('fiber'), moth.linalg[name], x)\n"
           "  end\n"
           "end");
    run(L, EVERY_SAMPLE);
    assert_true(calls > 1000);
    lua_close(L);
    assert_int_equal(on_fiber(shut_down, NULL), MOTH_OK);
}

/* ---- Graphs ---- */

typedef struct saved {
    const char *path, *bytes; /* it is decoded if there are bytes */
    size_t size;
    moth_value inputs[3], output;
    int64_t allocations; /* in the last run */
} saved;

static moth_status run_graph(void *data) {
    saved *self = data;
    moth_graph *graph;
    MOTH_TRY(self->bytes ? moth_graph_decode(plain, self->bytes, self->size, NULL, &graph)
                         : moth_graph_load(plain, self->path, NULL, &graph));
    moth_status status = MOTH_OK;
    for (int i = 0; i < 3 && status == MOTH_OK; i++) {
        moth_value_release(&self->output);
        int64_t before = moth_memory_used(plain).allocations;
        status = moth_graph_run(plain, graph, self->inputs, COUNT(self->inputs), &self->output);
        self->allocations = moth_memory_used(plain).allocations - before;
    }
    moth_graph_free(graph);
    return status;
}

static void loads_and_runs_a_graph(void **state) {
    (void)state;
    assert_int_equal(on_fiber(start, NULL), MOTH_OK);
    lua_State *L = moth_state();
    run(L, LARGE_WORK "function in_scans(depth, ...)\n"
                      "  local all = { ... }\n"
                      "  if depth == 0 then return work(...) end\n"
                      "  return select(2, moth.scan(function() return nil, in_scans(depth - 1, unpack(all)) "
                      "end, nil, 1))[1]\n"
                      "end");
    for (int round = 0; round < 4; round++) {
        bool decodes = round % 2;
        run(L, round < 2 ? "depth = 0" : "depth = 4"); /* as deep as scans nest in a file */
        run(L, decodes ? "dtype = 'float64'" : "dtype = 'float32'");
        run(L, "base = os.tmpname() path = base .. '.mothgraph'\n"
               "moth.save(path, moth.trace(function(...) return in_scans(depth, ...) end, operands(dtype)))\n"
               "return path, assert(io.open(path, 'rb')):read('*a'), operands(dtype)");
        saved graph = {lua_tostring(L, 1)};
        graph.bytes = decodes ? lua_tolstring(L, 2, &graph.size) : NULL;
        for (int i = 0; i < COUNT(graph.inputs); i++) {
            graph.inputs[i].kind = MOTH_KIND_TENSOR;
            assert_int_equal(moth_lua_to_tensor(L, 3 + i, &graph.inputs[i].tensor), MOTH_OK);
        }
        if (on_fiber(run_graph, &graph) != MOTH_OK)
            fail_msg("%s", moth_error(plain));
        assert_int_equal(graph.allocations, 0);
        assert_int_equal(moth_lua_push_tensor(L, graph.output.tensor), MOTH_OK);
        lua_setglobal(L, "got");
        run(L, "os.remove(base) os.remove(path) assert(got:equal(work(operands(dtype))))");
        lua_settop(L, 0);
        moth_value_release(&graph.output);
        for (int i = 0; i < COUNT(graph.inputs); i++)
            moth_value_release(&graph.inputs[i]);
    }
    lua_close(L);
    assert_int_equal(on_fiber(shut_down, NULL), MOTH_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(runs_every_op),
                                       cmocka_unit_test(loads_and_runs_a_graph)};
    char *guard = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    stack = guard + GUARD_BYTES;
    if (guard == MAP_FAILED || mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE) != 0)
        return 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
