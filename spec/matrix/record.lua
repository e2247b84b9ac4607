--- Runs the samples through PyTorch, writes the digests of its results, and prints the elements where Moth differs.
--- usage: build/moth spec/matrix/record.lua PYTHON
local cases = require("spec.matrix.cases")
local compare = require("spec.matrix.compare")
local digest = require("spec.matrix.digest")
local input = require("moth.testing.input")
local moth = require("moth")
local reference = require("spec.support.reference")

local python = assert(arg[1], "usage: moth spec/matrix/record.lua PYTHON")

--- A value as Python's json reads it, which has NaN and Infinity, and tells 1 from 1.0.
local function encode(value)
  if type(value) == "number" then return (("%.17g"):format(value):gsub("nan", "NaN"):gsub("inf", "Infinity")) end
  if type(value) == "string" then return '"' .. value .. '"' end
  if type(value) ~= "table" then return (value == nil or type(value) ~= "boolean") and "null" or tostring(value) end
  local keys, parts = input.keys(value), {}
  for i, key in ipairs(keys) do
    parts[i] = (type(key) == "string" and encode(key) .. ":" or "") .. encode(value[key])
  end
  return (type(keys[1]) == "string" and "{%s}" or "[%s]"):format(table.concat(parts, ","))
end

local function request(case)
  local arrays, parameters = compare.read(case:tensors()), {}
  for i, array in ipairs(arrays) do
    array.is_index = case.inputs[i].is_index
  end
  for i, parameter in ipairs(case:overload().args) do
    parameters[i] = { parameter.name, parameter.type }
  end
  local args, named = case:arguments(arrays)
  named.generator = nil
  return encode({
    op = case.name,
    dtype = case.dtype,
    parameters = parameters,
    args = args,
    named = named,
    writes = case.writes,
  })
end

local list, requests, answers = {}, os.tmpname(), os.tmpname()
local file = assert(io.open(requests, "w"))
for _, name in ipairs(cases.ops()) do
  for _, case in ipairs(not cases.functional(name) and cases.usual(name) or {}) do
    if case.group.pytorch ~= false then
      local ok, text = pcall(moth.scope, request, case)
      if ok then file:write(text, "\n") end
      if not ok then print(("%s in %s: Moth raises: %s"):format(case.call, case.dtype, text)) end
      list[#list + 1] = ok and case or nil
    end
  end
end
file:close()
local status = os.execute(("%s -B spec/matrix/record.py <%s >%s"):format(python, requests, answers))
local next_answer = io.lines(answers)
os.remove(requests)
os.remove(answers)
assert(status == 0 or status == true, "record.py failed")

--- An answer is a line of "dtype|shape|values;" for each tensor.
local function decode(answer)
  local function numbers(text)
    local found = {}
    for word in text:gmatch("%S+") do
      found[#found + 1] = tonumber(word)
    end
    return found
  end
  local arrays = {}
  for dtype, shape, values in answer:gmatch("(%w+)|(.-)|(.-);") do
    arrays[#arrays + 1] = { dtype = dtype, shape = numbers(shape), values = numbers(values) }
  end
  return arrays
end

local function hold_against(case, arrays)
  local got = case:outcome(case:tensors())
  if case.group.values then return compare.shapes(arrays, got) end
  compare.values(case, arrays, got)
end

local version, calls, outcomes = next_answer(), {}, {}
for _, case in ipairs(list) do
  local answer = next_answer()
  local arrays = decode(answer)
  local ok, difference = pcall(moth.scope, hold_against, case, arrays)
  if answer:find("^!") then
    print(("%s in %s: PyTorch raises: %s"):format(case.call, case.dtype, answer:sub(2)))
  else
    if not ok then print(("%s in %s: %s"):format(case.call, case.dtype, difference)) end
    if not outcomes[case.call] then calls[#calls + 1] = case.call end
    outcomes[case.call] = outcomes[case.call] or {}
    outcomes[case.call][case.dtype] = digest.write(case, arrays)
  end
end

file = assert(io.open(digest.PATH, "w"))
file:write(
  ("# Digests of the results of PyTorch %s, written by record.lua. digest.lua has the format.\n"):format(version)
)
for _, call in ipairs(calls) do
  local texts, dtypes = {}, {}
  for _, dtype in ipairs(reference.DTYPES) do
    local text = outcomes[call][dtype]
    if text and not dtypes[text] then texts[#texts + 1] = text end
    if text then dtypes[text] = dtypes[text] and dtypes[text] .. "," .. dtype or dtype end
  end
  for i, text in ipairs(texts) do
    texts[i] = dtypes[text] .. "=" .. text
  end
  file:write(call, "\t", table.concat(texts, "\t"), "\n")
end
file:close()
print(("recorded %d cases of %d samples"):format(#list, #calls))
