--- A **loop** is what a scan repeats. Its **body** is a graph without constants. The body's inputs are the carries, a
--- row of each of the xs, the captured tensors, and the captured numbers. Its outputs are the next carries, and then a
--- row of each stacked result. A **variant** of a loop is another that is derived from it, such as its backward pass.
local entries = require("moth.internal.entries")
local form = require("moth.graph.form")
local native = require("moth.internal.native")
local new_table = require("table.new")
local numbers = require("moth.graph.numbers")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

---@class moth.Loop
---@field body moth.Graph
---@field carries integer
---@field xs integer
---@field reverse boolean it takes the rows from the last to the first
---@field depth integer 1, plus that of the loops in its body
---@field ops moth.Op[] those of its body and of the loops in that, each once, but for the intrinsics
---@field is_random boolean
---@field has_effect boolean
---@field output_probes table<integer, integer[]>? of the body's outputs; see sizes.lua
---@field original moth.Loop? of a variant whose further results are what the derivatives of that loop need
---@field needs boolean[]? of such a variant: which tensors among the inputs may be differentiated
---@field kept integer[]? of such a variant: the positions of the carries that it stacks
---@field original_numbers any[]? of such a variant: the numbers that the original has captured
---@field line integer? where the function starts that it was last recorded from
---@field variants table<string, any>
---@field variant_count integer
---@field runner moth.Graph? the graph that has only this loop
local Loop = {}
Loop.__index = Loop

local loops = {}

---@param body moth.Graph
---@param carries integer
---@param xs integer
---@param reverse boolean
---@return moth.Loop
function loops.new(body, carries, xs, reverse)
  local self = { body = body, carries = carries, xs = xs, reverse = reverse, variants = {}, variant_count = 0 }
  self.depth, self.is_random, self.has_effect, self.ops = 1, false, false, {}
  local is_listed = {}
  for _, node in ipairs(body.nodes) do
    for _, op in ipairs(node.op.is_scan and node.args[1].ops or { node.op }) do
      if not (is_listed[op] or op.is_intrinsic) then
        self.ops[#self.ops + 1], is_listed[op] = op, true
      end
    end
    self.is_random = self.is_random or node.op.tags.random or false
    self.has_effect = self.has_effect or form.has_effect(node.op, node.args) or false
    if node.op.is_scan then self.depth = math.max(self.depth, node.args[1].depth + 1) end
  end
  return setmetatable(self, Loop)
end

--- Describes the results, as `infer` does.
---@param count integer
---@return moth.Description[]
function Loop:describe(count)
  local described = {}
  for i, output in ipairs(self.body.outputs) do
    local shape = i <= self.carries and output.shape or { count, unpack(output.shape) }
    described[i] = { shape = shape, dtype = output.dtype, device = output.device }
  end
  return described
end

--- The shapes of the results at the probe sizes, as far as they are known.
---@param count integer
---@param inputs moth.Tensor[]
---@return integer[][]
function Loop:probes(count, inputs)
  local shapes = {}
  for i, output in ipairs(self.body.outputs) do
    local row = self.output_probes and self.output_probes[i] or output.shape
    shapes[i] = i <= self.carries and native.shape(inputs[i]) or { count, unpack(row) }
  end
  return shapes
end

--- Whether a variant is the same whenever it is derived: a library's rules may change, or read Lua state.
---@return boolean
function Loop:is_settled()
  for _, op in ipairs(self.ops) do
    if not op.is_builtin or entries(op.library_rules)(op.library_rules) then return false end
  end
  return true
end

local MOST_VARIANTS = 16

--- What `derive` gives, which is kept for the same name, shapes and numbers.
---@param name string
---@param inputs moth.Tensor[]
---@param captured_numbers any[]
---@param derive fun(is_cached: boolean): any
---@return any
function Loop:variant(name, inputs, captured_numbers, derive)
  if tensor.sizes or not self:is_settled() then return (derive(false)) end
  local parts = new_table(1 + #inputs + #captured_numbers, 0)
  parts[1] = name
  for i, t in ipairs(inputs) do
    parts[i + 1] = table.concat(native.shape(t), ",", i > self.carries and i <= self.carries + self.xs and 2 or 1)
  end
  for _, number in ipairs(captured_numbers) do
    if numbers.tape_of(number) then return (derive(false)) end
    parts[#parts + 1] = ("%a"):format(numbers.plain(number))
  end
  local key = table.concat(parts, " ")
  if not self.variants[key] then
    local derived = derive(true)
    if self.variant_count == MOST_VARIANTS then
      self.variants, self.variant_count = {}, 0
    end
    self.variants[key], self.variant_count = derived, self.variant_count + 1
  end
  return self.variants[key]
end

--- Lists joined into one.
---@param ... any[]
---@return any[]
function loops.joined(...)
  local count, length = select("#", ...), 0
  for i = 1, count do
    length = length + #select(i, ...)
  end
  local all = new_table(length, 0)
  for i = 1, count do
    local list = select(i, ...)
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

---@param list any[]
---@param first integer
---@param length integer?
---@param ... integer
---@return any[] ...
local function split_from(list, first, length, ...)
  local last = length and first + length - 1 or #list
  local part = table.move(list, first, last, 1, new_table(math.max(last + 1 - first, 0), 0))
  if not length then return part end
  return part, split_from(list, last + 1, ...)
end

--- A list cut into lists of these lengths, and one of the rest.
---@param list any[]
---@param ... integer
---@return any[] ...
function loops.split(list, ...) return split_from(list, 1, ...) end

return loops
