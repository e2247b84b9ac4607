--- Errors that blame the script's line, and the checks that the public functions share.
local entries = require("moth.internal.entries")
local modules = require("moth.internal.modules")
local native = require("moth.internal.native")

local getlocal, xpcall, blame, keep_frames = debug.getlocal, xpcall, native.blame, native.keep_frames
local is_int64 = native.is_int64

local errors = {}

--- The roles of the dispatcher's functions in the search for the line to blame. A "proxy" acts for the op's caller,
--- so the frames from it to the next "handler" are skipped. A "composite" has its boxed call as its first local.
---@type table<function, "proxy"|"handler"|"composite">
errors.roles = {}
native.roles = errors.roles

--- The innermost line that is not Moth's, and the outermost composite on the way to it.
---@param from integer? the level of the stack to start at; 2 is the caller
---@return string? position
---@return string? composite
function errors.position(from)
  local position, _, level = blame(from or 2, errors.roles)
  if level == 0 then return position, nil end
  local _, call = getlocal(level, 1)
  return position, call.op.name
end

---@param message string
---@param position string?
---@param composite string?
local function throw(message, position, composite)
  if composite and message:sub(1, #composite + 1) ~= composite .. ":" then message = composite .. ": " .. message end
  local place = modules.place and modules.place()
  if place and place.path ~= "" then message = ("%s (in the module %s)"):format(message, place.path) end
  error(position and position .. ": " .. message or message, 0)
end

--- graph/numbers.lua replaces these two, as only it makes the tracers that stand for a trace's numbers.
errors.format = string.format
function errors.is_tracer(_) return false end

--- Raises at the script's line. Never returns, so a call can stand for any value.
---@param format string
---@return any
function errors.raise(format, ...) throw(errors.format(format, ...), errors.position()) end

--- Formats a script's own error message. Without values, the message is taken literally.
---@param caller string
---@param message any
---@return string
function errors.text(caller, message, ...)
  errors.check(type(message) == "string" or type(message) == "number", caller, "the message", "a string", message)
  if select("#", ...) == 0 then return tostring(message) end
  local ok, text = pcall(errors.format, message, ...)
  return ok and text or errors.raise("%s: the values do not suit the format %s", caller, errors.show(message))
end

--- `moth.raise`: raises at the line that called the calling function, or the first above it that is not Moth's.
---@param format string
---@return any
function errors.raise_above(format, ...) throw(errors.text("raise", format, ...), errors.position(4)) end

native.raise = errors.raise

--- `pcall` for code that cleans up after an error and passes it on by `errors.rethrow`, which together keep the
--- traceback. See Note [Tracebacks] in src/lua/stack.c.
---@param fn function|table
---@return boolean ok
---@return any ...
function errors.try(fn, ...)
  return xpcall(fn --[[@as function]], keep_frames, ...)
end

---@type fun(raised: any)
errors.rethrow = native.rethrow

--- A short form of any value, for a message.
---@param value any
---@return string
function errors.show(value)
  local kind = type(value)
  if kind == "string" then return ("%q"):format(value:sub(1, 60)) end
  if errors.is_scalar(value) or kind == "nil" then return tostring(value) end
  return getmetatable(value) == native.Tensor and "a tensor" or "a " .. kind
end

--- Raises "caller: what must be wanted, got value" unless `ok`.
---@param ok any
---@param caller string
---@param what string
---@param wanted string
---@param value any
function errors.check(ok, caller, what, wanted, value)
  if not ok then errors.raise("%s: %s must be %s, got %s", caller, what, wanted, errors.show(value)) end
end

---@param value any
---@return boolean
function errors.is_callable(value)
  local metatable = type(value) ~= "function" and getmetatable(value)
  return type(value) == "function" or (type(metatable) == "table" and metatable.__call ~= nil)
end

---@param value any
---@return boolean
function errors.is_table(value) return type(value) == "table" and getmetatable(value) ~= native.Tensor end

--- Raises if a method was called with a dot.
---@param self any
---@param method string
function errors.check_self(self, method)
  if not errors.is_table(self) then errors.raise("%s: call it with a colon, as in x:%s()", method, method) end
end

--- Whether `value` is a whole number from `least` to 2^53.
---@param value any
---@param least number
---@return boolean
function errors.is_whole(value, least)
  return type(value) == "number" and value >= least and value <= 2 ^ 53 and value % 1 == 0
end

--- Whether `value` is a whole number within 2^53, or an int64 cdata.
---@param value any
---@return boolean
function errors.is_integer(value) return errors.is_whole(value, -2 ^ 53) or is_int64(value) end

--- Whether `value` is what a schema calls a Scalar.
---@param value any
---@return boolean
function errors.is_scalar(value) return type(value) == "number" or type(value) == "boolean" or is_int64(value) end

--- Turns an int64 cdata into a Lua number if that is exact, for code that takes a size or an index. Any other value
--- stays as it is.
---@param value any
---@return any
function errors.as_number(value)
  return is_int64(value) and math.abs(tonumber(value) --[[@as number]]) < 2 ^ 53 and tonumber(value) or value
end

--- Raises if a number, or one in nested lists, would lose its fraction in a tensor of `dtype`.
---@param caller string
---@param value any
---@param dtype string
function errors.check_no_fraction(caller, value, dtype)
  if not dtype:find("int") then return end
  for _, item in ipairs(errors.is_table(value) and value or {}) do
    errors.check_no_fraction(caller, item, dtype)
  end
  if (type(value) == "number" or errors.is_tracer(value)) and value % 1 > 0 then
    errors.raise("%s: %.17g does not fit in %s; round it, or convert the tensor with :to()", caller, value, dtype)
  end
end

--- All the digits of a whole number or an int64 cdata.
---@param integer any
---@return string
function errors.digits(integer)
  return type(integer) == "number" and ("%.0f"):format(integer) or tostring(integer):match("^%-?%d+")
end

--- Raises for an unknown or mistyped option. Returns whether some option is an int64 cdata where a number is wanted.
---@param options table
---@param types table<string, string>
---@return boolean
local function check_entries(caller, options, types)
  local has_int64 = false
  for name, value in entries(options) do
    if not types[name] then
      local known = {}
      for each in entries(types) do
        known[#known + 1] = tostring(each)
      end
      table.sort(known)
      local advice = known[1] and "the options are " .. table.concat(known, ", ") or "it takes none"
      errors.raise("%s: there is no option %s; %s", caller, errors.show(name), advice)
    end
    if types[name] ~= "any" and type(value) ~= types[name] then
      has_int64 = type(errors.as_number(value)) == types[name]
      errors.check(has_int64, caller, name, ("a %s"):format(types[name]), value)
    end
  end
  return has_int64
end

--- Checks a table of options against the Lua type of each, and returns it; an empty one if it is nil. Of a table with a
--- metatable it returns a copy, so that what that inherits is read once, and checked too. An int64 cdata serves
--- as a number.
---@param caller string
---@param options any
---@param types table<string, string> a type's name, or "any"
---@return table
function errors.options(caller, options, types)
  if options == nil then return {} end
  errors.check(errors.is_table(options), caller, "the options", "a table", options)
  if not check_entries(caller, options, types) and getmetatable(options) == nil then return options end
  local own, all = {}, {}
  for name, kind in entries(types) do
    own[name], all[name] = rawget(options, name), options[name]
    if kind == "number" then
      own[name], all[name] = errors.as_number(own[name]), errors.as_number(all[name])
    end
  end
  check_entries(caller, all, types)
  return setmetatable(own, { __index = all })
end

return errors
