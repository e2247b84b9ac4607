local helpers = require("spec.support.helpers")
local lazy = require("moth.wrappers.lazy")
local moth = require("moth")
local nested = require("moth.wrappers.nested")

local raises, T, testing = helpers.raises, moth.tensor, moth.testing
local assert_close, gradcheck = testing.assert_close, testing.gradcheck

local INF, NAN = math.huge, 0 / 0

describe("assert_close", function()
  it("allows what the dtype does, or what it is told", function()
    assert_close(T({ 1, INF }), T({ 1 + 1e-6, INF }))
    assert_close(T(1):to("bfloat16"), T(1.01), { check_dtype = false })
    assert_close({ a = { T({ 0.1 }), true }, b = "x" }, { a = { { 0.1 }, true }, b = "x" })
    assert_close(T({ 10, NAN }), T({ 11, NAN }), { rtol = 0.1, atol = 0, equal_nan = true })
    assert_close(helpers.forwarding_wrapper("w"):wrap(T({ 1 })), T({ 1 }))
  end)

  it("says where and by how much", function()
    raises(
      function() assert_close({ w = T({ { 1, 2 }, { 3, 4 } }) }, { w = { { 0, 2 }, { 5, 4 } } }, { msg = "step" }) end,
      "testing_spec.lua",
      'assert_close: step: 2 of 4 numbers differ, most of all: expected 5, got 3 at ["w"][2][1]'
    )
  end)

  local long = helpers.ints({ 2 ^ 53 }) * 4
  for text, pair in pairs({
    ["expected 1.000001, got 1 "] = { 1, 1.000001 },
    ["expected nan"] = { T(NAN), T(NAN) },
    ["expected inf, got 1"] = { T(1), T(INF), { rtol = 1, atol = 0 } },
    ["got -inf"] = { T(-INF), T(INF) },
    ["expected 100000001"] = { helpers.ints(1e8), helpers.ints(1e8 + 1) },
    ["expected 36028797018963969, got 36028797018963968"] = { long, long + 1 },
    ["expected false, got true"] = { T(1):gt(0), T(1):lt(0) },
    ["shape {0, 3}, got {0, 2}"] = { moth.zeros({ 0, 2 }), moth.zeros({ 0, 3 }) },
    ["expected float64, got float32"] = { T(1), T(1):to("float64") },
    ["on cpu, got one on meta"] = { T(1):to("meta"), T(1) },
    ["expected nil, got 2 at [2]"] = { T({ 1, 2 }), { 1 } },
    ["expected 1, got nil"] = { nil, T(1) },
    ["both rtol and atol"] = { 1, 1, { rtol = 1 } },
    ["atol must be 0 or more"] = { 1, 1, { rtol = 1, atol = NAN } },
    ["an object agrees only"] = { moth.nn.ReLU(), moth.nn.Tanh() },
    ["no option"] = { 1, 1, { tolerance = 1 } },
  }) do
    it("raises " .. text, function()
      raises(function() assert_close(pair[1], pair[2], pair[3]) end, text)
    end)
  end
end)

describe("gradcheck", function()
  local a, b = T({ { 1, 2 }, { 3, 5 } }), T({ 0.5, -1 })

  it("passes right derivatives, of any order, and changes nothing", function()
    local weight = b:to("float64"):requires_grad_()
    local function f(x, k, y) return (x:mul_(k):matmul(y) * weight):sin(), x:sort() end
    assert.is_true(gradcheck(f, { a, 2, b }))
    assert.is_true(
      moth.no_grad(gradcheck, moth.grad(function(x) return x:softmax(1)[1] end), b, { check_forward_ad = true })
    )
    assert.is_true(gradcheck(function(x) return x:softmax(2) end, nested:from({ b, T({ 1, 2, 3 }) })))
    assert.is_true(
      gradcheck(function(p) return { joined = lazy:wrap(moth.cat(p.list)) * p.k } end, { list = { b, b }, k = T(3) })
    )
    assert_close(a, { { 1, 2 }, { 3, 5 } })
    assert.same({}, { weight.grad, b.grad })
  end)

  it("works under a wrapper that takes every new tensor", function()
    local x = T({ 1, 2 })
    assert.is_true(moth.with(require("moth.wrappers.named"), gradcheck, function(t) return t:sin() end, x))
  end)

  it("takes true and false as exponents", function()
    assert.is_true(
      gradcheck(function(t) return t:pow(true) + t:pow(false) end, T({ 1, 2 }), { check_forward_ad = true })
    )
  end)

  it("finds a wrong rule, and a lost gradient", function()
    local lib = moth.library("sloppy")
    finally(function() lib:close() end)
    lib:def("scale(Tensor x, Tensor k) -> Tensor")
    lib:impl("scale", "cpu", moth.mul)
    lib:derivative("scale", { x = function(grad, _, _, k) return grad * k end, k = function(grad) return grad end })
    raises(function() gradcheck(moth.ops.sloppy.scale, { a, b }) end, "testing_spec.lua", "input 2", "at [2][4]")
    assert.is_true(gradcheck(moth.ops.sloppy.scale, { a:clone():requires_grad_(), b }))
    raises(function() gradcheck(moth.detach, b) end, "backward differs", "got 0")
    raises(function()
      gradcheck(function(p) return b:to("float64"), { lost = p.w:detach() } end, { w = b })
    end, 'input 1["w"]')
  end)

  it("refuses what it cannot judge", function()
    raises(function() gradcheck(moth.neg, helpers.ints({ 1 })) end, "none of the inputs")
    raises(function() gradcheck(moth.argmax, b) end, "no float tensor")
    raises(function()
      gradcheck(function(x) return x:to("float32") end, b)
    end, "compute in float64")
    raises(function() gradcheck(moth.neg, b, { eps = 0 }) end, "eps must be above 0")
  end)
end)

