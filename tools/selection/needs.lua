--- Prints tools/selection/needs.mk: the ops that each composite runs, over all the samples of the test matrix.
--- usage: build/moth tools/selection/needs.lua, in the project's root.
local cases = require("spec.matrix.cases")
local moth = require("moth")
local ops_used = require("moth.modes.ops_used")

---@type table<string, table<string, true>>
local needs = {}
local scripted = {}

---@param name string
---@param others string[]
local function add(name, others)
  needs[name] = needs[name] or {}
  for _, other in ipairs(others) do
    needs[name][other] = other ~= name or nil
  end
end

--- Whether the case reaches an op that has no kernel.
---@param case table
---@return string? name with the overload's
local function split_op(case)
  local op = case:overload()
  local name = op.overload == "" and op.name or op.name .. "." .. op.overload
  return op.tags.composite and not (name == op.name and cases.has_kernel(name)) and name or nil
end

---@param case table
local function record(case)
  local name, used = split_op(case), ops_used()
  if not name then return end
  moth.with(used, case.run, case, case:tensors())
  scripted[name] = true
  add(name, (used:list()))
end

for _, name in ipairs(cases.all_ops()) do
  add(name, { cases.functional(name) })
  for _, case in ipairs(moth.op(name):dump():find("composite") and cases.of(name, math.huge, math.huge) or {}) do
    moth.scope(record, case)
  end
end

---@param set table<string, any>
---@return string
local function words(set)
  local list = {}
  for word in pairs(set) do
    list[#list + 1] = word
  end
  table.sort(list)
  return table.concat(list, " ")
end

print("# Written by tools/selection/needs.lua. Run `make reference` rather than edit it.\n")
print(
  "ALL_OPS := "
    .. words(needs)
    .. "\n\n# Those that only a composite runs.\nSCRIPTED_OPS := "
    .. words(scripted)
    .. "\n"
)
for name in words(needs):gmatch("%S+") do
  if next(needs[name]) then print(("NEEDS.%s := %s"):format(name, words(needs[name]))) end
end
