local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints, T = helpers.close, helpers.raises, helpers.ints, moth.tensor

local function matrix() return T({ { 1, 2, 3 }, { 4, 5, 6 } }) end

--- Runs statements as line 2 of "game.lua", with `moth`, `T` and the matrix `x` at hand.
local function run(code, x)
  assert(loadstring("local moth, T, x, _ = ...\n" .. code, "@game.lua"))(moth, T, x or matrix())
end

describe("a tensor", function()
  it("describes itself", function()
    local x = matrix()
    assert.same(
      { { 2, 3 }, { 3, 1 }, 2, 6, 2, 3 },
      { x:shape(), x:strides(), x:ndim(), x:numel(), x:size(1), x:size(-1) }
    )
    assert.same({ "float32", "cpu", true }, { x:dtype(), x:device(), x:is_contiguous() })
    assert.same({ { 1, 3 }, false }, { x:t():strides(), x:t():is_contiguous() })
    assert.same({ {}, 0, 1, 7 }, { T(7):shape(), T(7):ndim(), T(7):numel(), T(7):totable() })
    assert.same({ { 2, 0 }, { {}, {} } }, { T({ {}, {} }):shape(), T({ {}, {} }):totable() })
  end)

  it("is told from other values", function()
    assert.is_true(moth.is_tensor(T(1)))
    for _, value in ipairs({ 1, "x", {}, false, io.stdout }) do
      assert.is_false(moth.is_tensor(value))
    end
  end)

  it("holds every dtype", function()
    for dtype in ("uint8 int8 int32 int64 float16 bfloat16 float32 float64"):gmatch("%S+") do
      local x = T({ 0, 1, 100 }, { dtype = dtype })
      assert.same({ dtype, { 0, 1, 100 }, { false, true, true } }, { x:dtype(), x:totable(), x:to("bool"):totable() })
    end
    assert.same({ 0.1, 2 ^ 53 }, { T(0.1, { dtype = "float64" }):item(), ints(2 ^ 53):item() })
  end)

  it("has up to 8 dimensions", function()
    assert.equal(8, moth.ones({ 1, 1, 1, 1, 1, 1, 1, 2 }):ndim())
    raises(function() moth.ones({ 1, 1, 1, 1, 1, 1, 1, 1, 2 }) end, "ones", "8")
    raises(function() moth.ones({ 1, 1, 1, 1, 1, 1, 1, 2 }):unsqueeze(1) end, "unsqueeze", "8")
  end)

  it("counts the writes to its storage, through any view", function()
    local x = matrix()
    local row, start = x[1], x:version()
    x:add(1)
    assert.equal(start, x:version())
    row:add_(1)
    x:set(2, 2, 0)
    assert.same({ start + 2, start + 2 }, { x:version(), row:version() })
  end)

  it("is equal only to itself, and can key a table", function()
    local a, b = T(1), T(1)
    assert.is_false(a == b)
    assert.same({ "a" }, { ({ [a] = "a" })[a], ({ [a] = "a" })[b] })
  end)

  it("is returned by in-place ops only", function()
    local x = matrix()
    assert.equal(x, x:add_(1))
    assert.equal(x, x:copy_(x * 2))
    for _, same in ipairs({ x:contiguous(), x:to("float32"), x:to("cpu"), x:squeeze(), x:flatten(1, 1), x:detach() }) do
      assert.not_equal(x, same)
      close(x, same)
    end
  end)

  it("has a shape but no values on meta", function()
    local y = matrix():to("meta"):matmul(moth.empty({ 3, 2 ^ 30 }, { device = "meta" }))
    assert.same({ { 2, 2 ^ 30 }, "meta" }, { y:shape(), y:device() })
    raises(function() y:sum():item() end, "item", "meta")
    raises(function() y:to("cpu") end, "to", "meta")
  end)
end)

