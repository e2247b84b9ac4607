--- Gradients through views and writes: random programs, held against finite differences under every transform.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, random = helpers.close, math.random
local PROGRAMS, DOUBLE = tonumber(os.getenv("MOTH_PROGRAMS")) or 120, { dtype = "float64" }

local function pick(list) return list[random(#list)] end

local function wave(shape, phase)
  return (moth.range(1, moth.empty(shape):numel()):to("float64") * 1.7 + phase):sin():view(shape):clone()
end

local function list(items) return "{ " .. table.concat(items, ", ") .. " }" end

--- Each gives the code of a view of `t`, which has elements and at least one dimension.
local VIEWS = {
  function(t, dim) return ("select(%d, %d)"):format(dim, random(t:size(dim))) end,
  function(t, dim) return ("slice(%d, %d, -1, %d)"):format(dim, random(t:size(dim)), random(2)) end,
  function(t, dim) return ("narrow(%d, 1, %d)"):format(dim, random(t:size(dim))) end,
  function(t, dim) return ("transpose(%d, %d)"):format(dim, random(t:ndim())) end,
  function(t, dim) return ("unbind(%d)[%d]"):format(dim, random(t:size(dim))) end,
  function(_, dim) return ("chunk(2, %d)[1]"):format(dim) end,
  function(t, dim) return ("split(1, %d)[%d]"):format(dim, t:size(dim)) end,
  function(t, dim) return t:ndim() < 4 and ("unsqueeze(%d)"):format(dim) or "squeeze()" end,
  function(t) return t:ndim() == 3 and "permute({ 3, 1, 2 })" or t:ndim() <= 2 and "t()" or "flatten(2)" end,
  function(t)
    if t:ndim() < 2 then return "contiguous()" end
    return ("diagonal(%d)"):format(t:size(2) > 1 and random(0, 1) or 0)
  end,
  function(t) return t:numel() % 2 == 0 and "reshape({ 2, -1 })" or "flatten()" end,
  function(t) return t:is_contiguous() and "view({ -1 })" or 'to("float64")' end,
  function(t) return t:ndim() < 4 and ("expand({ 2, %s })"):format(table.concat(t:shape(), ", ")) or "squeeze()" end,
}

local VALUES = { "%s * %s", "(%s + %s):sin()", "(%s * 0.3):exp() - %s", "moth.stack({ %s, %s }):tanh():sum(1)" }

local WRITES = {
  "T:copy_(S)",
  "T:add_(S)",
  "T:sub_(S, { alpha = 0.5 })",
  "T:mul_(S):sin_()",
  "T:fill_(0.5)",
  "T:fill_(S:mean())",
  "T:zero_()",
  "T:tanh_()",
  "T:div_(S * S + 1)",
  "T:masked_fill_(wave(T:shape(), 0):gt(0), 0.25)",
  "T[1] = S[-1]",
  "T:index_put_({ ints({ 1, 1 }) }, moth.stack({ S[1], S[-1] * 2 }))",
  "T:index_put_({ ints({ T:size(1), 1 }) }, S[1], true)",
  "T:index_add_(1, ints({ 1, 1 }), moth.stack({ S[1], S[-1] }))",
  "T:scatter_(1, moth.ones(T:shape(), { dtype = 'int64' }), S)",
  "T:scatter_add_(1, moth.ones(T:shape(), { dtype = 'int64' }), S * 0.3)",
}

local function is_expanded(t)
  for dim, stride in ipairs(t:strides()) do
    if stride == 0 and t:size(dim) > 1 then return true end
  end
  return false
end

--- The code of one step, on the tensors so far, which are `t[1]` and on. The first is the input, which stays as it is.
local function random_step(t)
  local i, other, kind = random(#t), random(#t), random(10)
  local own, new = ("t[%d]"):format(i), ("t[%d] = "):format(#t + 1)
  local is_alike = list(t[i]:shape()) == list(t[other]:shape())
  local source = (is_alike and "t[%d]" or "like(t[%d], " .. own .. ")"):format(other)
  if kind <= 3 and t[i]:ndim() > 0 then return new .. own .. ":" .. pick(VIEWS)(t[i], random(t[i]:ndim())) end
  if kind == 4 then return new .. pick(VALUES):format(own, source) end
  if kind == 5 then return new .. pick({ "zeros(%s)", "zeros(%s):add_(0.7)" }):format(list({ 3, random(2, 3) })) end
  if t[i]:shares_storage(t[1]) or is_expanded(t[i]) then return new .. own .. ":clone()" end
  -- As in PyTorch, a write that involves no gradient may not change a saved tensor.
  local is_constant = not t[i]:requires_grad()
  if is_constant then source = ("like(t[1], %s)"):format(own) end
  local write = t[i]:ndim() > 0 and pick(WRITES) or WRITES[random(10)]
  if is_constant and not write:find("S") then write = WRITES[1] end
  return (write:gsub("%f[%w][TS]%f[%W]", { T = own, S = source }))
end

local function like(source, t)
  local flat = source:flatten()
  return flat:index_select(1, moth.range(0, t:numel() - 1) % flat:numel() + 1):view(t:shape())
end

local function compiled(code)
  return assert(loadstring("local t, zeros, moth, like, wave, ints = unpack({ ... })\n" .. code))
end

--- A random function from a 2x3 tensor to a number, which depends on every tensor that it makes; and its code.
--- Under vmap its zeros must come from the input, to be batched.
local function random_program(seed)
  math.randomseed(seed)
  local function start(x, is_batched)
    local function zeros(shape)
      return is_batched and x:zeros_like():sum():expand(shape):clone() or moth.zeros(shape, DOUBLE)
    end
    return { x, x * 1 }, zeros, moth, like, wave, helpers.ints
  end
  local state, steps = { start(wave({ 2, 3 }, 0):requires_grad_()) }, {}
  for i = 1, random(4, 16) do
    steps[i] = random_step(state[1])
    compiled(steps[i])(unpack(state))
  end
  local code = table.concat(steps, "\n")
  local run = compiled(code)
  return function(x, is_batched)
    local given, total = { start(x, is_batched) }, 0
    run(unpack(given))
    for i, each in ipairs(given[1]) do
      total = total + (each * wave(each:shape(), i)):sum()
    end
    return total
  end,
    code
end

local function differences(f, x)
  local slopes = {}
  for i, step in ipairs((moth.eye(6, DOUBLE) * 1e-6):view({ 6, 2, 3 }):unbind()) do
    slopes[i] = (f(x + step) - f(x - step)) / 2e-6
  end
  return moth.stack(slopes):view({ 2, 3 })
end

local function by_backward(f, x)
  local leaf = x:clone():requires_grad_()
  f(leaf):backward()
  return leaf.grad
end

local function batched(f)
  return function(x) return f(x, true) end
end

local function twice(x) return moth.stack({ x, x * 0.5 }) end

local DIRECTION = wave({ 2, 3 }, 5)

local FIRST = {
  backward = by_backward,
  grad = function(f, x) return moth.grad(f)(x) end,
  ["jvp under vmap"] = function(f, x) return moth.jacfwd(f)(x) end,
  ["grad under vmap"] = function(f, x) return moth.vmap(moth.grad(batched(f)))(twice(x))[1] end,
  ["vmap under grad"] = function(f, x)
    return moth.grad(function(v) return moth.vmap(batched(f))(twice(v))[1] end)(x)
  end,
  ["vmap under backward"] = function(f, x)
    return by_backward(function(v) return moth.vmap(batched(f))(twice(v))[1] end, x)
  end,
  ["a pull-back under vmap"] = function(f, x) return moth.jacrev(f)(x) end,
  ["a checkpoint"] = function(f, x)
    return by_backward(function(v) return moth.checkpoint(f, v) end, x)
  end,
  ["a checkpoint under grad"] = function(f, x)
    return moth.grad(function(v) return moth.checkpoint(f, v) end)(x)
  end,
  ["a scope, under a mode"] = function(f, x)
    return by_backward(function(v) return moth.with(helpers.spy("spy", {}), moth.scope, f, v) end, x)
  end,
  ["a scope under grad"] = function(f, x)
    return moth.grad(function(v) return moth.scope(f, v) end)(x)
  end,
  ["a trace"] = function(f, x) return moth.trace(moth.grad(f), x * 0.5)(x) end,
  ["a wrapper below autograd"] = function(f, x)
    local Low = helpers.forwarding_wrapper("low", "autograd")
    return Low:unwrap(by_backward(batched(f), Low:wrap(x)))
  end,
}

local function slope_of(f)
  return function(x) return (moth.grad(f)(x) * DIRECTION):sum() end
end

--- Each gives the product of the Hessian with DIRECTION.
local SECOND = {
  ["backward of grad"] = function(f, x)
    return by_backward(function(v) return slope_of(f)(v) + v:sum() * 0 end, x)
  end,
  ["grad of grad"] = function(f, x) return moth.grad(slope_of(f))(x) end,
  ["jvp of grad"] = function(f, x) return (select(2, moth.jvp(moth.grad(f), x, DIRECTION))) end,
  ["grad of jvp"] = function(f, x)
    return moth.grad(function(v) return (select(2, moth.jvp(f, v, DIRECTION))) end)(x)
  end,
  hessian = function(f, x) return (moth.hessian(f)(x) * DIRECTION):sum({ 3, 4 }) end,
}

describe("a random program with views and writes", function()
  local x, programs = wave({ 2, 3 }, 0.3), {}

  --- A program with its derivatives, which all ways share.
  local function program(seed)
    if not programs[seed] then
      local f, code = random_program(seed)
      local second = (moth.grad(f)(x + DIRECTION * 1e-6) - moth.grad(f)(x - DIRECTION * 1e-6)) / 2e-6
      programs[seed] = { f = f, code = code, [FIRST] = differences(f, x), [SECOND] = second }
    end
    return programs[seed]
  end

  for _, ways in ipairs({ FIRST, SECOND }) do
    for name, way in pairs(ways) do
      it("agrees with finite differences for " .. name, function()
        for seed = 1, PROGRAMS do
          local case = program(seed)
          local ok, err = pcall(function() close(case[ways], way(case.f, x), 1e-5) end)
          if not ok then
            error(("seed %d:\n%s\n%s"):format(seed, case.code, type(err) == "table" and err.message or err))
          end
        end
      end)
    end
  end
end)
