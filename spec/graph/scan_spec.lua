local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, saved_and_loaded, T = helpers.close, helpers.raises, helpers.saved_and_loaded, moth.tensor

local DOUBLE = { dtype = "float64" }

local function randn(...) return moth.randn({ ... }, DOUBLE) end

--- What `moth.scan` must equal.
local function unrolled(fn, carry, xs)
  local rows = {}
  for i = 1, tonumber(xs) or moth.tree.flatten(xs)[1]:size(1) do
    carry, rows[i] = fn(carry, not tonumber(xs) and moth.map(xs, function(x) return x[i] end) or nil)
  end
  return carry, rows[1] and moth.tree.map(function(...) return moth.stack({ ... }) end, unpack(rows))
end

--- Asserts that `scenario(scan)` gives with `moth.scan` what it gives with a Lua loop, also once the loop is cached.
local function as_unrolled(scenario, tolerance)
  moth.seed(1)
  local expected = { scenario(unrolled) }
  assert.is_not_nil(moth.tree.flatten(expected)[1])
  for _ = 1, 2 do
    moth.seed(1)
    close(expected, { scenario(moth.scan) }, tolerance or 1e-9)
  end
end

--- A recurrent cell with a table for its carry, its xs and its outputs. It returns a loss.
local function cell(scan, w, h, xs)
  local last, outputs = scan(function(state, x)
    local next_h = (state.h:linear(w) + x.drive * x.gain):tanh()
    return { h = next_h, steps = state.steps + 1 }, { energy = next_h:square():sum(), { state.h } }
  end, { h = h, steps = helpers.ints({ 0 }) }, { drive = xs, gain = xs:sum(-1):cos() })
  return last.h:sum() * last.steps:sum() + outputs.energy:sin():sum() + outputs[1][1]:mean()
end

local function cell_inputs() return { randn(3, 3), randn(3), randn(5, 3) } end

local function loss_by(scan)
  return function(inputs) return cell(scan, unpack(inputs)) end
end

