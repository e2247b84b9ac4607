-- Native programs: fused chains against the same ops one by one, and what a run accepts.
local ffi = require("ffi")
local moth = require("moth")
local native = require("moth.graph.native_graph")
local programs = require("spec.support.programs")

local T, value, describe_input = moth.tensor, programs.value, programs.describe_input

describe("a fused chain", function()
  it("gives the bits of its ops one by one, with any dtypes, strides, views and writes", function()
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or 60 do
      moth.scope(programs.check_random, seed, "cpu")
    end
  end)

  it("gives those bits where it runs several ops as one loop", function()
    local function sums(a, b, c)
      local shared = b - 0.3 * c
      return a + (b + c * 0.7) * 3, a - (0.1 * b + c), a + (b - c) * 0.3, a - 2 * (b - 7 * c), a + shared, a - shared
    end
    local function choices(a, b, c)
      local where, low = moth.where, a:lt(0.1)
      return where(low, -b, b), where(low, b * -0.8, b), where(low, -c, b), where(a:ge(c), 0.3 * b, b), where(low, c, 1)
    end
    local function step(a, b, c)
      b:add_((c - 0.1 * b) * 0.01)
      a:add_(b * 0.01)
      return b:copy_(moth.where(a:le(0), -b, b)), a
    end
    for _, dtype in ipairs({ "float32", "float64", "float16", "int32" }) do
      for _, fn in ipairs({ sums, choices, dtype ~= "int32" and step or nil }) do
        local inputs = moth.map(
          { moth.randn({ 1501, 3 }), moth.randn({ 1501, 3 }), moth.randn({ 3 }) },
          function(t) return (t * 4):to(dtype) end
        )
        local graph = moth.trace(fn, unpack(moth.map(inputs, moth.clone)))
        local got = { graph(unpack(moth.map(inputs, moth.clone))) }
        for i, expected in ipairs({ fn(unpack(inputs)) }) do
          assert.is_true(expected:equal(got[i]), dtype)
        end
      end
    end
  end)

  local function build(inputs, steps, outputs, constants)
    local described = {}
    for i, input in ipairs(inputs) do
      described[i] = describe_input(input)
    end
    return assert(native.program({ inputs = described, constants = constants, steps = steps, outputs = outputs }))
  end

  local function limited(bytes, program, ...)
    collectgarbage()
    collectgarbage()
    moth.configure({ max_bytes = moth.memory().bytes + bytes })
    local ok, ran = pcall(program.run, program, ...)
    moth.configure({ max_bytes = 0 })
    assert(ok and ran, ran)
  end

  it("keeps what it does not return out of memory, across a small step, and on fields of structs", function()
    local count = 50000
    local structs = ffi.new("float[?]", 8 * count)
    local layout = { dtype = "float32", byte_strides = { 32, 4 }, owner = structs }
    local x, v = moth.from_pointer(structs, { count, 3 }, layout), moth.from_pointer(structs + 3, { count, 3 }, layout)
    local g = T({ 1, 2, 3 })
    local program = build({ x, v, 0.5 }, {
      { op = "exp", args = { value(2) } },
      { op = "mul", args = { value(4), value(3) } },
      { op = "mul", args = { value(5), value(6) } },
      { op = "add_", args = { value(2), value(7) } },
      { op = "neg", args = { value(7) } },
      { op = "add_", args = { value(1), value(9) } },
    }, {}, { g })
    limited(count * 4, program, x, v, 0.5)
    local last = 8 * (count - 1)
    assert.same(
      { -0.5, -1.5, 0.5, 1.5, 0 },
      { structs[last], structs[last + 2], structs[last + 3], structs[last + 5], structs[last + 6] }
    )
    assert.same({ 1, 1 }, { x:version(), v:version() })
  end)

  it("gives the same bits on any number of threads, and asks the host for nothing once warm", function()
    local x = moth.randn({ 70001, 3 })
    local program = build(
      { x },
      { { op = "sin", args = { value(1) } }, { op = "mul", args = { value(2), value(1) } } },
      { value(3) }
    )
    for threads = 3, 1, -2 do
      moth.configure({ threads = threads })
      assert.is_true(select(2, program:run(x)):equal(x:sin() * x))
    end
    local function frame() program:run(x) end
    moth.scope(frame)
    local before = moth.memory().allocations
    moth.scope(frame)
    assert.equal(before, moth.memory().allocations)
    moth.configure({ threads = 0 })
  end)

  it("gives the same bits where it makes one loop of several ops", function()
    local three, mul = require("spec.support.helpers").int64(3), moth.mul
    local function plain(a, b)
      local below = a:lt(b)
      return moth.where(below, -a, b),
        moth.where(below, b * three, a),
        moth.where(a:isnan(), mul(three, a), b),
        a * three + b,
        a - mul(three, b),
        mul(three, a) - b
    end
    for _, dtype in ipairs({ "int8", "int32", "int64", "float16", "float32", "float64" }) do
      local a, b = (moth.randn({ 3001 }) * 40):to(dtype), (moth.randn({ 3001 }) * 40):to(dtype)
      local compiled = moth.compile(plain)
      compiled(a, b)
      local wanted = { plain(a, b) }
      for i, got in ipairs({ compiled(a, b) }) do
        assert(got:equal(wanted[i]), dtype .. " " .. i)
      end
    end
  end)

  it("makes the writes that come before a step that fails", function()
    local x = moth.zeros({ 5000 }, { dtype = "int32" })
    local steps = { { op = "add_", args = { value(1), 1 } }, { op = "remainder", args = { value(1), 0 } } }
    local program = build({ x }, steps, { value(3) })
    assert.error_matches(function() program:run(x) end, "remainder: integer division by zero")
    assert.equal(5000, x:sum():item())
  end)

  it("gives way to a kernel that a script has added", function()
    local x, lib = moth.ones({ 5000 }), moth.library("core", { fragment = true })
    local program = build(
      { x },
      { { op = "add", args = { value(1), 1 } }, { op = "neg", args = { value(2) } } },
      { value(3) }
    )
    lib:impl("neg", "cpu", function(a) return a * 10 end)
    local _, result = program:run(x)
    lib:close()
    assert.equal(20, result:get(1))
  end)
end)

