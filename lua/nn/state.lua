--- A module's tensors as a whole: listing them by name, loading them, and converting them.
local Mismatches = require("moth.nn.mismatches")
local check_strays = require("moth.nn.strays")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local native = require("moth.internal.native")
local moth = require("moth")
local tensor = require("moth.internal.tensor")
local tree = require("moth.nn.tree")

local SAVED = { parameter = true, buffer = true }
local REPLACED = "a parameter was replaced, by to or load_state_dict, after the graph was recorded"

local state = {}

---@alias moth.nn.Load { name: string, target: moth.Tensor, value: moth.Tensor, order: integer[]? }

--- Whether the tensor is the result of a recorded op. A leaf in its place would cut the gradient off.
---@param t moth.Tensor
---@return boolean
local function has_history(t)
  local node = rawget(t, "_node")
  return node ~= nil and not node.leaf
end

--- Gives `t` the elements and the gradient of `new`, which is consumed. `t` stays the same Lua object, so that
--- optimizers, and layers that share it, follow. A graph that used the old elements can no longer be differentiated.
---@param t moth.Tensor
---@param new moth.Tensor a leaf, or without history
local function replace(t, new)
  local retired, was_wrapper, old = rawget(t, "_node"), rawget(t, "_handlers"), t._handle
  if retired then
    retired.leaf, retired.err = nil, REPLACED
  end
  if rawget(t, "_saved") then
    t._saved[1], t._saved.err = false, REPLACED
  end
  for name in entries(t) do
    if was_wrapper or tensor.is_reserved(name) then rawset(t, name, nil) end
  end
  for name, value in entries(new:keep()) do
    rawset(t, name, value)
  end
  rawset(t, "_saved", nil)
  if rawget(t, "_node") then
    t._node.leaf, t._node.hooks = t, retired and retired.hooks
  end
  new._handle = old
  tensor.adopt(new):free()
  tensor.adopt(t)
end

--- Makes a function that gives the compounds of these parts the dtype and the device that their parts have by then.
---@param members moth.nn.Member[]
---@return function
local function compound_renewer(members)
  local compounds, models = {}, {}
  local function note(t)
    if not held.is_compound(t) or models[t] then return end
    moth.map(held.declared(t), note)
    compounds[#compounds + 1], models[t] = t, held.model(t)
  end
  for _, member in ipairs(members) do
    note(member.owner[member.field])
  end
  return function()
    for _, t in ipairs(compounds) do
      local renewed = held.rebuild(models[t], held.fields(t))
      if renewed:dtype() ~= t:dtype() or renewed:device() ~= t:device() then replace(t, renewed) end
    end
  end
end

--- Makes `new` require grad if `t` does. That can fail, so callers do it for every tensor before they replace any.
local function trained_like(t, new) return t:requires_grad() and new:requires_grad_() or new end

---@param members moth.nn.Member[]
---@param device string?
---@param dtype string?
local function convert_all(members, device, dtype)
  local changes, renew_compounds = {}, compound_renewer(members)
  for _, member in ipairs(tree.distinct(members)) do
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
  renew_compounds()
end

--- Moves the parameters and buffers to a device, or converts the float ones to a dtype, or both. The arguments are
--- those of a tensor's `to`. Each tensor stays the same object, and an error changes none.
---@param self moth.nn.Module
---@param first string|{ device: string?, dtype: string? }
---@param second string|{ dtype: string? }?
---@return moth.nn.Module self
function state.convert(self, first, second)
  check_strays(self, "to")
  local members = tree.tensors(self, "to", tree.ALL)
  -- Lets a tensor's `to` parse the arguments: a dtype was given if float32 and float64 end up with the same one.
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

--- Maps the entries of a state_dict to a token, which is the same for all entries of one tied tensor.
---@type table<moth.Tensor, table>
state.twins = setmetatable({}, { __mode = "k" })

--- The parameters and buffers by name, detached but sharing the module's memory.
---@param self moth.nn.Module
---@return table<string, moth.Tensor>
function state.collect(self)
  check_strays(self, "state_dict")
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

--- A key that is the same for tensors over the same elements, such as a weight and a parameter made of its transpose,
--- and the dimensions in memory order. `assign` writes no elements, so with it each tensor is its own key.
---@param t moth.Tensor
---@param assign boolean?
---@return any key
---@return integer[]? order
local function place_of(t, assign)
  if assign or rawget(t, "_handlers") or t:layout() ~= "strided" or t:numel() == 0 then return t end
  native.settle(t, "load_state_dict")
  local order, strides, parts =
    {}, t:strides(), { t:device(), t:dtype(), tostring(native.data(native.state, t._handle)) }
  for dim = 1, t:ndim() do
    order[dim] = dim
  end
  table.sort(order, function(a, b) return strides[a] > strides[b] or strides[a] == strides[b] and a < b end)
  for _, dim in ipairs(order) do
    parts[#parts + 1] = t:size(dim) .. "*" .. strides[dim]
  end
  return table.concat(parts, " "), order
end

--- Whether two loads would give a tensor the same elements.
---@param a moth.nn.Load
---@param b moth.nn.Load
---@param dtype string? nil to take them as they are
---@return boolean
local function agree(a, b, dtype)
  local function elements(load)
    return (load.order and load.value:permute(load.order) or load.value):to(a.value:device(), dtype)
  end
  local x, y = elements(a), elements(b)
  return x:eq(y):logical_or(x:isnan():logical_and(y:isnan())):all():item()
end

--- Copies tensors in by name or, with `assign`, takes them as they are. An error leaves the module unchanged. One
--- name is enough for a tensor that is shared, as safetensors files hold it once.
---@param self moth.nn.Module
---@param tensors table<string, moth.Tensor>
---@param options { strict: boolean?, assign: boolean? }?
---@return string[] missing
---@return string[] unexpected
function state.load(self, tensors, options)
  check_strays(self, "load_state_dict")
  local members, mismatches = tree.tensors(self, "load_state_dict", SAVED), Mismatches.of(tensors)
  options = errors.options("load_state_dict", options, { strict = "boolean", assign = "boolean" })
  local given, loads, by_place = {}, {}, {}
  for _, member in ipairs(members) do
    given[member.value] = given[member.value] or tensors[member.name] ~= nil
  end
  for _, member in ipairs(members) do
    local name, target = member.name, member.value
    local value = (tensors[name] ~= nil or not given[target]) and mismatches:take(name, target:shape())
    local err = value and obstacle(target, value, options.assign)
    if err then
      mismatches:add(name, "%s", err)
    elseif value then
      local place, order = place_of(target, options.assign)
      local load, earlier = { name = name, target = target, value = value, order = order }, by_place[place]
      if not earlier then
        by_place[place], loads[#loads + 1] = load, load
      elseif not moth.no_grad(moth.scope, agree, earlier, load, not options.assign and target:dtype() or nil) then
        mismatches:add(earlier.name, "and %s are one tied tensor, but have different values; leave one out", name)
      end
    end
  end
  local missing, unexpected = mismatches:finish(options.strict ~= false)
  for _, load in ipairs(options.assign and loads or {}) do
    load.value = trained_like(load.target, load.value:detach())
  end
  local renew_compounds = compound_renewer(members)
  for _, load in ipairs(loads) do
    moth.no_grad(options.assign and replace or moth.copy_, load.target, load.value)
  end
  renew_compounds()
  return missing, unexpected
end

return state