describe("scan", function()
  it("gives the last carry and the stacked outputs", function()
    local last, all = moth.scan(function(s, x) return s * 2 + x, s end, T(1), T({ 1, 2, 3 }))
    assert.same({ 19, { 1, 3, 8 } }, { last:item(), all:totable() })
    as_unrolled(function(scan) return cell(scan, unpack(cell_inputs())) end)
  end)

  it("takes a count, and needs neither a carry nor an output", function()
    local last, none = moth.scan(function(c, x) return c * 2, x end, T(1), helpers.int64(10))
    assert.equal(1024, last:item())
    assert.is_nil(none)
    local carry, doubled = moth.scan(function(_, x) return nil, x * 2 end, nil, T({ 1, 2 }))
    assert.is_nil(carry)
    close({ 2, 4 }, doubled)
    assert.equal("fixed", moth.scan(function(c) return { v = -c.v, c[1] } end, { v = T(1), "fixed" }, 3)[1])
  end)

  it("takes no step, or one", function()
    local function step(c, x) return c + x, c:expand({ 3 }):to("int32") end
    local last, outputs = moth.scan(step, T(5), moth.zeros({ 0 }))
    assert.same({ 5, { 0, 3 }, "int32" }, { last:item(), outputs:shape(), outputs:dtype() })
    close({ 7, { { 5, 5, 5 } } }, { moth.scan(step, T(5), T({ 2 })) })
    close(1, moth.grad(function(c) return (moth.scan(step, c, moth.zeros({ 0 }))) end)(T(5)))
  end)

  it("runs the Lua twice, however many steps there are", function()
    local runs = 0
    local function step(c)
      runs = runs + 1
      return c + 1
    end
    for _, scan in ipairs({ moth.scan, moth.compile(moth.scan) }) do
      assert.equal(1000, scan(step, T(0), 1000):item())
    end
    close(1, moth.grad(function(c) return (moth.scan(step, c, 1000)) end)(T(0)))
    assert.equal(1000, moth.with(helpers.spy("spy", {}), moth.scan, step, T(0), 1000):item())
    assert.equal(8, runs)
  end)

  it("follows captured numbers and tensors from call to call", function()
    local k, w
    local function run()
      return (moth.scan(function(c) return c * k + w + T({ k }) end, T({ 1 }), 2))
    end
    for _, each in ipairs({ { 1, 0, 3 }, { 2, 0, 10 }, { 2, 1, 13 }, { 1, 0, 3 } }) do
      k, w = each[1], T({ each[2] })
      close({ each[3] }, run())
    end
  end)

  it("swaps carries, passes inputs on, and gives tensors of its own", function()
    local a, b, w, xs = T({ 1 }), T({ 2 }), T({ 3 }), T({ { 4 }, { 5 }, { 6 } })
    local last, outputs = moth.scan(function(c, x) return { c[2], c[1], w, x }, { x, w, c[1] } end, { a, b, a, a }, xs)
    close({ { 2 }, { 1 }, { 3 }, { 6 } }, last)
    close({ xs, { { 3 }, { 3 }, { 3 } }, { { 1 }, { 2 }, { 1 } } }, outputs)
    moth.map({ last, outputs }, moth.zero_)
    close({ { 1 }, { 2 }, { 3 }, { { 4 }, { 5 }, { 6 } } }, { a, b, w, xs })
  end)

  it("takes any strides, host memory, and writes to the function's own tensors", function()
    as_unrolled(function(scan)
      local memory = ffi.new("double[4]", 1, 2, 3, 4)
      local w = moth.from_pointer(memory, { 2, 2 }, { dtype = "float64", owner = memory })
      return scan(function(c, x)
        local next_c = moth.zeros({ 2, 2 }, DOUBLE)
        next_c[1], next_c[2] = c:t()[1] * 0.5, x
        return next_c:mul_(w):t(), c:clone():add_(1)
      end, randn(2):expand({ 2, 2 }), randn(2, 6):t():slice(1, 1, -1, 2))
    end)
  end)

  it("draws anew at each step, what a loop would draw", function()
    as_unrolled(function(scan)
      local own = moth.generator(7)
      local last, draws = scan(function(c)
        local noise = randn(3) + moth.rand({ 3 }, { generator = own })
        return (c + noise):dropout(0.3), noise
      end, randn(3), 6)
      assert.is_false(draws[1]:equal(draws[2]))
      return last, draws, moth.rand({ 2 })
    end)
  end)

  it("nests, to any depth", function()
    as_unrolled(function(scan)
      local function nested(depth, w, c)
        if depth == 0 then return (c * w):sin() end
        local last, all = scan(function(s) return nested(depth - 1, w, s), s end, c, 2)
        return last + all:mean()
      end
      local w, c = randn(), randn()
      return nested(2, w, c), nested(6, w, c), moth.grad(function(v) return nested(3, v, c) end)(w)
    end)
  end)

  it("runs modules, transforms, compiled functions, graphs and a library's ops in its function", function()
    local lib = moth.library("scanning")
    finally(function() lib:close() end)
    lib:def("twice(Tensor x) -> Tensor")
    lib:impl("twice", "cpu", function(x) return x * 2 end)
    lib:impl("twice", "meta", function(x) return x:empty_like() end)
    lib:derivative("twice", { x = function(grad) return grad * 2 end })
    as_unrolled(function(scan)
      local layer = moth.nn.Linear(3, 3):to("float64")
      local force = moth.vmap(moth.grad(function(p) return p:cos():prod() end))
      local graph, squash = moth.trace(moth.sin, randn(2, 3)), moth.compile(moth.tanh)
      local function step(p) return squash(moth.ops.scanning.twice(graph(layer(p) - 0.1 * force(p)))) end
      local last = scan(step, randn(2, 3), 4)
      last:sum():backward()
      return last, layer.weight.grad
    end)
  end)

  it("frees what it makes, in a scope and without one", function()
    local inputs = cell_inputs()
    local function run() return moth.grad(loss_by(moth.scan))(inputs)[1]:sum():item() end
    local function held()
      collectgarbage()
      collectgarbage()
      return moth.memory().tensors
    end
    local expected = moth.scope(run)
    local before = held()
    assert.same({ expected, expected }, { moth.scope(run), run() })
    assert.equal(before, held())
  end)

  it("holds one step's memory at a time", function()
    local code = [[
      local moth = require("moth")
      moth.configure({ max_bytes = 2e6 })
      print(moth.scan(function(c) return c:flip(1):neg() end, moth.ones({ 10000 }), 500):sum():item())
    ]]
    assert.same({ "10000\n", 0 }, { helpers.launch({ "-e", code }) })
  end)
end)

