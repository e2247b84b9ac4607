--- An optimizer's state as one flat table of tensors, which moth.save can write. Users keep such files, so the names
--- in it, which docs/training.md lists, must go on loading.
local Mismatches = require("moth.nn.mismatches")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")

local saved = {}

---@param value number|boolean|number[]
---@return moth.Tensor
local function stored(value) return moth.tensor(value, { dtype = type(value) == "boolean" and "bool" or "float64" }) end

--- The dtype of a parameter's state: a 16-bit float would lose the small terms of an average.
---@param parameter moth.Tensor
---@return string
function saved.state_dtype(parameter) return parameter:element_size() == 2 and "float32" or parameter:dtype() end

---@param self moth.optim.Optimizer
---@return table<string, moth.Tensor>
function saved.collect(self)
  local tensors, index = {}, 0
  local function add_options(prefix, options)
    for name in entries(self._rule.defaults) do
      if rawget(options, name) ~= nil then tensors[prefix .. name] = stored(options[name]) end
    end
  end
  add_options("defaults.", self)
  for i, group in ipairs(self.param_groups) do
    local prefix = ("param_groups.%d."):format(i - 1)
    add_options(prefix, group)
    tensors[prefix .. "size"] = moth.tensor(#group.params, { dtype = "int64" })
    for _, parameter in ipairs(group.params) do
      for name, value in entries(self._states[parameter] or {}) do
        local copy = moth.is_tensor(value) and value:clone() or moth.tensor(value, { dtype = "int64" })
        tensors[("state.%d.%s"):format(index, name)] = copy
      end
      index = index + 1
    end
  end
  return tensors
end

--- Reads the options under a prefix. A group's are optional, and the optimizer's defaults are required.
---@param rule moth.optim.Rule
---@param tensors table<string, moth.Tensor>
---@param mismatches moth.Mismatches
---@param prefix string
---@param inherited table
---@return table
local function read_options(rule, tensors, mismatches, prefix, inherited)
  local names, options = {}, setmetatable({}, { __index = inherited })
  for name in entries(rule.defaults) do
    names[#names + 1] = (inherited == rule.defaults or tensors[prefix .. "." .. name] ~= nil) and name or nil
  end
  table.sort(names)
  for _, name in ipairs(names) do
    local like = stored(rule.defaults[name])
    local t = mismatches:take(prefix .. "." .. name, like:shape())
    if t then options[name] = t:to("cpu", like:dtype()):totable() end
  end
  local err = rule.check(options)
  if err then mismatches:add(prefix .. ":", "%s", err) end
  return options
end

--- A parameter has no state before its first step, and all of it afterwards. Only a master copy, and the buffers
--- that the rule says are optional, may be absent.
---@param rule moth.optim.Rule
---@param options table those of its group
---@param tensors table<string, moth.Tensor>
---@param mismatches moth.Mismatches
---@param prefix string
---@param parameter moth.Tensor
---@return table
local function read_state(rule, options, tensors, mismatches, prefix, parameter)
  local state, started = {}, rule.counts_steps and tensors[prefix .. "step"] ~= nil
  for _, name in ipairs(rule.buffers) do
    started = started or tensors[prefix .. name] ~= nil
  end
  local names = {}
  for _, name in ipairs(started and rule.buffers or {}) do
    local is_absent = rule.optional and rule.optional[name] and tensors[prefix .. name] == nil
    names[#names + 1] = not is_absent and name or nil
  end
  names[#names + 1] = tensors[prefix .. "master"] ~= nil and "master" or nil
  local is_whole, has_float16 = true, false
  for _, name in ipairs(names) do
    local t = mismatches:take(prefix .. name, parameter:shape())
    -- A parameter on meta is yet to be loaded, and its first step will bring the state to it.
    local device = t and parameter:device() == "meta" and t:device() or parameter:device()
    state[name] = t
      and t:detach():to(device, name == "master" and "float32" or saved.state_dtype(parameter), { copy = true }):keep()
    is_whole, has_float16 = is_whole and t ~= nil, has_float16 or t ~= nil and t:dtype() == "float16"
  end
  local step = started and rule.counts_steps and mismatches:take(prefix .. "step", {})
  state.step = step and step:item() or nil
  if step and not errors.is_whole(state.step, 0) then
    mismatches:add(prefix .. "step", "must be an integer from 0, got %s", tostring(state.step))
  elseif step and is_whole and has_float16 and rule.mend then
    rule.mend(options, state)
  end
  return state
end

---@param self moth.optim.Optimizer
---@param tensors table<string, moth.Tensor>
function saved.load(self, tensors)
  local rule, mismatches, states, index = self._rule, Mismatches.of(tensors), {}, 0
  local options = { [self] = read_options(rule, tensors, mismatches, "defaults", rule.defaults) }
  for i, group in ipairs(self.param_groups) do
    local prefix = "param_groups." .. (i - 1)
    options[group] = read_options(rule, tensors, mismatches, prefix, options[self])
    local size = mismatches:take(prefix .. ".size", {})
    if size and size:item() ~= #group.params then
      mismatches:add(prefix .. ".size", "is %s, but the group has %d parameters", tostring(size:item()), #group.params)
    end
    for _, parameter in ipairs(group.params) do
      states[parameter] = read_state(rule, options[group], tensors, mismatches, "state." .. index .. ".", parameter)
      index = index + 1
    end
  end
  mismatches:finish(true)
  self._states = states
  for holder, values in entries(options) do
    for name in entries(rule.defaults) do
      holder[name] = rawget(values, name)
    end
  end
end

return saved
