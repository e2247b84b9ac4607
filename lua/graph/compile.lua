--- `moth.compile`: a cache of graphs, by what a function's arguments are like.
local entries = require("moth.internal.entries")
local Graph = require("moth.graph.graph")
local capture = require("moth.graph.capture")
local errors = require("moth.internal.errors")
local form = require("moth.graph.form")
local moth = require("moth")
local native_graph = require("moth.graph.native_graph")
local replay = require("moth.graph.replay")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.tree")

local CACHE_SIZE, DIRECT_RESULTS = 32, 4

--- A function may set up its state in one call. One that changes it in the next too is taken to do so always.
local MOST_UNSETTLED = 2

--- It declines to run while any key is included.
local nothing = assert(native_graph.program({ inputs = {}, constants = {}, steps = {}, outputs = {} }))

--- One recording. It has a `program`, or else only the plain function is right.
---@class moth.Variant
---@field program moth.graph.Program?
---@field arguments moth.Values which keeps alive the objects whose addresses its signature has
---@field results moth.Values?
---@field expired boolean? the next call records again
---@field has_run boolean?
---@field unsettled integer how many recordings in a row were of no use: they had expired by their end, or were declined
---@field used_at integer
local Variant = {}
Variant.__index = Variant

function Variant:expire()
  self.expired = self.unsettled < MOST_UNSETTLED
  if self.program then self.program:free() end
end

---@class moth.Compiled
---@field variants table<string, moth.Variant>
---@field clock integer
---@field by_wholeness boolean? a dtype has depended on whether a number is an integer
---@field direct any the last program that ran, if it takes the arguments and gives the results as they are
---@field direct_results integer?

local function identity_of(value)
  local kind = type(value)
  if kind == "string" then return ("%q"):format(value) end
  if kind == "number" then return ("%a"):format(value) end
  return (kind == "nil" or kind == "boolean" or errors.is_integer(value)) and tostring(value)
    or ("%s %p"):format(kind, value)
end

---@param structure moth.Structure
---@param parts string[]
local function sign(structure, parts)
  local keys = type(structure) == "table" and structure.keys
  parts[#parts + 1] = type(structure) == "number" and "_" or keys and "{" or identity_of(structure.fixed)
  if not keys then return end
  for i, key in ipairs(keys) do
    parts[#parts + 1] = rawequal(key, i) and "#" or identity_of(key)
    sign(structure.items[key], parts)
  end
  parts[#parts + 1] = "}"
end

--- Nil if the plain function must take these arguments.
---@param self moth.Compiled
---@param inputs (moth.Tensor|number)[]
---@param arguments moth.Values
---@return string?
local function signature_of(self, inputs, arguments)
  local grad_enabled = moth.is_grad_enabled()
  local parts = { tostring(grad_enabled) }
  for i = 1, arguments.n do
    sign(arguments.items[i] or {}, parts)
  end
  for _, input in ipairs(inputs) do
    if type(input) == "number" then
      parts[#parts + 1] = self.by_wholeness and tostring(form.is_whole(input)) or "number"
    elseif tensor.is_freed(input) or not form.is_plain(input) then
      return nil
    elseif (grad_enabled and input:requires_grad()) or rawget(input, "_grad") then
      return nil
    else
      parts[#parts + 1] = form.type_of(form.value_like(input))
    end
  end
  return table.concat(parts, " ")
end

--- Adds or replaces a variant. A full cache drops the one that was used least recently.
---@param self moth.Compiled
---@param signature string
---@param variant moth.Variant
local function remember(self, signature, variant)
  self.variants[signature] = nil
  local count, oldest = 0, nil
  for each, other in entries(self.variants) do
    count = count + 1
    if not oldest or other.used_at < self.variants[oldest].used_at then oldest = each end
  end
  if count == CACHE_SIZE then self.variants[oldest] = nil end
  self.variants[signature] = variant
end

---@param self moth.Compiled
---@param variant moth.Variant
local function note_use(self, variant)
  self.clock = self.clock + 1
  variant.used_at = self.clock
  local is_direct = variant.has_run
    and not self.by_wholeness
    and Graph.is_flat(variant.arguments)
    and Graph.is_flat(variant.results)
    and variant.results.n <= DIRECT_RESULTS
  self.direct, self.direct_results = is_direct and variant.program or nil, is_direct and variant.results.n or nil
end

---@param self moth.Compiled
---@param fn function
---@param unsettled integer of the earlier recordings for such arguments
---@return table results
local function record(self, fn, unsettled, ...)
  local inputs, arguments = Graph.flatten("compile", Graph.is_input, ...)
  local variant = setmetatable({ arguments = arguments, unsettled = unsettled, used_at = 0 }, Variant)
  local results, graph = capture(fn, variant, ...)
  if variant.expired then
    variant.unsettled = unsettled + 1
    variant:expire()
  elseif graph and unsettled < MOST_UNSETTLED then
    variant.program, variant.results = replay.program_of(graph), graph.results
    for _, input in ipairs(graph.inputs) do
      self.by_wholeness = self.by_wholeness or input.whole ~= nil
    end
  end
  local signature = signature_of(self, inputs, arguments)
  if signature then
    remember(self, signature, variant)
    note_use(self, variant)
  end
  return results
end

---@param self moth.Compiled
---@param fn function which is an upvalue of the compiled function, where escapes.lua finds it
---@return any ...
local function look_up(self, fn, ...)
  if not nothing:run() then return fn(...) end
  local inputs, arguments = Graph.flatten("compile", Graph.is_input, ...)
  local signature = signature_of(self, inputs, arguments)
  local variant = self.variants[signature]
  local outputs = variant and variant.program and replay.natively(variant.program, inputs)
  if outputs then
    variant.has_run, variant.unsettled = true, 0
  elseif variant and variant.program and not (variant.has_run or variant.expired) then
    variant.unsettled = variant.unsettled + 1
  end
  if variant then note_use(self, variant) end
  if not signature or (variant and not (variant.program or variant.expired)) then return fn(...) end
  if outputs then return unpack(tree.unflatten(variant.results, outputs), 1, variant.results.n) end
  local results = record(self, fn, variant and variant.unsettled or 0, ...)
  return unpack(results, 1, results.n)
end

jit.off(look_up, true)

--- Makes a function that does what `fn` does, by recording its ops once and replaying them, fused, in one native call.
---@generic F: function
---@param fn F
---@return F
return function(fn)
  errors.check(errors.is_callable(fn), "compile", "the argument", "a function", fn)
  local self, run = { variants = {}, clock = 0 }, nothing.run
  return function(...)
    local program, count = self.direct, self.direct_results
    if program then
      local ran, a, b, c, d = run(program, ...)
      if ran then
        if count == 1 then return a end
        if count == 0 then return end
        if count == 2 then return a, b end
        if count == 3 then return a, b, c end
        return a, b, c, d
      end
    end
    return look_up(self, fn, ...)
  end
end
