--- The functions that the fuzzer hands to Moth: bodies of blocks, handlers, kernels and rules. Each may misbehave.
local moth = require("moth")
local round = require("spec.fuzz.round")
local values = require("spec.fuzz.values")

jit.off(true, true)

local between, chance, pick, kinds = round.between, round.chance, round.pick, values.kinds

local DEEPEST = 4

local callbacks = {}

local function each_tensor(given, action)
  for i = 1, table.maxn(given) do
    pcall(moth.map, given[i], function(t) return t, pcall(action, t) end)
  end
end

--- Recurses until the stack is full, and calls `fn` at some of the last depths. The first frames are large, so
--- that few of them fill it.
local function overflow(fn, padding, ...) -- luacheck: no unused args
  local ok, height = pcall(function() return (overflow(fn, padding, unpack({}, 1, padding))) end)
  if not ok and padding > 0 then
    ok, height = pcall(overflow, fn, 0)
  end
  height = ok and height + 1 or 0
  if height < 60 and height % 4 == 0 then pcall(fn) end
  return height
end

--- Each gets the callback's arguments, and a function that runs the callback again.
local MISCHIEF = {
  function() error(values.wrong()) end,
  function() error("a callback raises") end,
  function() coroutine.yield() end,
  function() coroutine.yield() end,
  function(given)
    each_tensor(given, function(t) t:free() end)
  end,
  function(given)
    each_tensor(given, function(t) t:revoke() end)
  end,
  function(given)
    each_tensor(given, function(t) t:resize_(kinds.shape()) end)
  end,
  function(given)
    each_tensor(given, function(t) t:fill_(values.extreme()) end)
  end,
  function() round.recall("tensor"):free() end,
  function() round.recall("library"):close() end,
  function() round.recall("registration"):remove() end,
  function() round.recall(pick({ "mode", "wrapper" })):update({ fallback = false, ops = false }) end,
  function() coroutine.resume(round.recall("coroutine")) end,
  function() collectgarbage(chance(0.1) and "collect" or "step") end,
  function()
    local victim, library = round.recall("tensor"), chance(0.3) and round.recall("library")
    getmetatable(newproxy(true)).__gc = function()
      return pcall(function() return library and library:close() or victim:free() end)
    end
  end,
  function(given)
    if type(given[2]) == "table" and not moth.is_tensor(given[2]) then given[2][between(1, 3)] = values.wrong() end
  end,
  function(_, again)
    if not chance(0.1) then return end
    local endless = moth.mode({ name = "endless" })
    endless:update({ fallback = function(self, call) return moth.with(self, call.forward, call) end })
    round.fuel = 0
    return chance(0.5) and moth.with(endless, again) or overflow(again, 1000)
  end,
}

--- Makes up to `most` further calls, mostly in spite of their errors.
local function go_on(most)
  local depth = round.depth
  for _ = 1, depth < DEEPEST and between(0, most) or 0 do
    round.depth = depth + 1
    local ok, fault = pcall(callbacks.step)
    round.depth = depth
    if not ok and chance(0.05) then error(fault, 0) end
  end
end

--- A callback that gives what `proper` does, for as long as it behaves. Once a step's fuel is spent, all do.
local function unruly(proper, most_calls)
  local function callback(...)
    if round.fuel <= 0 then return proper(...) end
    round.fuel = round.fuel - 1
    local given, count = { ... }, select("#", ...)
    local function again() return proper(unpack(given, 1, count)) end
    for i = 1, count do
      round.meet(given[i])
    end
    if chance(2 * round.rudeness) then pick(MISCHIEF)(given, again) end
    go_on(most_calls)
    if chance(round.rudeness) then return values.wrong(), values.wrong() end
    local result = again()
    if chance(2 * round.rudeness) then pick(MISCHIEF)({ result, ... }, again) end
    return result
  end
  return callback
end

local BODIES = {
  function(x) return x end,
  function(x) return (x * x):sum() end,
  function(x, y) return (x:exp() * (y or 2) + 1):relu():mean() end,
  function(x, y) return x:add_(y or 1):mul_(x) end,
  function(x, y) return moth.where(x:lt(y or 0), -x, x:copy_(x * 2 + (y or 1))), x:transpose(1, -1):mul_(2) end,
  function(x) return { x + 1, w = x:sum() } end,
  function() return round.recall("tensor") end,
  function() return round.recall("tensor"):sum() end,
  function() end,
}

function kinds.fn() return chance(0.2) and round.recall("function") or unruly(pick(BODIES), 4) end

