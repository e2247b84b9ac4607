--- The layers of a stack. Each takes a function of two tensors, with arguments and a result that suit it. It gives the
--- function under the layer, arguments for that, and what must come out, which it works out without the layer.
local helpers = require("spec.support.helpers")
local lazy = require("moth.wrappers.lazy")
local moth = require("moth")
local named = require("moth.wrappers.named")
local nested = require("moth.wrappers.nested")
local reference = require("spec.support.reference")

local integer, pick = reference.integer, reference.pick

local STEP = 1e-6

local layers = {}

local function random_like(t) return moth.randn(t:shape(), { dtype = "float64" }) end

--- `f` as a function of one of its arguments.
local function of_one(f, which, x, c)
  return function(t) return f(which == 1 and t or x, which == 2 and t or c) end
end

local function slope(f, at, direction) return (f(at + direction * STEP) - f(at - direction * STEP)) / (2 * STEP) end

-- Levels

function layers.vmap(f, args)
  local size, dims, batch, out_dim = integer(1, 3), {}, {}, pick({ 1, -1 })
  local shared, results = integer(0, 2), {}
  for which, t in ipairs(args) do
    dims[which] = which ~= shared and pick({ 1, 2, -1 })
    batch[which] = dims[which] and random_like(moth.stack({ unpack({ t, t, t }, 1, size) }, dims[which])) or t
  end
  for example = 1, size do
    local function own(which) return dims[which] and batch[which]:select(dims[which], example) or batch[which] end
    results[example] = f(own(1), own(2))
  end
  return moth.vmap(f, dims, out_dim), batch, moth.stack(results, out_dim)
end

--- A gradient is held against finite differences along one direction.
local function reverse(differentiate)
  return function(f, args, result)
    local which, weights = integer(1, 2), random_like(result)
    local function loss(x, c) return (f(x, c) * weights):sum() end
    local direction = random_like(args[which])
    local function gradient(x, c) return differentiate(of_one(loss, which, x, c), which == 1 and x or c) end
    local expected = slope(of_one(loss, which, unpack(args)), args[which], direction)
    return gradient, args, expected, function(got) return (got * direction):sum() end
  end
end

layers.grad = reverse(function(f, at) return moth.grad(f)(at) end)

--- A level above it must refuse. Another `backward` would take its result for a constant, so a stack has one.
layers.backward = reverse(function(f, at)
  local leaf = at:clone():requires_grad_()
  moth.add(f(leaf), leaf:sum()):backward() -- the function may not depend on it
  return leaf.grad - 1
end)

--- The tangent depends on the arguments, so that the layers above act on it too.
function layers.jvp(f, args)
  local which = integer(1, 2)
  local direction = random_like(args[which])
  local function tangent(x, c) return direction * (x:mean() + c:mean()):cos() end
  local function forward(x, c)
    return (select(2, moth.jvp(of_one(f, which, x, c), which == 1 and x or c, tangent(x, c))))
  end
  return forward, args, slope(of_one(f, which, unpack(args)), args[which], tangent(unpack(args)))
end

-- What changes no result

local function neutral(name, around)
  layers[name] = function(f, args, result) return around(f, args), args, result end
end

local function nothing() end

for name, make in pairs({
  spy = function() return helpers.spy("spy", setmetatable({}, { __newindex = nothing })) end,
  splitter = function() return moth.mode({ name = "splitter" }) end,
  log = function() return require("moth.modes.log")({ write = nothing }) end,
  autocast = require("moth.modes.autocast"), -- it leaves float64 alone
  memory = require("moth.modes.memory"),
  flops = require("moth.modes.flops"),
  nan = require("moth.modes.nan"),
  profile = require("moth.modes.profile"),
}) do
  neutral(name, function(f)
    local mode = make()
    return function(x, c) return moth.with(mode, f, x, c) end
  end)
end

neutral("scope", function(f)
  return function(x, c) return moth.scope(f, x, c) end
end)

neutral("budget", function(f)
  return function(x, c)
    local job = coroutine.wrap(function() return moth.with(require("moth.modes.budget")({ ms = 1e-6 }), f, x, c) end)
    local result
    repeat
      result = job()
    until moth.is_tensor(result)
    return result
  end
end)

neutral("trace", function(f, args)
  local graph = moth.trace(f, random_like(args[1]), random_like(args[2]))
  return function(x, c) return graph(x, c) end
end)

--- It changes no result as long as nothing above it differentiates, and no `backward` is below it.
neutral("no_grad", function(f)
  return function(x, c) return moth.no_grad(f, x, c) end
end)

neutral("compile", function(f) return moth.compile(f) end)

neutral("all_lazy", function(f)
  return function(x, c) return moth.with(lazy, f, x, c) end
end)

--- Wraps one argument. `open` takes the wrapper off a result that has it; `leave` says that it may stay on.
local function wrapping(name, wrap, open, leave)
  neutral(name, function(f)
    local which, left_on = integer(1, 2), leave and integer(1, 2) == 1
    return function(x, c)
      local result = f(which == 1 and wrap(x) or x, which == 2 and wrap(c) or c)
      return left_on and result or open(result)
    end
  end)
end

for name, below in pairs({ wrapper = false, low_wrapper = "autograd" }) do
  local Wrapper = helpers.forwarding_wrapper(name, below or nil)
  local function open(t) return below and t or Wrapper:unwrap(t) end -- autograd has recorded nothing on the inner one
  wrapping(name, function(t) return Wrapper:wrap(t) end, open, true)
end

local Halves = moth.wrapper({
  name = "halves",
  tensors = false,
  fallback = function(self, call)
    return moth.map(call, function(t) return self:is(t) and t.inner + t.other or t end):forward()
  end,
})

wrapping("holder", function(t) return Halves:wrap(t * 0.25, { other = t * 0.75 }) end, moth.clone)

wrapping("lazy", function(t) return lazy:wrap(t) end, function(t) return lazy:is(t) and t:eval() or t end, true)

wrapping("named", function(t) return named:wrap(t) end, function(t) return named:unwrap(t) end, true)

--- Takes the result through rows of different lengths.
neutral("nested", function(f)
  return function(x, c)
    local result = f(x, c)
    local rows = nested:from_packed(result:flatten(), { 1, 0, result:numel() - 1 })
    local same = (rows + c:sum()) - rows:mul(0):sum(2, true) - c:sum()
    return named:unwrap(same):values():view(result:shape())
  end
end)

return layers
