--- Whether values agree. Tensors are read by `totable`, so that any wrapper and any device will do.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")

local abs, is_tensor = math.abs, moth.is_tensor

local close = {}

---@class moth.testing.CloseOptions
---@field rtol number? with `atol`; by default both follow the dtype
---@field atol number?
---@field equal_nan boolean?
---@field check_dtype boolean? true by default
---@field check_device boolean? true by default
---@field msg string? goes before the message

local OPTIONS = {
  rtol = "number",
  atol = "number",
  equal_nan = "boolean",
  check_dtype = "boolean",
  check_device = "boolean",
  msg = "string",
}

--- PyTorch's default tolerances. Values of other dtypes must be equal.
local TOLERANCES = {
  float16 = { rtol = 1e-3, atol = 1e-5 },
  bfloat16 = { rtol = 1.6e-2, atol = 1e-5 },
  float32 = { rtol = 1.3e-6, atol = 1e-5 },
  float64 = { rtol = 1e-7, atol = 1e-7 },
}
local EXACT = { rtol = 0, atol = 0 }

--- One comparison in progress.
---@class moth.testing.Comparison
---@field options moth.testing.CloseOptions
---@field path any[] the keys that lead to the values at hand
---@field open table<table, true?> the expected tables along that path
---@field count integer of the numbers compared
---@field wrong integer of those that differ
---@field worst { excess: number, text: string }?

---@param state moth.testing.Comparison
---@param depth integer
---@return string
local function place(state, depth)
  local parts = {}
  for i = 1, depth do
    parts[i] = ("[%s]"):format(errors.show(state.path[i]))
  end
  return depth > 0 and " at " .. table.concat(parts) or ""
end

---@param value number
---@return string
local function digits(value)
  local short = value ~= value and "nan" or ("%.9g"):format(value)
  return (value ~= value or tonumber(short) == value) and short or ("%.17g"):format(value)
end

---@param state moth.testing.Comparison
---@param actual number
---@param expected number
---@param within { rtol: number, atol: number }
---@param depth integer
local function compare_numbers(state, actual, expected, within, depth)
  state.count = state.count + 1
  if actual == expected or (state.options.equal_nan and actual ~= actual and expected ~= expected) then return end
  local gap, allowed = abs(actual - expected), within.atol + within.rtol * abs(expected)
  if gap < math.huge and gap <= allowed then return end
  local excess = gap < math.huge and gap - allowed or math.huge
  state.wrong = state.wrong + 1
  if state.worst and excess <= state.worst.excess then return end
  local text = ("expected %s, got %s%s"):format(digits(expected), digits(actual), place(state, depth))
  state.worst = { excess = excess, text = ("%s (rtol %g, atol %g)"):format(text, within.rtol, within.atol) }
end

---@param actual moth.Tensor
---@param expected moth.Tensor
---@param options moth.testing.CloseOptions
---@return string?
local function unlike(actual, expected, options)
  local shape, wanted = table.concat(actual:shape(), ", "), table.concat(expected:shape(), ", ")
  if shape ~= wanted then
    return ("expected the shape {%s}, got {%s}"):format(wanted, shape)
  elseif options.check_dtype ~= false and actual:dtype() ~= expected:dtype() then
    return ("expected %s, got %s"):format(expected:dtype(), actual:dtype())
  elseif options.check_device ~= false and actual:device() ~= expected:device() then
    return ("expected a tensor on %s, got one on %s"):format(expected:device(), actual:device())
  end
end

--- The tolerance of the coarser dtype.
---@param actual any
---@param expected any
---@return { rtol: number, atol: number }
local function tolerance_of(actual, expected)
  local a = is_tensor(actual) and TOLERANCES[actual:dtype()] or EXACT
  local b = is_tensor(expected) and TOLERANCES[expected:dtype()] or EXACT
  return a.rtol > b.rtol and a or b
end

--- Whether a loop sees all of a table's fields. An object, such as a module, may keep some behind `__index`.
local function is_plain_table(value) return type(value) == "table" and not (debug.getmetatable(value) or {}).__index end

local function is_number(value) return type(value) == "number" or errors.is_integer(value) end

local function to_lua(value)
  if not is_tensor(value) then return value end
  local elements = value:totable()
  return is_tensor(elements) and errors.raise("totable: a handler has returned a tensor") or elements
end

--- Notes the numbers that differ. Any other difference ends the comparison, and is returned.
---@param state moth.testing.Comparison
---@param within { rtol: number, atol: number }
---@param depth integer
---@return string?
local function compare(state, actual, expected, within, depth)
  if is_number(actual) and is_number(expected) then
    local a, b = assert(tonumber(actual)), assert(tonumber(expected))
    if a == b and actual ~= expected and within.rtol + within.atol == 0 then
      return ("expected %s, got %s%s"):format(errors.digits(expected), errors.digits(actual), place(state, depth))
    end
    return compare_numbers(state, a, b, within, depth)
  elseif is_tensor(actual) or is_tensor(expected) then
    local err = is_tensor(actual) and is_tensor(expected) and unlike(actual, expected, state.options)
    if err then return err .. place(state, depth) end
    within = state.options.rtol and state.options or tolerance_of(actual, expected)
    return compare(state, to_lua(actual), to_lua(expected), within, depth)
  elseif not (is_plain_table(actual) and is_plain_table(expected)) then
    if actual == expected then return nil end
    if type(actual) == "table" and type(expected) == "table" then
      return "an object agrees only with an equal one" .. place(state, depth)
    end
    return ("expected %s, got %s%s"):format(errors.show(expected), errors.show(actual), place(state, depth))
  end
  if state.open[expected] then return "the tables contain themselves" .. place(state, depth) end
  state.open[expected] = true
  for key, item in entries(expected) do
    state.path[depth + 1] = key
    local err = compare(state, actual[key], item, within, depth + 1)
    if err then return err end
  end
  state.open[expected] = nil
  for key, item in entries(actual) do
    if expected[key] == nil then
      state.path[depth + 1] = key
      return ("expected nil, got %s%s"):format(errors.show(item), place(state, depth + 1))
    end
  end
end

--- Says how two values differ, unless they agree.
---@param actual any
---@param expected any
---@param options moth.testing.CloseOptions
---@return string?
function close.difference(actual, expected, options)
  local state = { options = options, path = {}, open = {}, count = 0, wrong = 0 }
  local err = compare(state, actual, expected, options.rtol and options or TOLERANCES.float64, 0)
  if err or not state.worst then return err end
  if state.count == 1 then return state.worst.text end
  return ("%d of %d numbers differ, most of all: %s"):format(state.wrong, state.count, state.worst.text)
end

--- Raises unless `rtol` and `atol` are given together, or not at all.
---@param caller string
---@param options { rtol: number?, atol: number? }
function close.check_tolerance(caller, options)
  if (options.rtol == nil) ~= (options.atol == nil) then
    errors.raise("%s: give both rtol and atol, or neither", caller)
  end
  for _, name in ipairs({ "rtol", "atol" }) do
    errors.check((options[name] or 0) >= 0, caller, name, "0 or more", options[name])
  end
end

--- Raises unless each number is within `atol + rtol * |expected|` of the expected one, and all else is equal.
---@param actual any a tensor, a plain value, or tables of those
---@param expected any
---@param options moth.testing.CloseOptions?
function close.assert_close(actual, expected, options)
  options = errors.options("assert_close", options, OPTIONS)
  close.check_tolerance("assert_close", options)
  local err = close.difference(actual, expected, options)
  if err then errors.raise("assert_close: %s%s", options.msg and options.msg .. ": " or "", err) end
end

return close