local LARGE_BODIES = {
  function(x, y) return (x:slice(1, 2) - x:slice(1, 1, -2)):pad({ 0, 0, 1, 0 }):mul_(y):sum(pick({ 1, 2 })) end,
  function(x, y) return moth.cat({ x, x * y }, pick({ 1, 2 })):roll(1, 1):tanh():amax(1) end,
  function(x, y) return (x:select(2, 1):unsqueeze(2) - x[1] * y):square():lt(1):sum(2) end,
  function(x, y) return x:linear(x, x:select(2, 1)):add_(1):relu():matmul(x * y) end,
  function(x, y)
    return x:view({ 1, 4, 18, 16, 4 })[1]:conv2d(x:view({ 32, 18, 2, 4 }), nil, 1, 1):relu6():max_pool2d(2), y
  end,
  function(x, y) return (x:index_select(1, moth.randint(1, between(70, 73), { 99 })) * y):sum():backward() end,
  function(x, y) return BODIES[5](x, y) end,
  function(x, y)
    local product = x * y
    go_on(3)
    pcall(pick(MISCHIEF), { product, x, y }, collectgarbage)
    return product:add_(x):sum(1)
  end,
}

function kinds.large_fn() return unruly(pick(LARGE_BODIES), 2) end

local SCAN_STEPS = {
  function(carry, x) return (carry * (x or 2)):sin(), carry end,
  function(carry) return carry + moth.rand_like(carry) end,
  function(carry, x)
    return moth.scan(function(inner) return inner * (x or 2) end, carry, 5)
  end,
  function(carry) return carry:clone():mul_(round.recall("tensor")), { carry:sum() } end,
}

function kinds.scan_step() return unruly(pick(SCAN_STEPS), 1) end

local function forward(_, call) return call:forward() end

local function unwrap_and_forward(self, call) return self:wrap(self:unwrap(call):forward()) end

local function handler(usual)
  local other = pick({
    forward,
    function(_, call) return call:decompose() end,
    function(_, call) return call:tensors()[1] end,
    function(self, call) return self:new(call:infer()) end,
    function(self, call) return self:unwrap(call):forward() end,
  })
  local proper = chance(0.85) and usual or other
  return unruly(function(self, call)
    if round.fuel > 0 and chance(0.2) then round.meet(call, "call") end
    return proper(self, call)
  end, 1)
end

local COMMON_OPS = round.words("add mul sum to copy_ clone empty item totable view select matmul fuzz::a to.device")

function kinds.op_name() return chance(0.7) and pick(COMMON_OPS) or pick(moth.list_ops()) end

local function definition(usual, fields)
  local made = values.make(fields)
  if type(made) ~= "table" or getmetatable(made) then return made end
  made.name, made.ops = made.name or pick({ "one", "two" }), { [kinds.op_name()] = handler(usual) }
  made.fallback = chance(0.8) and handler(usual) or chance(0.5) and values.make("fallthrough") or nil
  return made
end

function kinds.fallthrough() return moth.fallthrough end

function kinds.handler() return handler(forward) end

function kinds.on_kernel()
  return unruly(function(_, kernel) return chance(0.5) and kernel:forward() end, 1)
end

function kinds.mode_definition()
  return definition(forward, { state = "Any", on_kernel = "on_kernel", on_module = "fn" })
end

local METHODS =
  round.words("ndim numel shape size dtype device layout data version is_contiguous with_inner __tostring")

--- A wrapper's methods come before the tensor's own, and may say anything.
function kinds.methods()
  local answer = values.make(pick({ "int", "shape", "dtype", "bool", "Tensor" }))
  local say = unruly(function() return answer end, 0)
  local function method(...)
    round.is_misled = true
    return say(...)
  end
  return { [pick(METHODS)] = method }
end

function kinds.held_fields() return pick({ { "other" }, { "other", "inner", "names" }, {} }) end

function kinds.wrapper_definition()
  local extra = { {}, { below = "key" }, { level = "bool" }, { batch_dims = "int" }, { methods = "methods" } }
  extra[#extra + 1], extra[#extra + 2] = { tensors = "held_fields" }, { tensors = "held_fields" }
  return definition(unwrap_and_forward, chance(0.2) and { batch_dims = "int", methods = "methods" } or pick(extra))
end

function kinds.rules() return { x = kinds.fn(), y = chance(0.5) and kinds.fn() or nil } end

local REWRITES = {
  function() end,
  function(node) return node.args[1] end,
  function(node) return node.results[1] end,
  function(node, emit) return emit(node.op.name, unpack(node.args, 1, #node.op.args)) end,
  function(node, emit) return emit(kinds.op_name(), node.args[1], values.make("Tensor|Scalar?")) end,
  function() return round.recall("value") end,
}

function kinds.rewrite_rule()
  local proper = pick(REWRITES)
  return unruly(function(node, emit)
    round.meet(node.results[1], "value")
    return proper(node, emit)
  end, 1)
end

function kinds.value_of() return unruly(moth.graph.snapshot, 1) end

function kinds.reader()
  local text = pick({ "return require('moth').mode({ name = 'one' })", "return (", "error({})", "coroutine.yield()" })
  return unruly(function() return text end, 1)
end

return callbacks
