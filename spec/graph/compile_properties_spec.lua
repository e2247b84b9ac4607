--- Random programs give the same bits plain and compiled, call after call. They have Lua state, branches on numbers and
--- on values, errors, views, writes, host memory, scopes, coroutines, gradients and modes.
local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local CALLS = 9

--- Whole numbers, whose sum has the same bits in the order of a fused reduction.
local function whole(t) return (t:clamp(-99, 99) * 1024):round() end

--- Each takes the world, two square tensors and a small integer. Most give another such tensor.
local STEPS = {
  function(_, a, b) return a + b end,
  function(_, a, b) return a * b end,
  function(w, a, b) return a - b * w.number end,
  function(w, a, b) return a:add(b, { alpha = w.number }) end,
  function(w, a) return a:abs() ^ ({ 2, 0.5, 1.5 })[w.call % 3 + 1] end,
  function(w, a) return a:gelu(w.call % 2 == 0 and "tanh" or "none") end,
  function(_, a) return a:tanh() end,
  function(_, a) return -a end,
  function(_, a, b) return moth.where(a:lt(b), a, -0.8 * b) end,
  function(w, a) return a:clamp(-w.number, 3) end,
  function(_, a, b) return b + a:amax(1, true) end,
  function(_, a, b) return whole(a):mean() / 1024 * b end,
  function(_, a, b) return a:matmul(b):tanh() end,
  function(_, a) return a:softmax(2) end,
  function(_, a) return (a:sort(2)) end,
  function(w, a) return a:to("bfloat16"):gt(w.number):to("float32") end,
  function(_, a) return a:to("float64"):sin():to("float32") end,
  function(_, a) return a:clamp(-9, 9):to("int32"):remainder(3):to("float32") end,
  function(_, a) return a:clone() end,
  function(_, a) return a:contiguous() end,
  function(w, a) return moth.full(a:shape(), w.number) end,
  function(_, a) return moth.zeros(a:shape()) end,
  function(_, a) return a + moth.rand_like(a) end,
  function(_, a) return a:t() end,
  function(_, a) return a:t():reshape(a:shape()) end,
  function(_, a, b, k) return a[k] * b end,
  function(_, a, b) return a:slice(2, 1, 1) * b:slice(1, 1, 1) end,
  function(_, a, b) return moth.cat({ a:slice(1, 2), b:slice(1, 1, 1) }) end,
  function(_, a) return a:flip({ 2 }) end,

  function(_, a, b) return a:add_(b) end,
  function(w, a, b) return a:sub_(b * w.number) end,
  function(_, a) return a:sin_() end,
  function(_, a, b) return a:copy_(b) end,
  function(w, a) return a:fill_(w.number) end,
  function(_, a, b) return a:masked_fill_(b:gt(0), 0.25) end,
  function(_, a, b) return a:slice(1, 2):add_(b:slice(1, 1, -2) * 0.5) and a end,
  function(w, a, b, k)
    a[(w.call + k) % 3 + 1] = b[k] * 2
    return a
  end,

  function(w, a, b) return w.call % 3 == 0 and a * 2 or b + 1 end,
  function(_, a, b) return a:sum():item() > 0 and a * 2 or b + 1 end,
  function(_, a, _, k) return a * a[k]:totable()[1] end,
  function(w, a, b)
    local index = moth.full({ b:size(1) }, w.call % 2 == 0 and 1 or 1e6, { dtype = "int64" })
    local ok, rows = pcall(moth.index_select, a * 2, 1, index)
    return ok and rows or b
  end,
  function(w, a) return w.call == 4 and error("stop") or a end,
  function(w, a)
    w.now, w.next = w.next:copy_(a:detach() * 0.5), w.now
    return w.next * 1
  end,
  function(w, a)
    w.rebound = w.rebound * 0.5 + a:detach():tanh()
    return w.rebound * 1
  end,
  function(w, a)
    table.insert(w.history, a * 3)
    return a
  end,
  function(w, a, b)
    local late = a * 3 + 1
    if w.call == CALLS - 1 then w.seen[#w.seen + 1] = whole(b):sum():item() + whole(late):sum():item() end
    return a
  end,
  function(w, a)
    w.forgotten = a * 2 - 1
    return a
  end,
  function(w, a)
    w.kept = (a * 2 - 1):keep()
    return a
  end,
  function(w, a) return a + w.host end,
  function(w, a) return w.host:mul_(0.5):add_(a:detach():tanh()) * 1 end,
  function(w, a, _, k)
    w.few[0] = w.call + k
    return a * w.small
  end,
  function(w, a)
    local sum = w.host * 2 + a
    w.host:data()[0] = w.call
    return sum
  end,
  function(_, a, b)
    return moth.scope(function() return (a * 2 + b):tanh() * 3 end)
  end,
  function(_, a, b)
    local part = a * 2
    local sum = part + b
    part:free()
    return sum
  end,
  function(_, a)
    local before = a * 2 + 1
    coroutine.yield()
    return before * a
  end,
  function(_, a, b)
    return coroutine.wrap(function() return a * b + 1 end)()
  end,
  function(w, a, b)
    return moth.with(helpers.spy("spy", w.log), function() return a * b - 1 end)
  end,
  function(w, a, b) return w.inner(a, b) end,
  function(w, a, b) return w.graph(a, b) end,
  function(_, a, b)
    return moth.grad(function(x) return (x * b):tanh():mul(x):sum() end)(a)
  end,
  function(_, a, b)
    return moth.vmap(function(x, y) return x * y + 1 end)(a, b)
  end,
  function(w, a, b)
    (a:detach() * w.weight + b:detach()):tanh():square():mean():backward()
    moth.no_grad(function() w.weight:sub_(w.weight.grad * w.number) end)
    w.weight.grad = w.call % 2 == 0 and w.weight.grad or nil
    return w.weight:detach() * 1
  end,
  function(w, a)
    w.loss = (a:detach() * 2 * w.other):sin():sum()
    return a
  end,
}

local function inner(a, b) return (a * 2 + b):sin() end

local function new_world(size, compile)
  local function square() return moth.randn({ size, size }) end
  local floats, few = ffi.new("float[?]", size * size), ffi.new("float[1]")
  local world = { x = square(), y = square(), now = square(), next = square(), rebound = square(), few = few }
  world.weight, world.other = square():requires_grad_(), square():requires_grad_()
  world.host, world.small = moth.from_pointer(floats, { size, size }):copy_(square()), moth.from_pointer(few, { 1 })
  world.inner, world.graph = compile(inner), moth.trace(inner, world.x, world.y)
  world.history, world.seen, world.log = {}, {}, {}
  return world
end

local function new_program(random)
  local program = { size = ({ 3, 70, 100, 190 })[random(4)], habit = random(4) }
  local favourites = { random(#STEPS), random(#STEPS), random(12), 29 + random(8) }
  for i = 1, 3 + random(14) do
    local function recent() return random(3) > 1 and math.max(i + 2 - random(3), 1) or random(i + 1) end
    program[i] = { random(3) == 1 and favourites[random(4)] or random(#STEPS), recent(), recent(), random(3) }
  end
  program.result = random(#program + 2)
  return program
end

--- Makes the calls, and lists all that a script could see. An intermediate that was never used may be an error instead.
local function outcome(program, seed, compile)
  moth.seed(seed)
  local world = new_world(program.size, compile)
  local seen = world.seen
  local step = compile(function(x, y)
    local values = { x, y }
    for i, line in ipairs(program) do
      values[i + 2] = STEPS[line[1]](world, values[line[2]], values[line[3]], line[4])
    end
    return values[#values], { values[program.result] }
  end)
  local function see(t) seen[#seen + 1] = t and t:detach():clone():keep() or false end
  local function call()
    local thread = coroutine.create(step)
    local ok, last, others = coroutine.resume(thread, world.x, world.y)
    while coroutine.status(thread) == "suspended" do
      if program.habit > 2 then see(world.x:mul_(0.5)) end
      ok, last, others = coroutine.resume(thread)
    end
    if not ok and not last:find("stop") then error(last, 0) end
    if world.loss then world.loss:backward() end
    world.x:tanh_()
    world.y:mul_(0.5):nan_to_num_(0, 1, -1)
    see(ok and last)
    see(ok and others[1])
    world.loss = nil
    return world.history, world.rebound, world.forgotten
  end
  for i = 1, CALLS do
    world.call, world.number = i, ({ 0.3, 1, 2, -1.5 })[i % 4 + 1]
    if program.habit % 2 == 0 then
      moth.scope(call)
    else
      call()
    end
    if i == 2 and program.habit < 4 then collectgarbage() end
  end
  for _, name in ipairs({ "x", "y", "now", "next", "rebound", "host", "weight", "kept" }) do
    see(world[name])
  end
  see(world.weight.grad)
  see(world.other.grad)
  for _, t in ipairs(world.history) do
    see(t)
  end
  see(moth.rand({ 1 }))
  seen[#seen + 1] = table.concat(world.log, " ")
  local ok, err = pcall(see, world.forgotten)
  assert(ok or err:find("call keep()", 1, true), err)
  return seen, moth.compile_stats(pcall(moth.compile_stats, step) and step or moth.compile(print)).plans
end

local function check_seed(seed)
  local program = new_program(helpers.new_random(seed))
  local expected = outcome(program, seed, function(fn) return fn end)
  local got, plans = outcome(program, seed, moth.compile)
  assert(#got >= #expected - 1)
  for i, value in ipairs(got) do
    local want = expected[i]
    local same = moth.is_tensor(value) and value:allclose(want, 0, 0, true)
      or value == want
      or value ~= value and want ~= want
    if not same then error(("seed %d: observation %d of %d differs"):format(seed, i, #expected)) end
  end
  return plans
end

describe("a random program with state", function()
  it("does the same compiled and plain", function()
    local plans, first = 0, tonumber(os.getenv("MOTH_FIRST_SEED")) or 1
    for seed = first, tonumber(os.getenv("MOTH_SEEDS")) or 80 do
      local ok, made = pcall(check_seed, seed)
      plans = plans + (ok and made or error(("seed %d: %s"):format(seed, made), 0))
    end
    assert.is_true(plans > 0)
  end)
end)
