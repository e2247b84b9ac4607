--- Lists the built-in ops that a script runs, as a selective build takes them.
local modes = require("moth.modes")
local moth = require("moth")

jit.off(true, true)

--- This key is a wrapper without tensors. It ranks below all others, and so also sees the ops that their handlers call.
---@class moth.OpsUsed: moth.Wrapper
---@field package _ops table<string, true>
---@field package _dtypes table<string, true>
---@field package _make boolean?
local OpsUsed = {}

---@param set table<string, true>
---@return string[]
local function sorted(set)
  local names = { (next(set)) }
  for i, name in ipairs(names) do
    names[i + 1] = next(set, name)
  end
  table.sort(names)
  return names
end

--- Whether the backend would decompose the op, having no kernel for it. `moth.graph.has_parts` asks what a
--- graph should hold, so it keeps an op on a sparse tensor whole, and passes over a kernel that is written in Lua.
---@param call moth.Call
---@param overload string
local function would_decompose(call, overload)
  if not call.op.tags.composite then return false end
  local named = {}
  for i, arg in ipairs(call.op.args) do
    named[arg.name] = call[i]
  end
  return moth.explain(overload, next(named) and named or nil)[1].how == "composite"
end

--- Whether the op computes in float32 although none of its tensors is a float, as `integers:eq(0.5)` does.
---@param call moth.Call
local function is_promoted_by_fraction(call)
  local has_fraction = false
  for i = 1, call.n do
    local value = call[i]
    if moth.is_tensor(value) and value:is_floating_point() then return false end
    has_fraction = has_fraction or type(value) == "number" and (value % 1 ~= 0 or math.abs(value) > 2 ^ 53)
  end
  return has_fraction
end

---@param self moth.OpsUsed
---@param call moth.Call
local function note(self, call)
  local op = call.op
  local overload = op.overload == "" and op.name or op.name .. "." .. op.overload
  local decomposes = would_decompose(call, overload)
  if not op.name:find("::") then self._ops[decomposes and overload or op.name] = true end
  if decomposes then return call:decompose() end
  local result = call:forward()
  moth.map({ call:tensors(), result }, function(t) self._dtypes[t:dtype()] = true end)
  if op.tags.pointwise and is_promoted_by_fraction(call) then self._dtypes.float32 = true end
  return result
end

--- The ops so far, and the dtypes of their tensors.
---@return string[] ops
---@return string[] dtypes
function OpsUsed:list() return sorted(self._ops), sorted(self._dtypes) end

function OpsUsed:report()
  local ops, dtypes = self:list()
  local format = self._make and 'OPS="%s" DTYPES="%s"' or "%s"
  print(format:format(table.concat(ops, " "), dtypes[1] and table.concat(dtypes, " ") or "float32"))
end

--- With `make`, the report is the arguments of make, the dtypes too.
---@param options { make: boolean? }?
---@return moth.OpsUsed
return function(options)
  options = modes.check_options("ops_used", options, { make = "boolean" })
  local key = moth.wrapper({ name = "ops_used", below = "autograd", fallback = note }) --[[@as moth.OpsUsed]]
  key._ops, key._dtypes, key._make = {}, {}, options.make
  return modes.add_methods(key, OpsUsed)
end