describe("indexing", function()
  it("selects along the first dimension, from 1 or from the end", function()
    local x = matrix()
    close({ { 1, 2, 3 }, { 4, 5, 6 }, 6, 4, 3 }, { x[1], x[-1], x[2][3], x:get(-1, 1), x:get(1, -1) })
    assert.equal(7, T(7):get())
  end)

  it("includes both ends of a range, and counts from 1 in index tensors", function()
    close({ { 2, 3 }, { 5, 6 } }, matrix():slice(2, 2, 3))
    close({ 1, 2, 3 }, moth.range(1, 3))
    close({ { 3, 1 }, { 6, 4 } }, matrix():index({ false, ints({ -1, 1 }) }))
    close({ 3, 3 }, matrix():argmax(2))
  end)

  it("assigns numbers, tensors and lists", function()
    local x = moth.zeros({ 3, 2 })
    x[1], x[2], x[-1] = 1, T({ 2, 3 }), { 4, 5 }
    x:set(1, 2, 7)
    close({ { 1, 7 }, { 2, 3 }, { 4, 5 } }, x)
  end)

  it("reads overlapping memory before it writes", function()
    local x = T({ 1, 2, 3, 4 })
    if pcall(x.add_, x:slice(1, 2, 4), x:slice(1, 1, 3)) then
      close({ 1, 3, 5, 7 }, x)
    else
      close({ 1, 2, 3, 4 }, x)
    end
  end)

  it("shows get and set to modes", function()
    local log, x = {}, T({ 1, 2 })
    moth.with(helpers.spy("s", log), function() x:set(1, x:get(2)) end)
    assert.same({ "s:select", "s:item", "s:select", "s:fill_" }, log)
  end)
end)

describe("operators", function()
  it("take a number on either side", function()
    local x = T({ 2, 4 })
    close({ { 3, 5 }, { 3, 5 }, { 1, 3 }, { -1, -3 }, { 6, 12 } }, { x + 1, 1 + x, x - 1, 1 - x, 3 * x })
    close({ { 1, 2 }, { 1, 0.5 }, { 8, 64 }, { 9, 81 }, { -2, -4 } }, { x / 2, 2 / x, x ^ 3, 3 ^ x, -x })
    close({ { 1, 2 }, { 1, 3 } }, { -x % 3, 7 % x })
  end)

  for _, case in ipairs({
    { "T(1)", "float32" },
    { "T({ true })", "bool" },
    { "moth.full({ 1 }, 100)", "float32" },
    { "moth.where(x:gt(1), 1, 0)", "float32" },
    { "moth.add(1, 2)", "float32" },
    { "x:to('int8') * 2", "int8" },
    { "x:to('int8') * 0.5", "float32" },
    { "x:to('int64') / 2", "float32" },
    { "x:to('int64') * 2 ^ 53", "int64" },
    { "x:to('int64') * 2 ^ 54", "float32" },
    { "x:to('bool') + 1", "int64" },
    { "x:to('float16') * 1e10", "float16" },
    { "x:to('int64') + x:to('float16')", "float16" },
    { "x:to('uint8') + x:to('int32')", "int32" },
    { "x + x:to('float64')", "float64" },
  }) do
    it(
      "give " .. case[2] .. " for " .. case[1],
      function()
        assert.equal(
          case[2],
          assert(loadstring("local moth, T, x = ... return " .. case[1]))(moth, T, matrix()):dtype()
        )
      end
    )
  end

  it(
    "do not round a number beside a float64 tensor",
    function() assert.equal(0.1, (T(1, { dtype = "float64" }) * 0.1):item()) end
  )
end)

