--- Turns the samples into cases, each an op with a sample and a dtype, and runs them.
--
-- A file in samples/ is a list of groups. A group is a list of samples, each the arguments of a call, and has:
--   ops         the names of its ops. An op may be in several groups, and a derived in-place form needs none
--   dtypes      by default all. The op must refuse those that none of its groups has
--   large       a function of n, which gives samples of about n elements
--   values      "random" if PyTorch gives other numbers, and "undefined" if any will do
--   gradient    "none" if the results never require grad, and "rough" if finite differences do not apply
--   needs_data  whether the results' shapes depend on elements, if these samples are not as the op's tag says
--   plain_only  true if the op refuses a wrapper
--   layouts     those to try, if the op does not take all
--   pytorch     false if PyTorch has no such call, or differs on purpose
local input = require("moth.testing.input")
local moth = require("moth")
local tree = require("moth.internal.tree")

jit.off(true, true)

local cases = {
  FAMILIES = {
    "make",
    "random",
    "pointwise",
    "reduce",
    "view",
    "copy",
    "index",
    "linalg",
    "fourier",
    "networks",
    "losses",
    "recurrence",
    "backward",
  },
  --- The groups of each op.
  groups = {},
}

for _, family in ipairs(cases.FAMILIES) do
  for _, group in ipairs(require("moth.testing.samples." .. family)) do
    group.family, group.dtypes = family, group.dtypes or input.ALL
    for name in group.ops:gmatch("%S+") do
      cases.groups[name] = cases.groups[name] or {}
      table.insert(cases.groups[name], group)
    end
  end
end

