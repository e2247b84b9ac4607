--- The Lua half of the built-in ops. Each other file here is a **family**, which has an **entry** for each of its ops.
--- This file defines the ops from an index that tools/index.lua makes of those entries as Moth is built. A family loads
--- when one of its composites or rules is first needed.
local composites = require("moth.internal.handler_tables").composites
local entries = require("moth.internal.entries")
local library = require("moth.internal.library")
local ops = require("moth.internal.ops")

jit.off(true, true)

--- An entry is named as `moth.op` takes it. An op needs a rule only where the default for its tags does not serve.
---@class moth.Builtin
---@field schema string? after the name, for an op that is not in C's op table
---@field tags string? of such an op, separated by spaces
---@field composite function? the op, made of other ops
---@field vjp table<string, function>|false|nil as `lib:derivative` takes it; false if the results are constants
---@field add_vjp fun(total: moth.Tensor, grad: moth.Tensor, ...)? for an op that reads a part of its first argument:
---  adds that one's gradient to `total` in place, at the cost of the part. It gets the arguments after the first
---@field vjp_ fun(grad: moth.Tensor, ...)? for an op that writes a part of its first argument: turns `grad` into that
---  one's gradient in place, likewise
---@field reads_shapes boolean? the rules use only the metadata of the tensors in the first argument, which is a list
---@field jvp function? gives the tangents of the float results; see wrappers/autograd/jvp.lua
---@field vmap moth.BatchingRule?
---@field named moth.NameRule?
---@field nested moth.NestedRule?
---@field neutral number|(fun(call: moth.Call): number)|nil a ragged row's padding, which leaves the result as it is
---@field flops (fun(out: any, ...: any): number)|"decompose"|nil "decompose" counts the composite's own ops
---@field sandbox string? the op that a mod gets in place of one that is uninitialized or has side effects
---@field lacks string? the transforms for which the op has no rule on purpose, separated by spaces

--- An overload that is a composite inherits these fields from the default overload.
local INHERITED = { "named", "nested", "neutral", "flops", "lacks" }

---@type table<string, string>, table<string, table<string, moth.Builtin>>
local family_of, loaded = {}, {}

---@param full_name string
---@return moth.Op
local function op_named(full_name)
  for _, op in ipairs(ops.sets[full_name:match("^[^.]*")]) do
    if op.full_name == full_name then return op end
  end
  error("lua/builtins has an entry for " .. full_name .. ", which is no op")
end

---@param family string
---@return table<string, moth.Builtin>
local function load(family)
  local compile, builtins = require("moth.builtins.support.common").compile, require("moth.builtins." .. family)
  for name, entry in entries(builtins) do
    if entry.composite then library.set_builtin_composite(op_named(name), entry.composite) end
    for _, rule in entries(entry.vjp or {}) do
      compile(rule)
    end
    compile(entry.add_vjp or entry.vjp_)
    for _, field in ipairs(INHERITED) do
      entry[field] = entry[field] or (builtins[name:match("^[^.]*")] or entry)[field]
    end
  end
  loaded[family] = builtins
  return builtins
end

function ops.load_entry(op)
  local name = family_of[op.full_name] and op.full_name or op.name
  return family_of[name] and (loaded[family_of[name]] or load(family_of[name]))[name]
end

--- The placeholder for every built-in composite until its family has loaded.
---@param call moth.Call
---@return any
local function load_and_run(_, call)
  call.op:rule("composite")
  return (composites.by_op[call.op.id](nil, call))
end

for _, row in ipairs(require("moth.builtins.support.index")) do
  local name, family, is_composite, schema, tags = unpack(row, 1, 5)
  local op = schema and library.define_builtin(name .. schema, tags)
  family_of[name] = family
  if is_composite then library.set_builtin_composite(op or op_named(name), load_and_run, true) end
end
