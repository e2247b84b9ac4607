/* The loops for 16-bit floats and quantised blocks, in brief, for the platforms where only the C tests run.
 * spec/support/narrow_checks.lua has the thorough checks. */
#include "state.h"

/* Small integers give exact totals, and no conversion to or from float64 uses those loops. */
static const char CHECKS[] =
    "local function integers(...) return moth.randint(-3, 3, { ... }):to('float64') end\n"
    "local function check(got, wanted) assert(got:to('float64'):eq(wanted):all():item()) end\n"
    "for _, rows in ipairs({ 1, 3, 20 }) do\n"
    "  local x, weight = integers(rows, 70), integers(37, 70)\n"
    "  for _, dtype in ipairs({ 'float16', 'bfloat16' }) do\n"
    "    check(x:to(dtype):linear(weight:to(dtype)), x:linear(weight))\n"
    "    check(x:to(dtype):matmul(weight:to(dtype):t():contiguous()), x:linear(weight))\n"
    "  end\n"
    "  for _, bytes in ipairs({ 34, 18 }) do\n"
    "    local blocks = moth.randint(0, 255, { 37, 3, bytes }):to('uint8')\n"
    "    blocks:select(3, -2):fill_(0)\n"
    "    blocks:select(3, -1):fill_(64)\n"
    "    weight = moth.op('dequantize'):rule('composite')(blocks, 70, 'float64')\n"
    "    check(x:to('float32'):quantized_linear(blocks), x:linear(weight))\n"
    "  end\n"
    "end";

static void multiplies_exactly(void **state) {
    (void)state;
    lua_State *L = moth_state();
    run(L, "moth.seed(1)");
    run(L, CHECKS);
    lua_close(L);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(multiplies_exactly)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