describe("check_wrapper", function()
  local function through(self, call) return self:wrap(self:unwrap(call):forward()) end

  it("finds that one which forwards agrees on every op that takes a wrapper", function()
    moth.seed(5)
    local report = testing.check_wrapper(helpers.forwarding_wrapper("w"), { dtype = "int32" })
    assert.same({ {}, { "resize_", "resize_as_" } }, { report.wrong, report.unsupported })
    assert.is_true(#report.agree > 150 and #report.skipped > 20)
    assert_close(moth.default_generator:get_state(), { 5, 0 })
  end)

  it("sorts the ops into agreeing, unsupported and wrong", function()
    local Partial = moth.wrapper({
      name = "partial",
      ops = {
        add = through,
        neg = function(self, call) return self:wrap(call[1].inner:abs()) end,
        exp = function(_, call) return call[1].missing.field end,
        sin = function(self, call) return through(self, call).inner:detach() + call[1].inner * 0 end,
        cos = function(_, call) return call[1].inner:cos_():clone() end,
        tanh = function(_, call) return call[1].inner:tanh():to("float64") end,
      },
    })
    local report =
      testing.check_wrapper(Partial, { ops = { "sin", "add", "neg", "exp", "cos", "log", "tanh", "values" } })
    assert.same(
      { { "add" }, { "log" }, { "cos", "exp", "neg", "sin", "tanh" }, { "values" } },
      { report.agree, report.unsupported, report.wrong, report.skipped }
    )
    assert.matches("no handler", report.reasons.log)
    assert.matches("gradients", report.reasons.sin)
    assert.matches("arguments", report.reasons.cos)
    assert.matches(
      "^partial: 1 ops agree, 1 are unsupported, 5 are wrong.*\nwrong: neg%(real%(2,9%)%) in float32",
      tostring(report)
    )
    assert.same({ "sin" }, testing.check_wrapper(Partial, { ops = { "sin" }, gradients = false }).agree)
  end)

  it("takes tensors that have no inner one, and levels", function()
    local Boxed = moth.wrapper({
      name = "boxed",
      ops = { neg = function(self, call) return self:new({ shape = call[1]:shape() }, { value = -call[1].value }) end },
    })
    local report = testing.check_wrapper(Boxed, {
      ops = { "neg" },
      wrap = function(t) return Boxed:new({ shape = t:shape() }, { value = t }) end,
      unwrap = function(t) return t.value end,
    })
    assert.same({ "neg" }, report.agree)
    local Level = moth.wrapper({ name = "level", level = true, fallback = through })
    assert.same({ "matmul", "ones" }, testing.check_wrapper(Level, { ops = { "ones", "matmul" } }).agree)
  end)

  it("refuses what makes no sense", function()
    local Wrapper = helpers.forwarding_wrapper("w")
    raises(function() testing.check_wrapper(helpers.spy("s", {})) end, "must be a wrapper")
    raises(function() testing.check_wrapper(Wrapper, { ops = { "ad" } }) end, "built-in op", '"ad"')
    raises(function() testing.check_wrapper(Wrapper, { dtype = "float" }) end, "dtype must be")
    assert.same({ "neg" }, testing.check_wrapper(Wrapper, { ops = { "neg" }, wrap = function() end }).skipped)
    assert.matches("of wrap", testing.check_wrapper(Wrapper, { ops = { "neg" }, wrap = tostring }).reasons.neg)
  end)
end)

describe("check_mode", function()
  it("sorts the ops likewise", function()
    local mode = moth.mode({
      name = "picky",
      ops = {
        div = function(_, call) call:error("not here") end,
        sqrt = function(_, call) return call:forward() * 1.001 end,
        sum = function(_, call) return call:forward() * 2 end,
        totable = function() return 0 end,
        cos = function(_, call) return call:forward():detach() end,
      },
    })
    local ops = { "div", "sqrt", "randn", "dropout", "add_", "conv1d", "cos" }
    local report = testing.check_mode(mode, { ops = ops })
    assert.same(
      { { "add_", "conv1d", "dropout", "randn" }, { "div" }, { "cos", "sqrt" } },
      { report.agree, report.unsupported, report.wrong }
    )
    assert.same({}, testing.check_mode(mode, { ops = { "sqrt" }, rtol = 0.01, atol = 0 }).wrong)
    raises(function() testing.check_mode({}) end, "check_mode: the first argument must be a mode")
  end)
end)
