--- The Lua half of the built-in ops. Each other file here is a **family**, which has an **entry** for each of its ops.
--- This file defines the ops from an index that tools/index.lua makes of those entries as Moth is built. A family loads
--- when one of its composites or rules is first needed.
local composites = require("moth.internal.handler_tables").composites
local entries = require("moth.internal.entries")
local library = require("moth.internal.library")
local methods = require("moth.internal.tensor").methods
local native = require("moth.internal.native")
local new_table = require("table.new")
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
local family_of, loaded = new_table(0, 512), {}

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

local INDEX, STRIDE = require("moth.builtins.support.index"), 5

--- An op that only the index has **waits** until it is first named: C knows it, but Lua has nothing for it.
--- These give the position in the index of a waiting name's first overload, and of a waiting id; and the reverse.
---@type table<string|integer, integer>, table<integer, integer>
local waiting, id_at = new_table(512, 256), new_table(0, 256)

--- Makes the ops of a waiting name, or of the name that has a waiting id, known to Lua.
---@param key string|integer
local function admit(key)
  local name = INDEX[waiting[key]]:match("^[^.]*")
  local at = waiting[name]
  waiting[name] = nil
  while id_at[at] and INDEX[at]:match("^[^.]*") == name do
    local op = native.op(id_at[at])
    op.is_builtin, waiting[op.id] = true, nil
    ops.add(op)
    library.set_builtin_composite(op, load_and_run, true)
    at = at + STRIDE
  end
  library.publish(ops.sets[name])
end

---@param names table
---@param key any
local function admitted(names, key)
  if not waiting[key] or (type(key) == "number") ~= (names == ops.defined) then return nil end
  admit(key)
  return rawget(names, key)
end

if jit.opt then jit.on(admitted) end -- each miss among a tensor's methods comes here

function ops.admit_all()
  for at = 1, #INDEX, STRIDE do
    if waiting[id_at[at]] then admit(id_at[at]) end
  end
end

local TAGS, bits_of = native.tag_names(), {}
for at = 1, #INDEX, STRIDE do
  local name, is_composite, schema, tags = INDEX[at], INDEX[at + 2], INDEX[at + 3], INDEX[at + 4]
  family_of[name] = INDEX[at + 1]
  if schema and not bits_of[tags] then
    bits_of[tags] = 0
    for tag in tags:gmatch("%S+") do
      bits_of[tags] = bits_of[tags] + TAGS[tag]
    end
  end
  local base = schema and name:match("^[^.]*")
  if schema and not ops.sets[base] then
    id_at[at] = native.define(schema, bits_of[tags], true)
    waiting[base], waiting[id_at[at]] = waiting[base] or at, at
  elseif is_composite then
    local op = schema and library.define_builtin(schema, bits_of[tags]) or op_named(name)
    library.set_builtin_composite(op, load_and_run, true)
  end
end

for _, names in ipairs({ ops.sets, ops.defined, library.namespaces.core, methods }) do
  setmetatable(names, { __index = admitted })
end
