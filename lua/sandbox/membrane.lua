--- The boundary between a host and a mod. No table or function of the host's reaches the mod: an object goes as an
--- opaque proxy, a function wrapped, and a plain table as a copy. What is of no known kind does not go at all.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")

--- What a mod may do with one sort of object.
---@class moth.sandbox.Kind
---@field name string
---@field is fun(value: any): any
---@field get fun(self: moth.Sandbox, real: any, key: any): any returns a value for the mod
---@field set (fun(self: moth.Sandbox, real: any, key: any, value: any): any)? returns whether it is allowed
---@field is_callable boolean?

---@class moth.Sandbox
---@field moth table the mod's view of the module
---@field _kinds moth.sandbox.Kind[]
---@field _given table<any, any> for the host's objects and functions, what the mod has in their place
---@field _taken table<any, any> the inverse of `_given`
---@field _own table<any, true> on the host's side: the objects that the mod made, and the functions that it has had
---@field _model userdata has the metatable of the proxies
local Sandbox = {}
Sandbox.__index = Sandbox

local membrane = {}

local give, take

local PASSES = { ["nil"] = true, boolean = true, number = true, string = true }

---@param self moth.Sandbox
---@param convert function
local function convert_all(self, convert, ...)
  local values, count, copies = { ... }, select("#", ...), {}
  for i = 1, count do
    values[i] = convert(self, values[i], copies)
  end
  return unpack(values, 1, count)
end

--- Converts what `errors.try` returned. An error's value is converted as a result is, and raised again.
---@param self moth.Sandbox
---@param convert function
---@param ok boolean
local function convert_outcome(self, convert, ok, ...)
  if not ok then errors.rethrow(convert(self, select(1, ...), {})) end
  return convert_all(self, convert, ...)
end

---@param self moth.Sandbox
---@param value table
---@param convert function
---@param copies table<table, table>
---@return table
local function copy_table(self, value, convert, copies)
  local copy = {}
  copies[value] = copy
  for key, item in entries(value) do
    -- The runtime knows its own objects by such fields, so a table with them could pass for one.
    if convert == take and type(key) == "string" and key:find("^_") then
      errors.raise("sandbox: a table from a mod cannot have the key %s, which starts with _", errors.show(key))
    end
    copy[convert(self, key, copies)] = convert(self, item, copies)
  end
  return copy
end

---@param self moth.Sandbox
local function pair(self, real, given)
  self._given[real], self._taken[given] = given, real
end

--- A proxy holds its object in its environment, which only the debug library can reach. A weak table could not hold
--- it: an object that leads back to its proxy would never be collected.
---@param self moth.Sandbox
---@return userdata
local function new_proxy(self, real)
  for _, kind in ipairs(self._kinds) do
    if kind.is(real) then
      local proxy = debug.setfenv(newproxy(self._model), { real = real, kind = kind })
      pair(self, real, proxy)
      return proxy
    end
  end
  return errors.raise("sandbox: a mod cannot be given this %s", type(real) == "table" and "object" or type(real))
end

---@param self moth.Sandbox
---@param value any the host's
---@param copies table<table, table>
---@return any
function give(self, value, copies)
  if PASSES[type(value)] or errors.is_integer(value) then return value end
  local known = self._given[value] or copies[value]
  if known then return known end
  if type(value) == "table" and not getmetatable(value) then return copy_table(self, value, give, copies) end
  if type(value) ~= "function" then return new_proxy(self, value) end
  local function wrapped(...) return convert_outcome(self, give, errors.try(value, convert_all(self, take, ...))) end
  pair(self, value, wrapped)
  self._own[value] = true
  return wrapped
end

--- Converts a mod's value for the host. Reads tables raw, so none of the mod's code runs meanwhile.
---@param self moth.Sandbox
---@param value any the mod's
---@param copies table<table, table>
---@return any
function take(self, value, copies)
  if PASSES[type(value)] or errors.is_integer(value) then return value end
  local known = self._taken[value] or copies[value]
  if known then return known end
  if type(value) == "table" then return copy_table(self, value, take, copies) end
  if type(value) ~= "function" then errors.raise("sandbox: this %s is not from this sandbox", type(value)) end
  local function wrapped(...) return convert_outcome(self, take, errors.try(value, convert_all(self, give, ...))) end
  pair(self, wrapped, value)
  self._own[wrapped] = true
  return wrapped
end

--- Turns a value of the host's into one for the mod.
---@param value any
---@return any
function Sandbox:give(value)
  errors.check_self(getmetatable(self) == Sandbox and self, "give")
  return give(self, value, {})
end

--- Turns a value of the mod's into one for the host.
---@param value any
---@return any
function Sandbox:take(value)
  errors.check_self(getmetatable(self) == Sandbox and self, "take")
  return take(self, value, {})
end

--- The host's objects whose proxies a value of the mod's leads to.
---@param self moth.Sandbox
---@param value any
---@return any[]
function membrane.objects_in(self, value)
  local objects, pending, seen = {}, { value }, {}
  while #pending > 0 do
    local each = table.remove(pending)
    if type(each) == "userdata" then objects[#objects + 1] = self._taken[each] end
    if type(each) == "table" and not seen[each] then
      seen[each] = true
      for key, item in entries(each) do
        table.insert(pending, key)
        table.insert(pending, item)
      end
    end
  end
  return objects
end

---@type table<string, function>
local OPERATORS = {
  __add = function(a, b) return a + b end,
  __sub = function(a, b) return a - b end,
  __mul = function(a, b) return a * b end,
  __div = function(a, b) return a / b end,
  __mod = function(a, b) return a % b end,
  __pow = function(a, b) return a ^ b end,
  __unm = function(a) return -a end,
  __lt = function(a, b) return a < b end,
  __le = function(a, b) return a <= b end,
  __len = function(a) return #a end,
  __tostring = function(a) return tostring(a) end,
}

--- Fills in the metatable of the proxies.
---@param self moth.Sandbox
---@param metatable table
local function equip(self, metatable)
  ---@return any real
  ---@return moth.sandbox.Kind
  local function open(proxy) return take(self, proxy, {}), debug.getfenv(proxy).kind end

  --- Indexing a tensor runs ops, and so the host's modes, which may raise anything.
  local function access(fn, ...)
    local ok, value = errors.try(fn, self, ...)
    if not ok then errors.rethrow(give(self, value, {})) end
    return value
  end

  metatable.__metatable = "moth"
  for name, operator in entries(OPERATORS) do
    metatable[name] = give(self, operator, {})
  end
  function metatable.__index(proxy, key)
    local real, kind = open(proxy)
    return access(kind.get, real, errors.as_number(key))
  end
  function metatable.__newindex(proxy, key, value)
    local real, kind = open(proxy)
    if kind.set and access(kind.set, real, errors.as_number(key), value) then return end
    errors.raise("sandbox: a mod cannot set %s of this %s", errors.show(key), kind.name)
  end
  function metatable.__call(proxy, ...)
    local real, kind = open(proxy)
    if not kind.is_callable then errors.raise("sandbox: a %s cannot be called", kind.name) end
    return convert_outcome(self, give, errors.try(real, convert_all(self, take, ...)))
  end
end

---@param kinds moth.sandbox.Kind[]
---@return moth.Sandbox
function membrane.new(kinds)
  local self = setmetatable({ _kinds = kinds, _model = newproxy(true) }, Sandbox)
  for _, field in ipairs({ "_given", "_taken", "_own" }) do
    self[field] = setmetatable({}, { __mode = "kv" })
  end
  equip(self, getmetatable(self._model))
  return self
end

return membrane