--- The names of the built-in ops.
---@return string[]
function cases.ops()
  local names = {}
  for _, name in ipairs(moth.list_ops()) do
    names[#names + 1] = not name:find("::") and name or nil
  end
  return names
end

--- The op whose samples a derived in-place form uses, and nil for any other op.
---@param name string
---@return string?
function cases.functional(name) return not cases.groups[name] and name:match("^(.*)_$") or nil end

---@param text string
---@return integer
local function hash(text)
  local value = 0
  for i = 1, #text do
    value = (value * 131 + text:byte(i)) % 2147483647
  end
  return value
end

---@class moth.testing.Case
---@field [string] any
local Case = {}
Case.__index, cases.Case = Case, Case

--- The seed follows from the sample's text, so that a new sample changes no other.
---@param name string
---@param group table
---@param sample table
---@param dtype string
---@return moth.testing.Case
local function new_case(name, group, sample, dtype)
  local text, op = input.show(sample), moth.op(name)
  local case = { name = name, op = op, group = group, sample = sample, dtype = dtype, seed = hash(text) }
  case.call, case.inputs = ("%s(%s)"):format(name, text), tree.flatten(name, sample, input.is)
  case.writes, case.is_rough = op.written_args ~= false, group.gradient == "rough"
  for _, each in ipairs(case.inputs) do
    case.is_rough = case.is_rough or each.is_rough
  end
  case.needs_data = group.needs_data or group.needs_data == nil and op.tags.data_dependent
  return setmetatable(case, Case)
end

--- Copies the case, with another op or dtype.
---@param changes { name: string?, dtype: string? }
---@return moth.testing.Case
function Case:but(changes)
  local case = new_case(changes.name or self.name, self.group, self.sample, changes.dtype or self.dtype)
  case.is_large, case.is_first, case.is_rough = self.is_large, self.is_first, self.is_rough
  return case
end

--- Draws the case's tensors, on the CPU.
---@param smooth boolean?
---@return moth.Tensor[]
function Case:draw(smooth)
  local tensors = {}
  moth.seed(self.seed)
  for i, each in ipairs(self.inputs) do
    tensors[i] = each:make(self.dtype, smooth)
  end
  return tensors
end

local latest = {}

--- Returns copies of the case's tensors. The latest case's are cached, so that they are drawn once.
---@return moth.Tensor[]
function Case:tensors()
  if latest.case ~= self then latest = { case = self, tensors = moth.unscoped(moth.scope, self.draw, self) } end
  return moth.map(latest.tensors, moth.clone)
end

--- The positional arguments and the named ones. An op that is given no tensor is told the device.
---@param tensors moth.Tensor[]
---@param device string?
---@return any[], table<string, any>
function Case:arguments(tensors, device)
  local used = 0
  local function fill(value)
    if type(value) ~= "table" then return value end
    if value == input.DTYPE then return self.dtype end
    if value == input.DEVICE then return device or "cpu" end
    if value == input.GENERATOR then return moth.generator(self.seed + 2) end
    if input.is(value) then
      used = used + 1
      return tensors[used]
    end
    local copy = {}
    for _, key in ipairs(input.keys(value)) do
      copy[key] = fill(value[key])
    end
    return copy
  end
  local args, named = {}, { device = not tensors[1] and device or nil }
  for _, key in ipairs(input.keys(self.sample)) do
    (type(key) == "string" and named or args)[key] = fill(self.sample[key])
  end
  return args, named
end

--- Calls the op, and gives its results as one list of tensors.
---@param tensors moth.Tensor[]
---@param device string?
---@return moth.Tensor[]
function Case:run(tensors, device)
  local args, named = self:arguments(tensors, device)
  local count = table.maxn(args) + (next(named) and 1 or 0)
  args[count] = next(named) and named or args[count]
  moth.seed(self.seed + 1)
  local values, results = { moth[self.name](unpack(args, 1, count)) }, {}
  for i = 1, math.max(#values, #self.op.returns) do -- another overload may have more results
    local value, declared = values[i], self.op.returns[i] or self.op.returns[1]
    if not declared.holds_tensors then value = moth.tensor(value, { dtype = "float64", device = device }) end
    for _, t in ipairs(declared.list and value or { value }) do
      results[#results + 1] = t
    end
  end
  return results
end

--- The results and, if the op writes, its tensors after them.
---@param tensors moth.Tensor[]
---@param device string?
---@return moth.Tensor[]
function Case:outcome(tensors, device)
  local results = self:run(tensors, device)
  for _, t in ipairs(self.writes and tensors or {}) do
    results[#results + 1] = t
  end
  return results
end

--- The positions of the case's tensors that get a gradient.
---@param tensors moth.Tensor[]
---@return integer[]
function Case:variables(tensors)
  local positions = {}
  for i, t in ipairs(tensors) do
    positions[#positions + 1] = t:is_floating_point() and not self.inputs[i].is_fixed and i or nil
  end
  return positions
end

--- A randomly weighted sum of the float results, or nil if there are none. Every dtype holds the weights exactly.
---@param results moth.Tensor[]
---@return moth.Tensor?
function Case:weigh(results)
  local total
  for i, t in ipairs(results) do
    if t:is_floating_point() and self.op.returns[1].holds_tensors then
      moth.seed(i)
      local weights = (moth.randint(-16, 15, t:shape(), { dtype = t:dtype() }) + 0.5) / 8
      total = (t * weights:to(t:device())):sum() + (total or 0)
    end
  end
  return total
end

--- Runs the op, and returns the weighted sum of its results. An op that writes is given copies.
---@param tensors moth.Tensor[]
---@param device string?
---@return moth.Tensor?
function Case:loss(tensors, device)
  return self:weigh(self:run(self.writes and moth.map(tensors, moth.clone) or tensors, device))
end

local function category(dtype) return dtype == "bool" and 1 or input.is_float(dtype) and 3 or 2 end

--- A case for the op's in-place form, if its result could be written into its first argument. A predicate that is
--- written into floats has no gradient.
---@param case moth.testing.Case
---@param name string
---@return moth.testing.Case?
local function in_place(case, name)
  if not input.is(case.sample[1]) then return nil end
  local shapes = moth.map(case:tensors(), function(t) return case.needs_data and t or t:to("meta") end)
  local target, result = shapes[1], case:run(shapes)[1]
  if input.show(target:shape()) ~= input.show(result:shape()) then return nil end
  case.is_rough = case.is_rough or not result:is_floating_point()
  return category(result:dtype()) <= category(target:dtype()) and case:but({ name = name }) or nil
end

--- The dtypes of a group's sample: float32 if the op takes it, and for a `breadth` of 2 another, which varies.
---@param group table
---@param call string
---@param breadth number|string
---@return string[]
local function dtypes_for(group, call, breadth)
  local dtypes = group.dtypes
  if type(breadth) == "string" then return { table.concat(dtypes, " "):match("%f[%w]" .. breadth .. "%f[%W]") } end
  if breadth >= #dtypes then return dtypes end
  local main = dtypes[#dtypes] == "float64" and #dtypes - 1 or #dtypes
  return breadth > 1 and { dtypes[(main + hash(call) % (#dtypes - 1)) % #dtypes + 1], dtypes[main] } or { dtypes[main] }
end

--- An op's cases. `first` and `rest` are the breadths for each group's first sample and for its others: 1, 2,
--- math.huge for every dtype, or the name of one. With `n`, they are the large samples of that size.
---@param name string
---@param first number|string
---@param rest number|string
---@param n integer?
---@return moth.testing.Case[]
function cases.of(name, first, rest, n)
  local functional, list = cases.functional(name), {}
  for _, group in ipairs(cases.groups[functional or name] or {}) do
    for i, sample in ipairs(not n and group or group.large and group.large(n) or {}) do
      for _, dtype in ipairs(dtypes_for(group, name .. input.show(sample), i == 1 and first or rest)) do
        local case = new_case(functional or name, group, sample, dtype)
        case.is_large, case.is_first = n ~= nil, i == 1
        if functional then case = moth.scope(in_place, case, name) end
        list[#list + 1] = case
      end
    end
  end
  return list
end

return cases