describe("arguments", function()
  it("come by position, by name, or both", function()
    local x = matrix()
    for _, sums in ipairs({
      x:sum(2, true),
      x:sum({ 2 }, true),
      x:sum(-1, { keepdim = true }),
      x:sum({ dim = 2, keepdim = true }),
      x:sum(2, true, {}),
      moth.sum({ x = x, dim = { 2 }, keepdim = true }),
      moth.ops.core.sum(x, 2, true, nil, nil, nil, nil),
    }) do
      close({ { 6 }, { 15 } }, sums)
    end
    close({ 7, 8 }, T({ 1, 2 }):add(2, { alpha = 3 }))
  end)

  it("take nil for a default, and a number for a list of one", function()
    close({ { 21 } }, matrix():sum(nil, true))
    close({ 1, 2 }, T({ 1, 5 }):clamp(nil, 2))
    assert.same({ { 3 }, {} }, { moth.zeros(3):shape(), moth.zeros({}):shape() })
  end)

  it("choose among overloads", function()
    local function described(t) return t:dtype() .. " " .. t:device() end
    assert.equal("float64 cpu", described(matrix():to("float64")))
    assert.equal("float32 meta", described(matrix():to("meta")))
    assert.equal("int32 meta", described(matrix():to("meta", "int32")))
    assert.equal("int32 meta", described(matrix():to({ device = "meta", dtype = "int32" })))
  end)

  it("may be long lists", function()
    local parts = {}
    for i = 1, 300 do
      parts[i] = T({ i })
    end
    close(moth.range(1, 300), moth.cat(parts))
  end)

  it("give several results as several values, and a list as a table", function()
    close({ { 3, 6 }, { 3, 3 } }, { matrix():max(2) })
    close({ { { 1, 2, 3 }, { 4, 5, 6 } } }, { matrix():unbind() })
  end)
end)

describe("an error", function()
  for _, case in ipairs({
    { "_ = x[0]", "select", "start at 1" },
    { "_ = x[3]", "select", "3", "range" },
    { "_ = x[1.5]", "select", "1.5" },
    { "_ = x[x]", "index", "int64" },
    { "_ = T(1)[1]", "select" },
    { "x[1] = nil", "nil" },
    { "x[1] = { 1, 2 }", "2", "3" },
    { "x:get(1)", "get", "2 dimensions" },
    { "x:get(1, 4)", "dimension 2", "4" },
    { "x:set()", "set", "2 dimensions" },
    { "x:size(0)", "size", "start at 1" },
    { "x:size(3)", "size", "3" },
    { "x.shape()", "shape", "tensor" },
    { "x:item()", "item", "2x3" },
    { "x:sum(0)", "sum", "start at 1" },
    { "x:sum(3)", "sum", "3" },
    { "x:sum({ 1, 1 })", "sum", "1" },
    { "x:sum('rows')", "sum", "name" },
    { "x:sum(1, 1)", "sum", "keepdim", "bool" },
    { "x:sum(1, { keepdims = true })", "sum", "keepdims" },
    { "x:sum(1, { dim = 2 })", "sum", "dim", "twice" },
    { "x:sum({ 1, keepdim = true })", "sum", "not a list" },
    { "x:add(1, 2)", "add", "too many" },
    { "x:add()", "add", "'b'", "missing" },
    { "_ = x + 'one'", "add", "'b'", "one" },
    { "_ = x + { 1, 2, 3 }", "add", "'b'", "table" },
    { "_ = x + T({ 1, 2 })", "add", "2x3" },
    { "_ = x + x:to('meta')", "add", "cpu", "meta" },
    { "_ = x < x", "lt" },
    { "_ = x >= x", "ge" },
    { "x:matmul(moth.ones({ 47, 5 }))", "matmul", "2x3", "47x5" },
    { "moth.linear(x, moth.ones({ 4, 5 }))", "linear", "2x3" },
    { "x:view({ 4, -1 })", "view", "4" },
    { "x:t():view({ 6 })", "view", "reshape" },
    { "x:to('float33')", "to", "float33" },
    { "x:index({ nil, x:argmax(1) })", "index", "false" },
    { "x:index_select(1, x:argmax(1) * 0)", "index_select", "start at 1" },
    { "x:to('int32'):add_(0.5)", "add_", "int32" },
    { "x[1]:add_(x)", "add_", "2x3" },
    { "T({ 16 }):expand({ 2 }):mul_(2)", "mul_" },
    { "moth.cat({})", "cat" },
    { "moth.cat({ x, 1 })", "cat", "number" },
    { "moth.cat({ x, false })", "cat", "tensors" },
    { "moth.zeros(2, 3)", "zeros", "too many" },
    { "moth.zeros({ 1.5 })", "zeros", "1.5" },
    { "moth.zeros({ 1 }, { dtype = 'float' })", "zeros", "float32" },
    { "moth.zeros({ 1 }, { device = 'tpu' })", "zeros", "tpu", "cpu" },
    { "T({ { 1, 2 }, { 3 } })", "tensor", "data[2]" },
    { "T({ 1, 'two' })", "tensor", "data[2]" },
    { "T({ 300 }, { dtype = 'uint8' })", "tensor", "300", "uint8" },
    { "T({ 0 / 0 }, { dtype = 'int32' })", "tensor", "int32" },
    { "local loop = {} loop[1] = loop T(loop)", "tensor", "deeper" },
  }) do
    it("blames the line and explains " .. case[1], function()
      local message = raises(function() run(case[1]) end, unpack(case, 2))
      assert.matches("^game%.lua:2: ", message)
    end)
  end

  it("blames the same line through modes, wrappers and autograd", function()
    local W = helpers.forwarding_wrapper("w")
    for _, x in ipairs({ matrix(), W:wrap(matrix()), matrix():requires_grad_(), W:wrap(matrix():requires_grad_()) }) do
      for _, code in ipairs({ "x:matmul(x)", "x:softmax(3)", "_ = x[3]" }) do
        assert.matches("^game%.lua:2: ", raises(function() run(code, x) end))
        assert.matches("^game%.lua:2: ", raises(function() moth.with(helpers.spy("s", {}), run, code, x) end))
      end
    end
  end)

  it("is the same in a hot loop", function()
    local code = "for i = 1, 300 do _ = x + (i < 300 and x or x:t()) end"
    assert.matches("^game%.lua:2: add: ", raises(function() run(code) end))
  end)
end)