describe("a scan that follows its last recording", function()
  --- Runs one function on each case, twice over, so that each call has that of another case to follow.
  local function in_turn(cases, step)
    for i = 0, 2 * #cases - 1 do
      local case = cases[i % #cases + 1]
      as_unrolled(function(scan)
        local function run(start)
          return scan(function(c) return step(c, case) end, start, 3):sum()
        end
        local start = case.start or T({ 0.5, 2, -1 }, DOUBLE)
        return run(start), moth.grad(run)(start)
      end, 1e-5)
    end
  end

  it("sees other numbers and lists", function()
    in_turn({ { 2 }, { 3 } }, function(c, case) return (c:sin() * case[1]):cos() end)
    in_turn({ { 1, -1 }, { -1, 1 }, { 0, 0 } }, function(c, case) return c:pad({ case[1], case[2] }) + c end)
  end)

  it("sees a list that has changed in place", function()
    local widths = {}
    in_turn({ { 1 }, { -1 } }, function(c, case)
      widths[1], widths[2] = case[1], -case[1]
      return c:pad(widths) + c
    end)
  end)

  it("sees other shapes and dtypes of its carry and of captured tensors", function()
    local cases = { { T(2) }, { T({ 1, 2, 3 }) }, { helpers.ints({ 3, 2, 1 }) }, { T(3), start = T({ 1, 2 }) } }
    in_turn(cases, function(c, case) return (c * case[1]):sin() + case[1]:sum() end)
  end)

  it("sees one captured tensor in place of two", function()
    local a, b = randn(3), randn(3)
    in_turn({ { a, b }, { a, a }, { b, a } }, function(c, case) return c * case[1] + case[2] end)
  end)

  it("sees more ops, fewer, other operands, other results and no_grad", function()
    in_turn({ { 1 }, { 2 }, { 3 }, { 4 }, { 5 }, { 6 } }, function(c, case)
      local sine = case[1] == 6 and moth.no_grad(moth.sin, c) or c:sin()
      if case[1] == 1 then return sine end
      local product = sine * (case[1] == 2 and sine or c)
      return case[1] == 3 and sine or case[1] == 4 and product:tanh() or product
    end)
  end)

  it("follows views, writes and ops with several results", function()
    in_turn({ { 1 }, { 2 } }, function(c, case)
      local own, parts = c:clone(), c:unbind(1)
      own:slice(1, 2):mul_(parts[1])
      return own:sort():sin() * case[1]
    end)
  end)

  it("still raises for what the function must not do", function()
    local runs, buffers, fault = 0, { T(1), T(2) }, nil
    local function run()
      runs = 0
      return moth.scan(function(c)
        runs = runs + 1
        local first = c:slice(1, 1, 1)
        if fault == "write" then first:zero_() end
        local sum = c + buffers[fault == "tensor" and runs or 1]
        return fault == "op" and runs == 1 and sum or sum + first
      end, T({ 1, 2 }), 2)
    end
    for name, text in pairs({ write = "its carry", tensor = "other numbers or tensors", op = "in place of nothing" }) do
      fault = nil
      close({ 7, 8 }, run())
      fault = name
      raises(run, text)
    end
  end)
end)

describe("a scan's derivative", function()
  local function springs(scan, k, start)
    local last = scan(function(state)
      local pull = (state.x:slice(1, 2) - state.x:slice(1, 1, -2)):sin() * k
      local v = state.v + (pull:pad({ 0, 1 }) - pull:pad({ 1, 0 })) * 0.1
      return { x = state.x + v * 0.1, v = v }
    end, { x = start, v = start:cos() }, 5)
    return last.x:square():sum()
  end

  it("stacks only the carries that its rules read, and neither copies nor writes", function()
    local start = randn(8)
    local graph = moth.trace(moth.grad(function(k) return springs(moth.scan, k, start) end), randn())
    local text = tostring(graph:optimize())
    assert.equal(1, select(2, text:gsub("float64%[5,8%]", "")), text)
    assert.is_nil(text:find("clone") or text:find("add_") or text:find(" to%("), text)
  end)

  it("raises if a library's rule arrives that may read a carry which was not stacked", function()
    local k, library = randn():requires_grad_(), moth.library("core", { fragment = true })
    finally(function() library:close() end)
    local loss = moth.scan(function(c) return c + k:sinh() end, randn(), 3)
    library:derivative("sinh", { x = function(grad, _, x) return grad * x:cosh() end })
    raises(function() loss:backward() end, "scan: the rules that differentiate it have changed")
  end)

  it("is right to any order if a carry is not stacked", function()
    as_unrolled(function(scan)
      local function loss(p) return springs(scan, p[1], p) end
      local p = randn(6)
      local function steepness(q) return moth.grad(loss)(q):square():sum() end
      local _, moved = moth.jvp(moth.grad(loss), { p }, { p:sin() })
      return moth.grad(loss)(p), moth.grad(steepness)(p), moved, moth.vmap(moth.grad(loss))(randn(2, 6))
    end)
  end)

  it("is right under grad, for the carry, the xs and captured tensors", function()
    as_unrolled(function(scan) return moth.grad(loss_by(scan))(cell_inputs()) end)
  end)

  it("is right under backward, for any of them", function()
    for chosen = 1, 7 do
      as_unrolled(function(scan)
        local inputs = cell_inputs()
        for i, t in ipairs(inputs) do
          t:requires_grad_(bit.band(chosen, 2 ^ (i - 1)) > 0)
        end
        cell(scan, unpack(inputs)):backward()
        return { w = inputs[1].grad, h = inputs[2].grad, xs = inputs[3].grad }
      end)
    end
  end)

  it("is right under jvp, vmap and their compositions", function()
    as_unrolled(function(scan)
      local loss, inputs, directions = loss_by(scan), cell_inputs(), cell_inputs()
      local batch = moth.tree.map(function(a, b) return moth.stack({ a, b }) end, inputs, directions)
      local function of_h(h) return loss({ inputs[1], h, inputs[3] }) end
      return { moth.jvp(loss, { inputs }, { directions }) },
        { moth.jvp(moth.grad(loss), { inputs }, { directions }) },
        moth.vmap(loss)(batch),
        moth.vmap(function(w) return loss({ w, inputs[2], inputs[3] }) end)(batch[1]),
        moth.vmap(function(xs) return loss({ inputs[1], inputs[2], xs }) end)(batch[3]),
        moth.vmap(moth.grad(loss))(batch),
        moth.grad(function(all) return moth.vmap(loss)(all):square():sum() end)(batch),
        moth.grad(function(h) return moth.grad(of_h)(h):square():sum() end)(inputs[2]),
        moth.grad(function(h) return (select(2, moth.jvp(of_h, { h }, { h }))) end)(inputs[2]),
        moth.hessian(of_h)(inputs[2]),
        moth.jacfwd(moth.jacfwd(of_h))(inputs[2])
    end)
  end)

  it("uses the draws of the forward pass", function()
    as_unrolled(function(scan)
      local function loss(w)
        local function inner(c) return (c * w + randn(4) * c):sin():dropout(0.25) end
        return scan(function(c) return scan(inner, c, 2) * moth.rand({ 4 }, DOUBLE) end, w, 3):sum()
      end
      local w = randn(4)
      return moth.grad(loss)(w), { moth.jvp(loss, { w }, { w }) }, moth.rand({ 1 })
    end)
  end)

  it("draws for each example under vmap", function()
    local sums = moth.vmap(function(c)
      return (moth.scan(function(s) return s + moth.rand({}) end, c, 3))
    end)
    local all = sums(moth.zeros({ 2 }))
    assert.are_not.equal(all:get(1), all:get(2))
  end)

  it("keeps no_grad and detach, and gives an unused infinite slope no say", function()
    as_unrolled(function(scan)
      return moth.grad(function(c)
        local last = scan(function(s)
          local fixed = moth.no_grad(moth.mul, s[1], 3)
          return { s[1] * fixed + s[1]:detach(), (s[1] * 0):sqrt() }, (s[1] * 0):sqrt()
        end, { c, c }, 3)
        return last[1]
      end)(randn())
    end)
    local w = T(2):requires_grad_()
    assert.is_false(moth.no_grad(moth.scan, function(c) return c * w end, T(1), 2):requires_grad())
  end)

  it("follows writes through views, before the scan and in it", function()
    as_unrolled(function(scan)
      return moth.grad(function(w)
        local start = moth.zeros({ 2 }, DOUBLE)
        start[1] = w
        return scan(function(c)
          local next_c = c:clone()
          next_c[2] = c[1] * c[2] + w
          next_c:slice(1, 1, 1):mul_(w)
          return next_c
        end, start, 3):sum()
      end)(randn())
    end)
  end)

  it("is right if the function overwrites what a rule needs", function()
    as_unrolled(function(scan)
      local function step(c)
        local y = c:sin()
        return y:square() + y:mul_(c):exp_():mul_(0.1)
      end
      local function last(c) return (scan(step, c, 3)) end
      local c = randn()
      return moth.grad(last)(c), moth.jvp(last, { c }, { c })
    end)
  end)

  it("survives a write to a result, and raises after a write to what it needs", function()
    local w = T(2):requires_grad_()
    local last, all = moth.scan(function(c) return c * w, c:square() end, T(1), 3)
    local total = last:mul_(2) + all:mul_(2):sum()
    total:backward()
    close(2 * 12 + 2 * (4 + 32), w.grad)
    local k = T(3)
    last = moth.scan(function(c) return c * k end, w, 3)
    k:add_(1)
    raises(function() last:backward() end, "scan")
  end)

  it("sums a 16-bit tensor's gradient in float32", function()
    local function total(w)
      return (moth.scan(function(c) return c + w:to("float32") end, T(0), 1024))
    end
    assert.equal(1024, moth.grad(total)(T(1, { dtype = "bfloat16" })):item())
  end)

  it("works under checkpoint", function()
    as_unrolled(function(scan)
      local inputs = moth.map(cell_inputs(), function(t) return t:requires_grad_() end)
      moth.checkpoint(loss_by(scan), inputs):backward()
      return inputs[1].grad, inputs[2].grad, inputs[3].grad
    end)
  end)

  it("is a native scan too", function()
    local scans = {}
    local graph = moth.trace(moth.grad(loss_by(moth.scan)), { randn(3, 3), randn(3), randn(500, 3) })
    for _, node in ipairs(graph.nodes) do
      scans[#scans + 1] = node.op.name == "scan" and node or nil
    end
    assert.equal(2, #scans)
    assert.is_true(#graph.nodes < 60)
    assert.matches("reverse = true", tostring(graph))
  end)
end)

describe("a scan", function()
  it("shows a mode each op of each step, and obeys it", function()
    local log = {}
    local last = moth.with(helpers.spy("s", log), moth.scan, function(c) return c:neg() end, T(1), 5)
    assert.same({ -1, "s:neg s:neg s:neg s:neg s:neg" }, { last:item(), table.concat(log, " ") })
    local doubling = moth.mode({ name = "doubling", ops = { tanh = function(_, call) return call:forward() * 2 end } })
    as_unrolled(function(scan) return moth.with(doubling, moth.grad(loss_by(scan)), cell_inputs()) end)
    as_unrolled(function(scan)
      local w = moth.randn({ 3, 3 })
      local function step(c) return c:linear(w):to("float32"), c:linear(w) end
      local last_c, outputs = moth.with(require("moth.modes.autocast")(), scan, step, moth.randn({ 3 }), 4)
      return last_c, outputs, outputs:dtype()
    end)
  end)

  it("takes wrapper tensors, also captured ones", function()
    local Wrapper, lazy = helpers.forwarding_wrapper("scanned"), require("moth.wrappers.lazy")
    local w = Wrapper:wrap(T(2))
    close(8, moth.scan(function(c) return c * 2 end, Wrapper:wrap(T(1)), 3))
    close(8, moth.scan(function(c) return c * w end, T(1), 3))
    close(8, moth.scan(function(c) return c * 2 end, lazy:wrap(T(1)), 3))
    assert.is_true(Wrapper.calls >= 6)
    local Rounded = moth.wrapper({
      name = "rounded",
      ops = { linear = function(self, call) return self:unwrap(call):forward():round() end },
    })
    local weight = Rounded:wrap(T({ { 1.4 } }))
    close({ 1 }, moth.scan(function(c) return c:linear(weight) end, T({ 1 }), 3))
  end)

  it("runs inside compile, on tensors whose ops are deferred", function()
    local function simulate(scan, x, xs)
      local w, start, pushes = x:sin() * 0.5, x * 2 + 1, xs:cos() + 1
      local last, outputs = scan(function(c, push) return (c * w + push):tanh(), push end, start, pushes)
      return last * 2 + w, outputs + 1
    end
    local function slope(scan, x, xs)
      return moth.grad(function(v) return simulate(scan, v, xs):sum() end)(x)
    end
    for _, fn in ipairs({ simulate, slope }) do
      local compiled = moth.compile(fn)
      for _ = 1, 8 do
        local x, xs = randn(5000), randn(3, 5000)
        close({ fn(unrolled, x, xs) }, { compiled(moth.scan, x, xs) }, 1e-9)
      end
    end
  end)

  it("is a node of a trace, with number inputs, and can be saved", function()
    local w = randn(3, 3)
    local function by(scan)
      return function(h, xs, dt)
        local function step(c, x) return c + (c:linear(w) + x + T({ 1, dt, 2 }, DOUBLE)):tanh() * (dt / 2), c end
        local slope = moth.grad(function(v) return scan(step, v, xs):sum() end)(h)
        return slope, scan(step, h, xs)
      end
    end
    local graph = moth.trace(by(moth.scan), randn(3), randn(4, 3), 0.5)
    local inputs = { randn(3), randn(4, 3), 0.1 }
    local expected = { by(unrolled)(unpack(inputs)) }
    local function slope_of(fn)
      return moth.grad(function(h) return select(3, fn(h, inputs[2], 0.1)):sum() end)(inputs[1])
    end
    for _, each in ipairs({ graph, graph:optimize(), graph:rewrite(function() end), saved_and_loaded(graph) }) do
      close(expected, { each(unpack(inputs)) }, 1e-9)
      close(expected, { moth.with(helpers.spy("spy", {}), each, unpack(inputs)) }, 1e-9)
      close(expected, { moth.trace(each, randn(3), randn(4, 3), 2)(unpack(inputs)) }, 1e-9)
      close(slope_of(by(unrolled)), slope_of(each), 1e-9)
    end
  end)

  it("prints its body", function()
    local graph = moth.trace(function(c, xs)
      return moth.scan(function(s, x) return s + x, s end, c, xs)
    end, T(0), T({ 1, 2 }))
    local lines = {
      "graph(%1: float32[], %2: float32[2])",
      "%3: float32[], %4: float32[2] = scan(2, {%1, %2}, carries = 1, xs = 1)",
      "  graph(%1: float32[], %2: float32[])",
      "    %3: float32[] = add(%1, %2)",
      "    return %3, %1",
      "return %3, %4",
    }
    assert.equal(table.concat(lines, "\n  "), tostring(graph))
    assert.matches("scan", graph:to_dot())
  end)

  it("takes a dynamic number of steps, and dynamic sizes in its function", function()
    local function by(scan)
      local function run(h, xs)
        local last, all = scan(function(c, x) return (c + x / x:size(1)):sin(), c:mean() end, h, xs)
        return last:sum() + all:square():mean()
      end
      return function(h, xs)
        return run(h, xs), moth.grad(function(both) return run(both[1], both[2]) end)({ h, xs })
      end
    end
    local h, xs = moth.dynamic(randn(3), { "agents" }), moth.dynamic(randn(4, 3), { "steps", "agents" })
    local graph = moth.trace(by(moth.scan), h, xs)
    for _, each in ipairs({ graph, saved_and_loaded(graph) }) do
      for _, sizes in ipairs({ { 4, 3 }, { 1, 1 }, { 9, 2 } }) do
        h, xs = randn(sizes[2]), randn(unpack(sizes))
        close({ by(unrolled)(h, xs) }, { each(h, xs) }, 1e-9)
        close({ by(unrolled)(h, xs) }, { moth.with(helpers.spy("spy", {}), each, h, xs) }, 1e-9)
      end
    end
  end)

  it("takes no step in a graph for a dynamic size of 0, unless it has outputs to stack", function()
    local steps = moth.dynamic(moth.ones({ 4 }), { "steps" })
    local function run(xs)
      return moth.scan(function(s, x) return s + x, s end, T(7), xs)
    end
    close(7, moth.trace(function(xs) return (moth.scan(moth.add, T(7), xs)) end, steps)(moth.ones({ 0 })))
    raises(function() moth.trace(run, steps)(moth.ones({ 0 })) end, "scan: a graph needs at least one step")
  end)

  it("takes a dynamic size as its count, but no number input", function()
    local function doubled(c, n)
      return (moth.scan(function(s) return s * 2 end, c, n))
    end
    local graph = moth.trace(function(x) return doubled(x, x:size(1) - 1) end, moth.dynamic(moth.ones({ 3 }), { "n" }))
    close({ { 1 }, { 8, 8, 8, 8 } }, { graph(moth.ones({ 1 })), graph(moth.ones({ 4 })) })
    raises(function() graph(moth.ones({ 0 })) end, "scan: the count cannot be negative, got -1")
    raises(function() moth.trace(doubled, T(1), 3) end, "scan: a number input cannot be the count")
  end)

  it("runs on meta", function()
    local last, all = moth.scan(function(c) return c + 1, c end, moth.zeros({ 2 }, { device = "meta" }), 3)
    assert.same({ "meta", { 3, 2 } }, { last:device(), all:shape() })
  end)
end)

describe("scan raises", function()
  local function refuses(step, ...)
    raises(function() moth.scan(step, T({ 1, 2 }), 4) end, "scan_spec.lua", ...)
    raises(function() moth.with(helpers.spy("spy", {}), moth.scan, step, T({ 1, 2 }), 4) end, "scan_spec.lua", ...)
  end

  it("if the second run differs from the first", function()
    local runs, buffers = 0, { T(1), T(2) }
    local function is_odd()
      runs = runs + 1
      return runs % 2 == 1
    end
    refuses(function(c) return c + (is_odd() and 1 or 2) end, "add got other numbers or tensors")
    refuses(function(c) return c + T(is_odd() and 1 or 2) end, "got other numbers or tensors")
    refuses(function(c) return c + buffers[is_odd() and 1 or 2] end, "add got other numbers or tensors")
    refuses(function(c) return is_odd() and c:sin() or c:cos() end, "it called cos in place of sin")
    refuses(function(c) return is_odd() and c:sin() or c end, "it left out sin")
    refuses(function(c) return is_odd() and c or c:sin() end, "it called sin in place of nothing")
    refuses(function(c) return c, buffers[is_odd() and 1 or 2] end, "it returned other tensors")
    refuses(function(c) return c, { [is_odd() and "a" or "b"] = c } end, "its output changed its keys")
  end)

  it("for state that the function keeps outside its carry", function()
    local total, counter = T(0), T(0)
    raises(function()
      moth.scan(function(c)
        total = total + 1
        return c + total
      end, T(0), 4)
    end, "scan", "carry")
    refuses(function(c) return c + counter:add_(1) end, "cannot write to a tensor that it has captured")
    refuses(function(c) return c:add_(1) end, "cannot write to its carry")
    refuses(function(c) return c, c[1]:zero_() end, "cannot write to its carry")
    raises(function()
      moth.scan(function(c, x) return c + x:neg_() end, T(0), T({ 1 }))
    end, "cannot write to its x")
    assert.equal(0, counter:item())
  end)

  it("for each way of reading", function()
    local captured = T({ 1 })
    for _, read in ipairs({ moth.totable, moth.nonzero, tostring, captured.data }) do
      refuses(function(c) return c, read(c) end, "cannot read a tensor's elements inside scan")
    end
    refuses(function(c) return c * captured:item() end, "item: cannot read")
    refuses(function(c) return c:index({ c:gt(0) }) end, "index: cannot read")
  end)

  it("for what a later step would not do", function()
    refuses(function(c) return c, moth.seed(1) end, "seeds a generator")
    refuses(function(c) return c:clone():resize_({ 2 }) end, "cannot change a shape")
    local w = T(1):requires_grad_()
    raises(function()
      moth.scan(function(c)
        (c * w):backward()
        return c
      end, T(1), 2)
    end, "use moth.grad")
  end)

  it("for a carry that changes, and an output that is no tensor", function()
    refuses(function(c) return c:sum() end, "the carry must stay float32[2], but the function returned float32[]")
    refuses(function(c) return c:to("float64") end, "returned float64[2]")
    refuses(function() end, "the new carry must be a tensor")
    refuses(function(c) return c, { loss = 1 } end, 'the output["loss"] must be a tensor, got 1')
    raises(function()
      moth.scan(function(c) return { a = c.a } end, { a = T(1), b = T(1) }, 2)
    end, "the new carry")
    raises(function()
      moth.scan(function(c) return c + 1 end, 0, 2)
    end, "the new carry", "no tensor")
  end)

  it("for bad arguments", function()
    local function same(c) return c end
    raises(function() moth.scan(nil, T(1), 1) end, "scan: the first argument must be a function")
    for _, bad in ipairs({ -1, 1.5, "3", {}, false }) do
      raises(function() moth.scan(same, T(1), bad) end, "scan: the third argument must be a count")
    end
    raises(function() moth.scan(same, T(1), { a = T(1) }) end, 'xs["a"] is 0-d')
    raises(function() moth.scan(same, T(1), { T({ 1 }), T({ 1, 2 }) }) end, "xs[1] has 1 and xs[2] has 2")
    raises(function() moth.scan(same, T(1), { T({ 1 }), { 1, 2 } }) end, "xs[2][1]")
    local freed = T(1)
    freed:free()
    raises(function() moth.scan(same, freed, 1) end, "freed")
  end)

  it("an op's error, from the rehearsal or from a step, and then works on", function()
    refuses(function(c) return c:matmul(moth.ones({ 3, 3 })) end, "matmul")
    local function pick(c, i) return c + T({ 1, 2 }):index_select(1, i) end
    raises(function() moth.scan(pick, T({ 0 }), helpers.ints({ { 1 }, { 2 }, { 3 } })) end, "index_select", "3")
    close({ 3 }, (moth.scan(pick, T({ 0 }), helpers.ints({ { 1 }, { 2 } }))))
  end)

  it("for a tensor that has left the function by another way", function()
    local leaked
    moth.scan(function(c)
      leaked = c + 1
      return leaked
    end, T(0), 3)
    raises(function() leaked:item() end, "freed")
  end)
end)
