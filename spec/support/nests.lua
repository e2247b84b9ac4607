--- Seeded random programs of what a loop nest can hold: maps, views, broadcasts, pads, joins, rolls, gathers,
--- reductions and writes. A program works at any sizes, so that one plan meets several.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local nests = {}

local MOST_ELEMENTS = 400000

--- Raises for a 0-d tensor, where the remainder is NaN: LuaJIT's interpreter and its compiler differ on a loop to NaN.
local function dim_of(t, k)
  assert(t:ndim() > 0, "a 0-d tensor has no dimension")
  return k % t:ndim() + 1
end

local function dims_of(t, k)
  local dims = {}
  for d = 1, t:ndim() do
    dims[#dims + 1] = math.floor(k / 2 ^ (d - 1)) % 2 == 1 and d or nil
  end
  return #dims > 0 and dims or nil
end

local function padded(t, dim, before, after, value)
  local widths = {}
  for d = t:ndim(), dim, -1 do
    widths[#widths + 1], widths[#widths + 2] = d == dim and before or 0, d == dim and after or 0
  end
  return t:pad(widths, "constant", value)
end

local function indices(t, dim, k)
  local size = t:size(dim)
  return ((moth.range(1, size + k % 3):to("int64") * (k % 5 + 2)):remainder(size) + 1):to(t:device()):keep()
end

--- Each takes two tensors and an integer. Those that are smooth come first, then those that jump, then the writes.
local SMOOTH = {
  function(a, b) return a + b end,
  function(a, b) return a - b * 0.5 end,
  function(a, b) return a * b:tanh() end,
  function(a, b) return a / (b * b + 1) end,
  function(a) return (a:square() + 0.5):rsqrt() end,
  function(a) return (a * a + 1) ^ -1.5 end,
  function(a, _, k) return a * (k % 4) - 1 end,
  function(a) return a:sin() end,
  function(a) return a:to("float64"):neg():to(a:dtype()) end,
  function(a, _, k) return moth.full(a:shape(), k % 3, { dtype = a:dtype(), device = a:device() }) end,
  function(a) return a:clone() end,

  function(a, b) return a:unsqueeze(1) - b:unsqueeze(2) end,
  function(a, b, k) return a:unsqueeze(dim_of(a, k) + 1) * b end,
  function(a, b, k) return a * b:select(dim_of(b, k), 1 + k % 2) end,
  function(a, _, k) return a:transpose(dim_of(a, k), -1) * 2 end,
  function(a, _, k) return a:transpose(dim_of(a, k), -1) end,
  function(a, _, k) return a:slice(dim_of(a, k), 2) - a:slice(dim_of(a, k), 1, -2) end,
  function(a, _, k) return a:slice(dim_of(a, k), 1 + k % 2, -1, 2) end,
  function(a, _, k) return a:select(dim_of(a, k), -1 - k % 2) end,
  function(a, _, k) return a:unsqueeze(1):expand({ 2 + k % 5, unpack(a:shape()) }) end,
  function(a) return a:reshape({ -1 }):neg():view(a:shape()) end,
  function(a, _, k) return padded(a, dim_of(a, k), k % 3, k % 2) end,
  function(a, _, k) return padded(a, dim_of(a, k), 1, -1, k % 2 == 0 and 2 or nil) + a end,
  function(a, _, k) return padded(a, dim_of(a, k), 0, 1) - padded(a, dim_of(a, k), 1, 0) end,
  function(a) return a:pad({ 1, 1, 1, 1 }):slice(-1, 1, -3):slice(-2, 3) * a end,
  function(a, b, k) return moth.cat({ a, b * 2 }, dim_of(a, k)) end,
  function(a, _, k) return moth.stack({ a, a * a, -a }, k % (a:ndim() + 1) + 1) end,
  function(a, _, k) return a:roll({ k % 5 - 2 }, { dim_of(a, k) }) - a end,
  function(a, _, k) return a:index_select(dim_of(a, k), indices(a, dim_of(a, k), k)) * 2 end,

  function(a, _, k) return a:sum(dim_of(a, k), k % 7 > 2) * 0.125 end,
  function(a, _, k) return a:mean(dims_of(a, k), k % 7 > 2) end,
  function(a) return a * (a:square():sum(-1, true) + 1):rsqrt() end,
  function(a, _, k) return a - a:mean(dim_of(a, k), true) end,
}
local JUMPING = {
  function(a, b) return moth.where(a:lt(b), a, -0.5 * b) end,
  function(a, b) return a:gt(0.25):to(a:dtype()) * b end,
  function(a, b) return a:relu():minimum(b) end,
  function(a) return (a * 3):clamp(-50, 50):to("int32"):remainder(3):to(a:dtype()) end,
  function(a) return a:to("bfloat16"):abs():to(a:dtype()) end,
  function(a, _, k) return (a * 2):amax(dims_of(a, k), k % 7 > 2) end,
  function(a, _, k) return (a * 2):amin(dim_of(a, k)) end,
}
local WRITES = {
  function(a, b) return a:add_(b) end,
  function(a, b) return a:copy_(b * 0.5) end,
  function(a, b, k) return a:select(dim_of(a, k), 1):mul_(0.5):sub_(b:select(dim_of(a, k), -1)) and a end,
  function(a, _, k) return a:slice(dim_of(a, k), 2):add_(a:slice(dim_of(a, k), 1, -2) * 0.5) and a end,
  function(a, _, k) return a:slice(dim_of(a, k), 1, -1, 2):fill_(k % 3) and a end,
}
local FIRST_SUM = #SMOOTH - 3

local SHAPES = {
  function(n, m) return { { n, m }, { n, m }, { m }, { n, 1 } } end,
  function(n, m, tail) return { { n, m, tail }, { n, m, tail }, { tail }, { n, m, 1 } } end,
  function(n, m, tail) return { { n * m, tail }, { n * m, tail }, { tail }, { n * m, 1 } } end,
  function(n, _, tail) return { { n, tail }, { n, tail }, { n }, {} } end,
  function(n, m, tail) return { { tail, n, m }, { n, m }, { tail, 1, m }, {} } end,
  function(n, m) return { { 5, n, 1, m }, { n, 1, m }, { m }, { 5, 1, 1, 1 } } end,
}
local SIZES = { { 70, 67 }, { 131, 290 }, { 600, 9 }, { 7, 1100 }, { 96, 64 }, { 260, 260 }, { 6, 5 } }

--- New inputs for a program, which are the same each time. `variant` chooses their sizes.
function nests.inputs(program, variant)
  local n, m = unpack(SIZES[(program.size + variant) % #SIZES + 1])
  moth.seed(program.seed)
  local inputs = {}
  for i, shape in ipairs(SHAPES[program.shapes](n, m, program.tail)) do
    inputs[i] = moth.randn(shape, { dtype = program.dtype }):to(program.device or "cpu")
  end
  if program.seed % 5 == 0 then inputs[2] = inputs[2]:transpose(1, -1):contiguous():transpose(1, -1) end
  return inputs
end

local function on_meta(t) return moth.empty(t:shape(), { dtype = t:dtype(), device = "meta" }) end

--- Whether a line has a result of a size that a test can afford.
local function fits(line, values)
  local a, b = values[line.a], values[line.b]
  if line.is_gather then return a:ndim() > 0 and a:numel() < MOST_ELEMENTS / 2 end
  local ok, result = pcall(line.step, on_meta(a), on_meta(b), line.k)
  return ok and result:numel() > 0 and result:numel() <= MOST_ELEMENTS and result:ndim() <= 5
end

--- Sums are rounded in other ways when they are fused, so nothing that jumps comes after one.
function nests.program(seed, has_writes)
  local random = helpers.new_random(seed)
  local program = { seed = seed, shapes = random(#SHAPES), size = random(#SIZES), tail = 1 + random(3) }
  program.dtype = random(4) == 1 and "float64" or "float32"
  local values, has_sums = moth.map(nests.inputs(program, 0), on_meta), false
  local length = 2 + random(12)
  while #program < length do
    local function recent() return random(3) > 1 and math.max(#values + 1 - random(2), 1) or random(#values) end
    local kind, index = random(8), random(#SMOOTH)
    local step = kind == 1 and not has_sums and JUMPING[random(#JUMPING)]
      or kind == 2 and has_writes and WRITES[random(#WRITES)]
      or SMOOTH[index]
    local line =
      { step = step, a = recent(), b = recent(), k = random(1000), is_gather = step == SMOOTH[FIRST_SUM - 1] }
    if fits(line, values) then
      local a, b = values[line.a], values[line.b]
      values[#values + 1] = line.is_gather and a or on_meta(step(on_meta(a), on_meta(b), line.k))
      program[#program + 1] = line
      has_sums = has_sums or index >= FIRST_SUM
    end
  end
  program.result = random(#values)
  return program
end

--- The program as a function of its inputs, for one variant of their sizes. It leaves out the lines that fail there.
function nests.function_of(program)
  local verdicts = {}
  return function(...)
    local values = { ... }
    local key = table.concat(values[1]:shape(), " ")
    verdicts[key] = verdicts[key] or {}
    local runs = verdicts[key]
    for i, line in ipairs(program) do
      if runs[i] == nil then runs[i] = fits(line, values) end
      local ok, result = false, nil
      if runs[i] then
        ok, result = pcall(line.step, values[line.a], values[line.b], line.k)
      end
      values[#values + 1] = ok and result or values[line.a]
    end
    return values[#values], values[program.result]
  end
end

--- The gradients of a function's results by its first three inputs.
function nests.gradient_of(fn)
  return function(a, b, c, d)
    return unpack(moth.grad(function(x)
      local last, other = fn(x[1] * 1, x[2] * 1, x[3] * 1, d * 1)
      return last:sin():sum() + other:square():mean()
    end)({ a, b, c }))
  end
end

--- Copies of the results of a call, and of its inputs afterwards.
function nests.outcome(fn, program, variant)
  return moth.scope(function()
    local inputs = nests.inputs(program, variant)
    local seen = { fn(unpack(inputs)) }
    for _, t in ipairs(inputs) do
      seen[#seen + 1] = t
    end
    return moth.map(seen, moth.clone)
  end)
end

--- Raises unless two outcomes agree, within `tolerance` times the greatest element.
function nests.compare(expected, got, tolerance, what)
  for i, want in ipairs(expected) do
    local scale = tolerance > 0 and want:abs():amax():item() + 1 or 0
    local agrees = want:dtype() == got[i]:dtype()
      and table.concat(want:shape(), " ") == table.concat(got[i]:shape(), " ")
      and want:allclose(got[i], 0, scale * tolerance, true)
    if not agrees then error(("%s: observation %d of %d differs"):format(what, i, #expected), 0) end
  end
end

--- Holds a program's compiled function against the plain one at three sizes, and against itself on other threads.
--- `then_same` may change more, after which the bits must still be the same.
function nests.check(seed, then_same)
  local program = nests.program(seed, seed % 3 ~= 0)
  local plain = nests.function_of(program)
  plain = seed % 4 == 0 and nests.gradient_of(plain) or plain
  local compiled, tolerance = moth.compile(plain), program.dtype == "float32" and 2e-4 or 1e-11
  for variant = 0, 2 do
    local what = ("seed %d, variant %d"):format(seed, variant)
    moth.configure({ threads = 1 })
    local expected, got = nests.outcome(plain, program, variant), nil
    for _ = 1, variant == 0 and 6 or 1 do
      got = nests.outcome(compiled, program, variant)
      nests.compare(expected, got, tolerance, what)
    end
    moth.configure({ threads = 2 + seed % 3 })
    nests.compare(got, nests.outcome(compiled, program, variant), 0, what .. ", on several threads")
    if then_same then
      then_same(function() nests.compare(got, nests.outcome(compiled, program, variant), 0, what .. ", generated") end)
    end
  end
  moth.configure({ threads = 0 })
end

return nests