describe("a program", function()
  local x, w, program
  before_each(function()
    x, w = T({ 1, 2 }), T({ 3, 4 })
    program = assert(native.program({
      inputs = { describe_input(x), { number = true } },
      constants = { w },
      steps = {
        { op = "cat", args = { { value(1), value(3) } } },
        { op = "mul", args = { value(4), value(2) } },
        { op = "sum", args = { value(5) } },
        { op = "item", args = { value(6) } },
      },
      outputs = { value(5), value(5), value(1), value(3), value(7), "text" },
    }))
  end)

  it("returns fresh results, and its inputs and constants themselves", function()
    local ran, first, again, input, constant, total, text = program:run(x, 2)
    program:run(x, 3)
    assert.same({ true, { 2, 4, 6, 8 }, 20, "text" }, { ran, first:totable(), total, text })
    assert.is_true(first == again and input == x and constant == w)
  end)

  it("declines other inputs, gradients, modes and a resized constant", function()
    local freed = x:clone()
    freed:free()
    for _, other in ipairs({ T({ 1 }), x:to("float64"), x:to("meta"), freed, x:clone():requires_grad_(), 1, {} }) do
      assert.is_false(program:run(other, 1))
    end
    assert.is_false(program:run(x) or program:run(x, x) or program:run(x, 1, 1))
    assert.is_false(moth.with(moth.mode({ name = "any" }), program.run, program, x, 1))
    assert.is_true((moth.no_grad(program.run, program, x:clone():requires_grad_(), 1)))
    w:resize_({ 3 })
    assert.is_false(program:run(x, 1))
  end)

  it("outlives a freed constant, raises for revoked memory, and declines once it is freed itself", function()
    w:free()
    assert.same({ 1, 2, 3, 4 }, select(2, program:run(x, 1)):totable())
    local memory = ffi.new("float[2]")
    local borrowed = moth.from_pointer(memory, { 2 }, { dtype = "float32", owner = memory })
    borrowed:revoke()
    assert.error_matches(function() program:run(borrowed, 1) end, "revoked")
    program:free()
    assert.is_false(program:run(x, 1))
    assert.error_matches(function() program:save("unwritten.mothgraph") end, "the graph was freed")
  end)

  it("refuses an op that takes a script's value, and a value that is used too soon", function()
    local none, why = native.program({ steps = { { op = "tensor", args = { { 1 } } } } })
    assert.same({ nil, "tensor cannot be a step of a graph: it takes or returns a script's own value" }, { none, why })
    local early = { steps = { { op = "neg", args = { value(1) } } } }
    assert.error_matches(function() native.program(early) end, "value 1 is used where there are only 0")
  end)
end)
