--- Finds out whether a function has stored a tensor of its own, as `state = state or moth.zeros(...)` does. A replay
--- would store nothing, and would make the tensor anew.
--
-- Lua cannot report such an assignment, so this searches all that the function can reach.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")
local tensor = require("moth.internal.tensor")
local util = require("jit.util")

jit.off(true, true)

local getinfo, getmetatable, getupvalue, type = debug.getinfo, debug.getmetatable, debug.getupvalue, type

--- By these, a function reaches globals that it does not name.
local REACH_ALL = { getfenv = true, load = true, loadstring = true, loadfile = true, dofile = true }

--- Visits the globals and the modules that a function, or one inside it, has the name of among its constants. That
--- spares the search the rest of a game.
---@param code any a function or a prototype
---@param globals table
---@param visit fun(item: any)
local function visit_named(code, globals, visit)
  for i = 1, util.funcinfo(code).gcconsts do
    local constant = util.funck(code, -i)
    if type(constant) == "string" then
      visit(REACH_ALL[constant] and globals or rawget(globals, constant))
      visit(package.loaded[constant])
    elseif type(constant) == "proto" then
      visit_named(constant, globals, visit)
    end
  end
end

--- Of one of Moth's, such as `vmap` makes, only the functions and modules that it calls are the script's business.
---@param fn function
---@param visit fun(item: any)
---@return table? globals of a script's function
local function open_function(fn, visit)
  local info = getinfo(fn, "Su")
  local is_scripts = info.what ~= "C" and not info.source:find("^=moth/")
  for i = 1, info.nups do
    local _, value = getupvalue(fn, i)
    if is_scripts or type(value) == "thread" or errors.is_callable(value) then visit(value) end
  end
  if not is_scripts then return nil end
  visit(getmetatable(getfenv(fn)))
  visit_named(fn, getfenv(fn), visit)
  return getfenv(fn)
end

--- A coroutine that is running has the recording itself on its stack.
---@param thread thread
---@param visit fun(item: any)
local function open_coroutine(thread, visit)
  local level = 0
  while coroutine.status(thread) == "suspended" and getinfo(thread, level, "") do
    visit(getinfo(thread, level, "f").func)
    for i = 1, math.huge do
      local name, value = debug.getlocal(thread, level, i)
      if not name then break end
      visit(value)
    end
    level = level + 1
  end
end

--- A sandbox's proxy has its object in its environment; see membrane.lua.
---@param value userdata
---@param visit fun(item: any)
local function open_userdata(value, visit)
  visit(getmetatable(value))
  visit(rawget(debug.getfenv(value) or {}, "real"))
end

---@param holder table
---@param visit fun(item: any)
local function open_table(holder, visit)
  local is_tensor = tensor.is_tensor(holder)
  for key, item in entries(holder) do
    if type(key) == "table" then visit(key) end
    if type(item) ~= "number" and not (is_tensor and tensor.is_reserved(key)) then visit(item) end
  end
  if not is_tensor then visit(getmetatable(holder)) end
end

local OPENERS = { table = open_table, thread = open_coroutine, userdata = open_userdata, ["function"] = open_function }

---@param roots any[] the function, and whatever else it runs or is given
---@param is_own fun(t: moth.Tensor): boolean
---@return boolean
return function(roots, is_own)
  local queue, count, environments = { roots }, 1, {}
  local seen = { [moth] = true, [package] = true, [package.loaded] = true } -- which lead to Moth's own tables
  local function visit(item)
    if OPENERS[type(item)] and not seen[item] then
      count = count + 1
      queue[count], seen[item] = item, true
    end
  end
  for _, item in ipairs(queue) do
    if tensor.is_tensor(item) and is_own(item) then return true end
    local globals = OPENERS[type(item)](item, visit)
    if globals and not environments[globals] then
      environments[globals] = true
      -- Code that cannot be seen, such as the method of a C struct, may have set a global.
      for _, global in entries(globals) do
        if tensor.is_tensor(global) then visit(global) end
      end
    end
  end
  return false
end