describe("printing", function()
  for _, case in ipairs({
    { T(3), "tensor(3.)" },
    { T({ 1.5, -20 }), "tensor({  1.5000, -20.0000})" },
    { T({ 1e-6, 1 }), "tensor({1.0000e-06, 1.0000e+00})" },
    { T({ 0 / 0, -1 / 0, 1 }), "tensor({ nan, -inf,   1.})" },
    { T({ true, false }), "tensor({ true, false})" },
    { ints({ { 1, 20 }, { 3, 4 } }), "tensor({{ 1, 20},\n        { 3,  4}})" },
    { T({ 1 }, { dtype = "float64" }), 'tensor({1.}, dtype="float64")' },
    { T({ 1 }):requires_grad_(), "tensor({1.}, requires_grad=true)" },
    { moth.zeros({ 0, 3 }), "tensor(shape={0, 3})" },
    { moth.zeros({ 2 }, { device = "meta" }), 'tensor(shape={2}, device="meta")' },
    { moth.range(1, 2000):to("int64"), "tensor({   1,    2,    3, ..., 1998, 1999, 2000})" },
    { helpers.forwarding_wrapper("w"):wrap(T({ 1 }), { tag = "me" }), 'w(tensor({1.}), tag="me")' },
  }) do
    it("gives " .. case[2]:gsub("%s+", " "), function() assert.equal(case[2], tostring(case[1])) end)
  end

  it("keeps to 80 columns, and shortens a large matrix", function()
    for line in tostring(moth.range(1, 200)):gmatch("[^\n]+") do
      assert.is_true(#line <= 80, line)
    end
    assert.equal(6, select(2, tostring(moth.ones({ 100, 100 })):gsub("\n", "")))
  end)

  it("raises if a mode gives something else than a float for an element", function()
    for shown, element in pairs({ ['"one"'] = "one", ["true"] = true, ["1LL"] = require("ffi").new("int64_t", 1) }) do
      local odd = moth.mode({ name = "odd", ops = { totable = function() return { element } end } })
      helpers.raises(function() moth.with(odd, tostring, moth.ones({ 1 })) end, "print", "totable", shown)
    end
  end)
end)
