--- A module's tensors as a whole: listing them by name, loading them, and converting them.
local Mismatches = require("moth.internal.mismatches")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")
local tensor = require("moth.internal.tensor")
local tree = require("moth.internal.nn.tree")

local SAVED, ALL = { parameter = true, buffer = true }, { parameter = true, buffer = true, transient = true }
local REPLACED = "a parameter was replaced, by to or load_state_dict, after the graph was recorded"

local state = {}

--- Whether the tensor is the result of a recorded op. A leaf in its place would cut the gradient off.
---@param t moth.Tensor
---@return boolean
local function has_history(t)
  local node = rawget(t, "_node")
  return node ~= nil and not node.leaf
end

--- Gives `t` the elements and the gradient of `new`, which is used up. It stays the same Lua object, so that
--- optimizers, and layers that share it, follow. A graph that used the old elements can no longer be differentiated.
---@param t moth.Tensor
---@param new moth.Tensor a leaf, or without history
local function replace(t, new)
  local retired, was_wrapper, old = rawget(t, "_node"), rawget(t, "_layer"), t._handle
  if retired then
    retired.leaf, retired.name, retired.fault = nil, "a parameter", REPLACED
  end
  for name in entries(t) do
    if was_wrapper or tensor.is_reserved(name) then rawset(t, name, nil) end
  end
  for name, value in entries(new:keep()) do
    rawset(t, name, value)
  end
  if rawget(t, "_node") then t._node.leaf = t end
  new._handle = old
  tensor.adopt(new):free()
  tensor.adopt(t)
end

--- Readies `new` to replace `t`. That can fail, so it is done for all before any is replaced.
---@param t moth.Tensor
---@param new moth.Tensor
---@return moth.Tensor new
local function trained_like(t, new) return t:requires_grad() and new:requires_grad_() or new end

---@param members moth.nn.Member[]
---@param device string?
---@param dtype string?
local function convert_all(members, device, dtype)
  local changes = {}
  for _, member in ipairs(members) do
    local t = member.value
    local to_device, to_dtype = device or t:device(), t:is_floating_point() and dtype or t:dtype()
    if to_device ~= t:device() or to_dtype ~= t:dtype() then
      if has_history(t) then errors.raise("to: '%s' is not a leaf; detach it first", member.name) end
      -- From an alias, as a wrapper may hold on to the source, and `t` is about to change.
      local new = trained_like(t, tensor.alias(t):to(to_device, to_dtype))
      if (t:requires_grad() or rawget(t, "_grad")) and t.grad then new.grad = t.grad:to(to_device, to_dtype) end
      changes[#changes + 1] = { t, new }
    end
  end
  for _, change in ipairs(changes) do
    replace(change[1], change[2])
  end
end

--- Moves the parameters and buffers to a device, or converts the float ones to a dtype, or both. The arguments are
--- those of a tensor's `to`. Each tensor stays the same object, and an error changes none.
---@param self moth.nn.Module
---@param first string|{ device: string?, dtype: string? }
---@param second string|{ dtype: string? }?
---@return moth.nn.Module self
function state.convert(self, first, second)
  local members = tree.distinct(tree.tensors(self, "to", ALL))
  -- What the arguments do to two unlike tensors shows which of them were given.
  local function probe(dtype)
    return moth.empty({ 0 }, { dtype = dtype }):to(unpack(second and { first, second } or { first }))
  end
  local a, b = probe("float32"), probe("float64")
  local has_device = type(first) == "table" and first.device or type(first) == "string" and first ~= a:dtype()
  local device = has_device and a:device() or nil
  local dtype = a:dtype() == b:dtype() and a:dtype() or nil
  errors.check(a:is_floating_point(), "to", "the dtype of a module", "a float", dtype)
  moth.scope(moth.no_grad, convert_all, members, device, dtype)
  return self
end

--- The entries of a state_dict that stand for one shared tensor have the same value here.
---@type table<moth.Tensor, table>
state.twins = setmetatable({}, { __mode = "k" })

--- The parameters and buffers by name, detached. They share the module's elements.
---@param self moth.nn.Module
---@return table<string, moth.Tensor>
function state.collect(self)
  local tensors, marks = {}, {}
  for _, member in ipairs(tree.tensors(self, "state_dict", SAVED)) do
    marks[member.value] = marks[member.value] or {}
    tensors[member.name] = member.value:detach()
    state.twins[tensors[member.name]] = marks[member.value]
  end
  return tensors
end

--- Why a tensor cannot take a value of its own shape, if it cannot.
---@param target moth.Tensor
---@param value moth.Tensor
---@param assign boolean?
---@return string?
local function obstacle(target, value, assign)
  if not assign then return target:device() == "meta" and "is on meta in the module; pass { assign = true }" or nil end
  if has_history(target) then return "is not a leaf in the module" end
  if target:requires_grad() and not value:is_floating_point() then return "must be a float, got " .. value:dtype() end
end

--- Copies tensors in by name or, with `assign`, takes them as they are. It checks all before it changes any. One
--- name is enough for a tensor that is shared, as safetensors files hold it once.
---@param self moth.nn.Module
---@param tensors table<string, moth.Tensor>
---@param options { strict: boolean?, assign: boolean? }?
---@return string[] missing
---@return string[] unexpected
function state.load(self, tensors, options)
  local members, mismatches = tree.tensors(self, "load_state_dict", SAVED), Mismatches.of(tensors)
  options = errors.options("load_state_dict", options, { strict = "boolean", assign = "boolean" })
  local given, loads = {}, {}
  for _, member in ipairs(members) do
    given[member.value] = given[member.value] or tensors[member.name] ~= nil
  end
  for _, member in ipairs(members) do
    local name, target = member.name, member.value
    local value = (tensors[name] ~= nil or not given[target]) and mismatches:take(name, target:shape())
    local fault = value and obstacle(target, value, options.assign)
    if fault then
      mismatches:add(name, "%s", fault)
    elseif value then
      loads[#loads + 1] = { target, options.assign and trained_like(target, value:detach()) or value }
    end
  end
  local missing, unexpected = mismatches:finish(options.strict ~= false)
  for _, load in ipairs(loads) do
    moth.no_grad(options.assign and replace or moth.copy_, load[1], load[2])
  end
  return missing, unexpected
end

return state
