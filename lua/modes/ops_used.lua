--- Lists the built-in ops that a script runs, as a selective build takes them.
local entries = require("moth.internal.entries")
local moth = require("moth")

jit.off(true, true)

--- It is a wrapper without tensors: below all others, it also sees the ops that their handlers call.
---@class moth.OpsUsed: moth.Wrapper
---@field package _ops table<string, true>
---@field package _dtypes table<string, true>
---@field package _make boolean?
local OpsUsed = {}

---@param set table<string, true>
---@return string[]
local function sorted(set)
  local names = {}
  for name in entries(set) do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

--- Whether the backend would run the op as its parts, having no kernel for it.
---@param call moth.Call
---@param overload string
---@return boolean
local function would_split(call, overload)
  if not call.op.tags.composite then return false end
  local named = {}
  for i, arg in ipairs(call.op.args) do
    named[arg.name] = call[i]
  end
  return moth.explain(overload, next(named) and named or nil)[1].how == "composite"
end

---@param call moth.Call
function OpsUsed:fallback(call)
  local op = call.op
  local overload = op.overload == "" and op.name or op.name .. "." .. op.overload
  local splits = would_split(call, overload)
  if not op.name:find("::") then self._ops[splits and overload or op.name] = true end
  if splits then return call:decompose() end
  local result = call:forward()
  moth.map({ call:tensors(), result }, function(t)
    self._dtypes[t:dtype()] = true
    return t
  end)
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
  for name in entries(options or {}) do
    if name ~= "make" then error(("ops_used: there is no option %s; the only one is make"):format(name), 2) end
  end
  return moth.wrapper({
    name = "ops_used",
    below = "autograd",
    fallback = OpsUsed.fallback,
    list = OpsUsed.list,
    report = OpsUsed.report,
    _ops = {},
    _dtypes = {},
    _make = options and options.make,
  }) --[[@as moth.OpsUsed]]
end
