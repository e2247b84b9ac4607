--- Runs a module on other tensors than its own. The substitution applies only while the call's coroutine is running,
--- so other coroutines see the module unchanged while that one is suspended.
local contexts = require("moth.internal.contexts")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local held = require("moth.internal.held")
local moth = require("moth")
local shim = require("moth.internal.blocks").shim
local tree = require("moth.nn.tree")
local twins = require("moth.nn.state").twins

--- What one call puts in the fields of one module.
---@class moth.nn.Override
---@field thread thread? nil for the main one
---@field tensors table<string, moth.Tensor>

---@param thread thread?
---@return boolean
local function is_running(thread)
  local status = thread and coroutine.status(thread)
  return status ~= "suspended" and status ~= "dead"
end

---@param module moth.nn.Module
---@param name any
---@return any
local function look_up(module, name)
  local record = getmetatable(module)
  for i = #record.overrides, 1, -1 do
    local override = record.overrides[i]
    if override.tensors[name] and is_running(override.thread) then return override.tensors[name] end
  end
  return record.fields[name]
end

--- Whether two tensors are interchangeable: the same one, or state_dict entries of one tied tensor, without grad.
---@param a moth.Tensor
---@param b moth.Tensor
---@return boolean
local function are_same(a, b)
  return a == b or twins[a] ~= nil and twins[a] == twins[b] and not (a:requires_grad() or b:requires_grad())
end

--- A tensor that layers share is replaced under all its names.
---@param module moth.nn.Module
---@param given table<string, moth.Tensor>
---@return table<moth.nn.Module, table<string, moth.Tensor>> by the module that has the field
local function overrides_for(module, given)
  local members, named, replacing, overrides = tree.tensors(module, "functional_call", tree.ALL), {}, {}, {}
  for _, member in ipairs(members) do
    named[member.name] = member.value
  end
  for name, t in entries(given) do
    local own = named[name]
    if not own then errors.raise("functional_call: the module has no parameter or buffer %s", errors.show(name)) end
    errors.check(moth.is_tensor(t), "functional_call", ("'%s'"):format(name), "a tensor", t)
    if replacing[own] and not are_same(replacing[own], t) then
      errors.raise("functional_call: '%s' is shared, and has another tensor under another name; give it once", name)
    end
    replacing[own] = t
  end
  for _, member in ipairs(members) do
    if replacing[member.value] then
      overrides[member.owner] = overrides[member.owner] or {}
      overrides[member.owner][member.field] = overrides[member.owner][member.field]
        or held.map(member.owner[member.field], function(part) return replacing[part] end)
    end
  end
  return overrides
end

---@param overrides table<moth.nn.Module, moth.nn.Override>
---@param context moth.Context
---@param ok boolean
---@return any ...
local function finish(overrides, context, ok, ...)
  for i = #contexts, 1, -1 do
    if contexts[i] == context then table.remove(contexts, i) end
  end
  for owner, override in entries(overrides) do
    local record = getmetatable(owner)
    for i = #record.overrides, 1, -1 do
      if record.overrides[i] == override then table.remove(record.overrides, i) end
    end
    if not record.overrides[1] then record.__index = record.fields end
  end
  if not ok then errors.rethrow(...) end
  return ...
end

--- Calls `fn(...)` with tensors in place of some fields of some modules.
---@param replacements table<moth.nn.Module, table<string, moth.Tensor>>
---@param fn function|table
---@return any ...
local function overriding(replacements, fn, ...)
  local thread, overrides = coroutine.running(), {}
  for owner, tensors in entries(replacements) do
    local record = getmetatable(owner)
    overrides[owner] = { thread = thread, tensors = tensors }
    record.overrides, record.__index = record.overrides or {}, look_up
    table.insert(record.overrides, overrides[owner])
  end
  local context = {
    applies = function() return is_running(thread) end,
    enter = function(...) return overriding(replacements, ...) end,
  }
  table.insert(contexts, context)
  return finish(overrides, context, errors.try(shim, fn, ...))
end

--- Calls `module(...)` with the given tensors in place of its parameters and buffers of those names.
---@param module moth.nn.Module
---@param tensors table<string, moth.Tensor> named as in `state_dict`
---@return any ...
return function(module, tensors, ...)
  errors.check(tree.is_module(module), "functional_call", "the first argument", "a module", module)
  errors.check(errors.is_table(tensors), "functional_call", "the second argument", "a table of tensors", tensors)
  return overriding(overrides_for(module, tensors), module, ...)
end
