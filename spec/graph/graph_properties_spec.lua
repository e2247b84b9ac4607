--- Random programs with views and writes give the same bits when they are compiled, traced, lazy or plain.
local cases = require("spec.matrix.cases")
local compare = require("spec.matrix.compare")
local helpers = require("spec.support.helpers")
local lazy = require("moth.wrappers.lazy")
local moth = require("moth")

--- Each takes two 2-d tensors, a number and a small integer, and may raise if their shapes do not suit it.
local STEPS = {
  function(a, b) return a + b end,
  function(a, b) return a * b end,
  function(a, b, n) return a - b * n end,
  function(a, _, n) return a * (1 - n / 2) end,
  function(a) return a:tanh() end,
  function(a) return -a end,
  function(a, b) return moth.where(a:lt(b), a, -0.8 * b) end,
  function(a, _, n) return a:clamp(-n, 3) end,
  function(a) return a:amax(1, true) end,
  function(a, b) return a:clone():matmul(b:t():clone()):tanh() end, -- its rounding depends on the strides
  function(a) return a:to("float64") end,
  function(a) return a:to("float32") end,
  function(a) return a:clone() end,
  function(a) return a:contiguous() end,
  function(a) return moth.zeros_like(a) end,
  function(a) return a + moth.rand_like(a) end,
  function() return moth.tensor({ { 2 } }) end,
  function(a) return a:t() end,
  function(a, _, _, k) return a:narrow(1, math.min(k, a:size(1)), 1) end,
  function(a, _, _, k) return a:slice(2, k % 2 + 1, a:size(2) - 1 + k % 2) end,
  function(a) return a:reshape({ a:size(2), a:size(1) }) end,
  function(a, _, _, k) return a:chunk(2, 1)[a:size(1) > 1 and k % 2 + 1 or 1] end,
  function(a) return a:flip({ 2 }) end,
  function(a, b) return a:add_(b) end,
  function(a, b, n) return a:sub_(b * n) end,
  function(a, _, n) return a:mul_(n) end,
  function(a) return a:sin_() end,
  function(a, b) return a:copy_(b) end,
  function(a, _, n) return a:fill_(n) end,
  function(a, b) return a:masked_fill_(b:gt(0), 0.25) end,
}

--- A linear congruential generator, so that a seed means the same everywhere.
--- Two arguments, which may overlap each other or the captured tensor.
local function new_world(size, seed, overlap)
  local generator = moth.generator(seed)
  local x, y =
    moth.randn({ size, size }, { generator = generator }), moth.randn({ size, 2 * size }, { generator = generator })
  local captured = moth.randn({ size, size }, { generator = generator })
  return { x, ({ y:slice(2, 1, -1, 2), x, x:t(), captured })[overlap], captured }
end

local function run(program, x, y, captured, number, between)
  local values = { x, y, captured }
  for i, line in ipairs(program) do
    values[i + 3] = STEPS[line[1]](values[line[2]], values[line[3]], number, line[4])
    if between then values[i + 3] = between(values[i + 3], values) end
  end
  return values[#values], values[program.results[1]], values[program.results[2]]
end

local function new_program(random, size)
  local program, values = {}, new_world(size, 1, 1)
  local length = 4 + random(14)
  while #program < length do
    local function recent() return random(2) == 1 and #values + 1 - random(3) or random(#values) end
    local line = { random(#STEPS), recent(), recent(), random(3) }
    if program[1] and random(6) == 1 then line = program[random(#program)] end -- repeated work
    local ok, made = pcall(STEPS[line[1]], values[line[2]], values[line[3]], 0.5, line[4])
    if ok then
      program[#program + 1], values[#values + 1] = line, made
    end
  end
  program.results = { random(#values), random(#values) }
  return program
end

--- What a call gives and leaves behind, and what a later write to each result reaches.
local function observe(world, ...)
  local tensors, seen = { world[1], world[2], world[3], ... }, {}
  for round = 3, #tensors do
    if round > 3 then tensors[round]:add_(round) end
    for _, t in ipairs(tensors) do
      seen[#seen + 1] = (lazy:is(t) and t:eval() or t):clone()
    end
  end
  seen[#seen + 1] = moth.rand({ 1 })
  return seen
end

local function check(what, seed, expected, got)
  for i, t in ipairs(expected) do
    if t:dtype() ~= got[i]:dtype() or not t:allclose(got[i], 0, 0, true) or t:numel() ~= got[i]:numel() then
      error(("seed %d, %s: tensor %d differs"):format(seed, what, i))
    end
  end
end

local function check_seed(seed)
  local random = helpers.new_random(seed)
  local size = ({ 2, 3, 5, 70 })[random(4)] -- the last is large enough to be fused
  local program, overlap, number = new_program(random, size), random(4), ({ 2, 0.3, -1.5 })[random(3)]
  local function outcome(call)
    local world = new_world(size, seed, overlap)
    moth.seed(seed)
    return observe(world, call(world))
  end
  local expected = outcome(function(world) return run(program, world[1], world[2], world[3], number) end)

  local function recorded(record)
    return outcome(function(world)
      local before, example = world[3]:clone(), new_world(size, seed + 1, random(3))
      local replay = record(function(x, y, n) return run(program, x, y, world[3], n) end, example[1], example[2], 0.5)
      world[3]:copy_(before)
      moth.seed(seed)
      return replay(world[1], world[2], number)
    end)
  end
  local function compiled(fn, ...)
    local step = moth.compile(fn)
    step(...)
    return step
  end
  local function under_a_mode(...)
    local graph = moth.trace(...):optimize()
    return function(...) return moth.with(helpers.spy("spy", {}), graph, ...) end
  end
  check("compiled", seed, expected, recorded(compiled))
  check("op by op", seed, expected, recorded(under_a_mode))

  local function now_and_then(t, values)
    local chosen = values[random(#values)]
    if random(5) == 1 and lazy:is(chosen) then chosen:eval() end
    return t
  end
  local function wrapped(world) return run(program, lazy:wrap(world[1]), world[2], world[3], number, now_and_then) end
  local function in_a_block(world) return moth.with(lazy, run, program, world[1], world[2], world[3], number) end
  check("lazy", seed, expected, outcome(wrapped))
  check("with lazy", seed, expected, outcome(in_a_block))
end

describe("a random program", function()
  it("gives the same compiled, replayed op by op, lazy and plain", function()
    for seed = 1, tonumber(os.getenv("MOTH_SEEDS")) or 40 do
      check_seed(seed)
    end
  end)
end)

describe("each op", function()
  local function compiled(case, expected)
    if case.needs_data or case.group.plain_only or moth.op(case.name).tags.data_dependent then return end
    if case.sample.generator then return end -- a replay would go on drawing from the one that its run made
    local step = moth.compile(function(tensors) return case:run(tensors) end)
    local replaying = case:but({})
    function replaying.run(_, tensors)
      moth.seed(case.seed + 1)
      return step(tensors)
    end
    step(case:tensors())
    compare.values(case, expected, replaying:outcome(case:tensors()))
  end

  local function deferred(case, expected)
    if case.group.plain_only then return end
    compare.values(case, expected, moth.with(lazy, case.outcome, case, lazy:wrap(case:tensors())))
  end

  it("gives the same compiled and lazy", function()
    local list = {}
    for _, name in ipairs(cases.ops()) do
      for i, case in ipairs(cases.of(name, 1, 1)) do
        list[#list + 1] = (i == 1 or os.getenv("MOTH_SEEDS")) and case or nil
      end
    end
    cases.check(list, { { "compiled", compiled }, { "lazy", deferred } }, compare.expected)
  end)
end)
