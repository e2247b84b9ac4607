local helpers = require("spec.support.helpers")
local moth = require("moth")

local T, close, raises = moth.tensor, helpers.close, helpers.raises

local function make(name, options) return require("moth.modes." .. name)(options) end

--- This file's name and the line of the call, or the one `offset` after it.
local function here(offset) return "modes_spec.lua:" .. debug.getinfo(2, "l").currentline + (offset or 0) end

describe("the log mode", function()
  local function lines_of(fn)
    local lines = {}
    pcall(moth.with, make("log", { write = function(line) lines[#lines + 1] = line:match(": (.*)") end }), fn)
    return lines
  end

  it("shows the arguments that were given, and the results", function()
    local x = moth.ones({ 2, 3 })
    assert.same(
      {
        "add(float32[2,3], 1, alpha = 2) -> float32[2,3]",
        "max(float32[2,3], keepdim = true) -> {float32[1,1], int64[1,1]}",
        'zeros({2}, device = "meta") -> float32[2] on meta',
        "resize_(float32[2,3], {1}) -> float32[1]",
        "item(float32[1]) -> 1",
      },
      lines_of(function()
        x:add(1, { alpha = 2 }):max({ keepdim = true })
        moth.zeros({ 2 }, { device = "meta" })
        x:resize_({ 1 }):item()
      end)
    )
  end)

  it("cuts long and cyclic data short, and shows an op that fails", function()
    local cycle, long = {}, moth.range(1, 20):totable()
    cycle[1] = cycle
    local lines = lines_of(function() return T(long), T(cycle) end)
    assert.same({ "tensor({1, 2, 3, 4, 5, 6, 7, 8, ...}) -> float32[20]", "tensor({{{...}}}) -> error" }, lines)
  end)

  it("marks the sizes that are dynamic in a trace", function()
    local lines
    moth.trace(function(x)
      lines = lines_of(function() x = x:neg() end)
      return x
    end, moth.dynamic(moth.zeros({ 4, 2 }), { "agents" }))
    assert.same({ "neg(float32[?,2]) -> float32[?,2]" }, lines)
  end)

  it("names the line", function()
    local logged
    local source = moth.with(make("log", { write = function(line) logged = line end }), function()
      moth.ones({ 1 })
      return (here(-1))
    end)
    assert.matches(source .. ": ones({1})", logged, 1, true)
  end)
end)

describe("the flops mode", function()
  local function count(fn, ...)
    local flops = make("flops")
    moth.with(flops, fn, ...)
    return flops.total
  end
  local function ones(...) return moth.ones({ ... }) end
  local function leaf(...) return ones(...):requires_grad_() end

  it("counts products of every rank, and nothing for other ops", function()
    assert.equal(2 * 5 * 2 * 3 * 4, count(moth.matmul, ones(5, 2, 3), ones(3, 4)))
    assert.equal(2 * 2 * 3, count(moth.matmul, ones(2, 3), ones(3)))
    assert.equal(6, count(moth.dot, ones(3), ones(3)))
    assert.equal(48, count(moth.linear, ones(2, 3), leaf(4, 3), ones(4)))
    assert.equal(48, count(moth.einsum, "ij,jk->ik", ones(2, 3), leaf(3, 4)))
    assert.equal(2 * 3 * 4, count(moth.matmul, moth.eye(3):to_sparse(), ones(3, 4)))
    assert.equal(0, count(moth.matmul, ones(2, 0), ones(0, 4)))
    assert.equal(0, count(function() return ones(3):exp():softmax(1):sum() end))
  end)

  it("counts convolutions and attention", function()
    assert.equal(2 * (6 * 3 * 3) * (2 * 3 * 3), count(moth.conv2d, ones(1, 4, 5, 5), ones(6, 2, 3, 3), { groups = 2 }))
    assert.equal(2 * (3 * 5) * (2 * 3), count(moth.conv1d, ones(1, 2, 5), ones(3, 2, 3), { padding = "same" }))
    local q, k, v = ones(2, 3, 4), ones(2, 5, 4), ones(2, 5, 6)
    assert.equal(2 * (2 * 3) * 5 * (4 + 6), count(moth.scaled_dot_product_attention, q, k, v))
  end)

  it("counts the real work under vmap and wrappers", function()
    local rows = require("moth.wrappers.nested"):from({ ones(1, 3), ones(4, 3) })
    assert.equal(2 * 5 * 3 * 2, count(moth.linear, rows, ones(2, 3)))
    local flops = make("flops")
    moth.vmap(function(x) return moth.with(flops, moth.matmul, x, ones(3, 2)) end)(ones(5, 3))
    assert.equal(2 * 5 * 3 * 2, flops.total)
  end)

  it("counts backward passes", function()
    assert.equal(3 * 48, count(function() leaf(2, 3):matmul(leaf(3, 4)):sum():backward() end))
    assert.equal(3 * 2 * 18 * 9, count(function() leaf(1, 1, 5, 5):conv2d(leaf(2, 1, 3, 3)):sum():backward() end))
  end)

  it("looks inside a library's composite, whose own derivative still holds", function()
    local library = moth.library("flops_spec")
    finally(function() library:close() end)
    library:def("gram(Tensor x) -> Tensor")
    library:impl("gram", function(x) return x:matmul(x:t()) end)
    library:derivative("gram", { x = function(_, _, x) return moth.full_like(x, 7) end })
    local x = leaf(1, 2)
    assert.equal(4, count(function() moth.ops.flops_spec.gram(x):sum():backward() end))
    close({ { 7, 7 } }, x.grad)
  end)

  it("keeps a count for each op until it is reset", function()
    local flops = make("flops")
    moth.with(flops, moth.dot, ones(3), ones(3))
    assert.same({ matmul = 6 }, flops.by_op)
    flops:reset()
    assert.same({ 0, {} }, { flops.total, flops.by_op })
  end)
end)

describe("the nan mode", function()
  local function watched(fn, ...) return moth.with(make("nan"), fn, ...) end

  it("raises at the op and line that make a NaN", function()
    raises(function() watched(moth.log, T({ 1, -1 })) end, here() .. ": log: made a NaN")
    raises(function() watched(moth.softmax, T({ -math.huge }), 1) end, "softmax: made a NaN, and was given an infinity")
    raises(function() watched(moth.sqrt_, T({ -1 }, { dtype = "float16" })) end, "sqrt_: made a NaN")
    raises(function() watched(moth.mul, T({ 1 }), 0 / 0) end, "mul: made a NaN")
    raises(function() watched(moth.mul, T({ math.huge }):to_sparse(), 0) end, "mul: made a NaN")
  end)

  it("sees a NaN in an argument that is written and not returned", function()
    local x, mean, variance = T({ { 1 }, { 2 } }), T({ math.huge }), T({ 1 })
    raises(function() watched(moth.batch_norm, x, mean, variance, { training = true, momentum = 1 }) end, "batch_norm")
  end)

  it("lets through a NaN that was there before, and what has no values", function()
    local x = T({ 0 / 0, 1 })
    close({ 0 / 0, 3 }, watched(function() return (x + 1):add_(1):view({ 2 }) end))
    assert.equal("meta", watched(moth.log, moth.ones({ 2 }, { device = "meta" })):device())
    moth.full({ 64 }, 0 / 0):free()
    assert.equal(64, watched(moth.empty, { 64 }):numel())
  end)

  it("names the forward op and its line in backward", function()
    local x, y, source = T({ 0 }):requires_grad_(), nil, here(1)
    watched(function() y = x:sqrt() end)
    local message = raises(function() watched(y.backward, y, T({ 0 })) end, "gradient for 'x' of sqrt")
    assert.matches("called at %S*" .. source, message)
    assert.is_nil(x.grad)
  end)

  it("does so under grad and vmap, inside them or around them", function()
    local function f(x) return (x:sqrt() * 0):sum() end
    raises(function() watched(moth.grad(f), T({ 0 })) end, "of sqrt", here(-1))
    raises(function() watched(moth.vmap(moth.log), T({ { 1 }, { -1 } })) end, "log: made a NaN")
    raises(function()
      moth.vmap(function(x) return watched(moth.log, x) end)(T({ { 1 }, { -1 } }))
    end, "log: made")
  end)

  it("lets a rule mask a NaN of its own", function()
    local library = moth.library("nan_spec")
    finally(function() library:close() end)
    library:def("size(Tensor x) -> Tensor")
    library:impl("size", moth.abs)
    library:derivative("size", { x = function(grad, out, x) return moth.where(out:eq(0), 0, grad * x / out) end })
    local x = T({ 0, -2 }):requires_grad_()
    watched(function() moth.ops.nan_spec.size(x):sum():backward() end)
    close({ 0, -1 }, x.grad)
  end)
end)

describe("the autocast mode", function()
  local function cast(fn, ...) return moth.with(make("autocast"), fn, ...) end
  local x, half = moth.ones({ 2, 2 }), moth.ones({ 2, 2 }, { dtype = "bfloat16" })

  it("lowers products, and raises what needs range", function()
    assert.equal("bfloat16", cast(moth.linear, x, half, x[1]):dtype())
    assert.equal("bfloat16", cast(moth.einsum, "ij,jk", { x, x }):dtype())
    assert.equal("float16", moth.with(make("autocast", { dtype = "float16" }), moth.matmul, x, x):dtype())
    assert.equal("float32", cast(moth.softmax, half, 1):dtype())
    assert.equal("float32", cast(moth.mse_loss, half, x):dtype())
    assert.equal("bfloat16", cast(moth.relu, half):dtype())
  end)

  it("leaves float64, integers and written tensors alone", function()
    for _, dtype in ipairs({ "float64", "int32" }) do
      assert.equal(dtype, cast(moth.matmul, x:to(dtype), x:to(dtype)):dtype())
    end
    local total = moth.zeros({ 2, 2 })
    assert.equal(total, cast(moth.index_add_, total, 1, helpers.ints({ 1, 1 }), half))
    close({ { 2, 2 }, { 0, 0 } }, total)
  end)

  it("trains a network in float32 parameters, with backward inside or outside", function()
    moth.seed(1)
    local nn = moth.nn
    local model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.GELU(), nn.Flatten(), nn.Linear(8, 3))
    local images, labels = moth.randn({ 4, 1, 4, 4 }), helpers.ints({ 1, 2, 3, 1 })
    local function loss() return moth.cross_entropy(model(images), labels) end
    local function gradient(run)
      model:zero_grad()
      run()
      return model[5].weight.grad
    end
    local outside = gradient(function() cast(loss):backward() end)
    assert.equal("float32", outside:dtype())
    close(gradient(function() loss():backward() end), outside, 0.05)
    close(
      outside,
      gradient(function()
        cast(function() loss():backward() end)
      end),
      0
    )
  end)

  it("gives gradients under grad, inside it or around it", function()
    moth.seed(1)
    local weight = moth.randn({ 2, 1, 2, 2 })
    local function f(images)
      local y = images:conv2d(weight):gelu():layer_norm({ 2, 2, 2 }):view({ 2, 2, 2 })
      return moth.attention(y, y, y):matmul(y):softmax(2):select(2, 1):sum() + images:matmul(images):sum()
    end
    local images = moth.rand({ 1, 1, 3, 3 })
    local around, inside = cast(moth.grad(f), images), moth.grad(function(t) return cast(f, t) end)(images)
    assert.same({ "float32", "float32" }, { around:dtype(), inside:dtype() })
    close({ moth.grad(f)(images), around }, { around, inside }, 0.1)
  end)

  it("takes only a 16-bit float", function()
    raises(function() make("autocast", { dtype = "int8" }) end, "bfloat16", "int8")
  end)
end)

describe("the budget mode", function()
  local x = T({ 1 })
  local function three_ops() return x + 1 + 1 + 1 end

  --- Resumes a job until it ends. Returns its result, and how often it yielded.
  local function run(budget, fn)
    local job, yields = coroutine.create(moth.with), 0
    local _, result = assert(coroutine.resume(job, budget, fn))
    while coroutine.status(job) ~= "dead" do
      yields, result = yields + 1, select(2, assert(coroutine.resume(job)))
    end
    return result, yields
  end

  it("yields when the time is used, and always runs one op in between", function()
    close({ { 4 }, 2 }, { run(make("budget", { ms = 0 }), three_ops) })
    close({ { 4 }, 0 }, { run(make("budget", { ms = math.huge }), three_ops) })
  end)

  it("spreads a backward pass, which outlives the scopes of the frames", function()
    local w = T({ 3 }):requires_grad_()
    local job = coroutine.wrap(function()
      moth.with(make("budget", { ms = 0 }), function() (w * w):sum():backward() end)
      return true
    end)
    local frames = 1
    while not moth.scope(job) do
      frames = frames + 1
    end
    close({ 6 }, w.grad)
    assert.is_true(frames > 3)
  end)

  it("yields neither a coroutine that the job resumes, nor under C, nor the main one", function()
    local budget = make("budget", { ms = 0 })
    close({ { 4 }, 0 }, { run(budget, function() return coroutine.wrap(three_ops)() end) })
    close(
      { "4", 0 },
      { run(budget, function()
        return ("a"):gsub(".", function() return three_ops():item() end)
      end) }
    )
    close({ 4 }, moth.with(budget, three_ops))
  end)

  it("refuses a time that is negative or no number", function()
    for _, ms in ipairs({ -1, 0 / 0, "2" }) do
      raises(function() make("budget", { ms = ms }) end, "budget: ms must be a number")
    end
  end)
end)

describe("the memory mode", function()
  local function figures(memory)
    local found = {}
    for _, row in ipairs(memory:rows()) do
      found[row.source:match("[^/]*$")] = { row.bytes, row.peak_bytes }
    end
    return found
  end

  it("gives the live and peak bytes of each line", function()
    local memory, kept, first, second = make("memory"), {}, here(2), here(3)
    local function frame()
      local x = moth.ones({ 100 }):neg()
      kept[#kept + 1] = x:sum():keep()
    end
    for _ = 1, 3 do
      moth.with(memory, moth.scope, frame)
    end
    assert.same({ [first] = { 0, 800 }, [second] = { 12, 12 } }, figures(memory))
    assert.matches(first, memory:rows()[1].source)
    memory:reset()
    assert.same({}, memory:rows())
  end)

  it("counts a storage while a view of it lasts, and nothing for views and writes", function()
    local memory, older = make("memory"), moth.ones({ 2, 50 })
    local view = moth.with(memory, moth.scope, function() return (older:t():reshape({ 100 }):slice(1, 1, 1)) end)
    local source = here(-1)
    moth.with(memory, function() return older:add_(1):view({ 100 }):contiguous(), view[1]:free() end)
    assert.same({ [source] = { 400, 400 } }, figures(memory))
    view:free()
    assert.same({ [source] = { 0, 400 } }, figures(memory))
  end)

  it("counts what autograd saves inside a composite", function()
    local memory, x = make("memory"), moth.ones({ 1000 }):requires_grad_()
    local loss = moth.with(memory, moth.scope, moth.mse_loss, x, x:detach())
    assert.is_true(memory:rows()[1].bytes > 4000 and loss:numel() == 1)
  end)
end)

describe("the modes that only watch", function()
  local ops = { "add_", "batch_norm", "conv1d", "dot", "einsum", "max", "resize_", "split", "tensor", "totable" }
  for name, options in pairs({ log = { write = function() end }, flops = {}, memory = {}, budget = {} }) do
    it("change no result or gradient: " .. name, function()
      local report = moth.testing.check_mode(make(name, options), { ops = ops })
      assert.equal(#ops, #report.agree, tostring(report))
    end)
  end
end)

describe("what the modes share", function()
  local modes = require("moth.modes")

  it("lines up cells by their characters", function()
    local rows = { { "größe", 1 }, { "a\n", modes.format_bytes(1500) }, { "", modes.format_bytes(-2e6) } }
    assert.equal("größe        1\na\\010   1.5 kB\n       -2.0 MB", modes.format_table("lr", rows))
  end)

  it("keeps UTF-8, and escapes all else", function()
    for text, shown in pairs({
      ["é蛾😀 %s \\"] = "é蛾😀 %s \\",
      ["\0001\27\127\194\133"] = [[\0001\027\127\194\133]],
      ["\233a\128é\128"] = [[\233a\128é\128]],
      ["\192\128\237\160\128\244\144\128\128\232\155"] = [[\192\128\237\160\128\244\144\128\128\232\155]],
    }) do
      assert.equal(shown, modes.format_text(text))
    end
  end)

  it("says what is wrong with an argument", function()
    raises(function() modes.format_bytes() end, "modes_spec.lua", "format_bytes: the amount must be a number, got nil")
    raises(function() modes.format_amount(1, {}) end, "format_amount: the units must be a list of strings")
    raises(function() modes.format_table({ {} }) end, "format_table: the alignment must be")
    raises(function() modes.format_table("l", { { true } }) end, "format_table: the rows must be lists of strings")
    raises(function() modes.format_text(1) end, "format_text: the text must be a string")
    raises(function() modes.check_options("mine", {}) end, "check_options: the types must be a table")
    for _, name in ipairs({ "flops", "memory", "ops_used", "profile", "trace" }) do
      raises(function() make(name).report() end, "modes_spec.lua", "report: call it on the mode, with a colon")
    end
  end)
end)

describe("a meter", function()
  it("counts a storage once, on the first meter, and may go before it", function()
    local first, second, x = moth.meter(), moth.meter(), moth.ones({ 10 })
    first:track(x)
    first:track(x)
    second:track(x)
    assert.same({ 40, 40, 0, 0 }, { first:bytes(), select(2, first:bytes()), second:bytes() })
    moth.meter():track(x:resize_({ 100 }))
    collectgarbage()
    x:free()
    assert.same({ 0, 40 }, { first:bytes() })
    raises(function() first:track(x) end, "track", "freed")
    raises(function() first.bytes() end, "colon")
  end)
end)

describe("--mode", function()
  it("runs each built-in mode over a script", function()
    local words = { "-e", "local x = require('moth').ones({ 2, 2 }) Y = x:matmul(x) print(Y:dtype()) Y:neg():log()" }
    for _, name in ipairs({ "log", "nan", "autocast:dtype=float16", "flops", "memory" }) do
      table.insert(words, #words - 1, "--mode=" .. name)
    end
    local output, status = helpers.launch(words)
    assert.equal(1, status)
    for _, pattern in ipairs({
      "matmul%(float16%[2,2%], float16%[2,2%]%)",
      "\nfloat16\n",
      "%(command line%):1: log: made a NaN",
      "\ntotal +16 FLOP",
      "\n%(command line%):1 +%d+ B +%d+ B\n",
    }) do
      assert.matches(pattern, output)
    end
  end)
end)
