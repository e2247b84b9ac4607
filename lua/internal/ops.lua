--- The ops that exist, and the one description that Lua has of each.
---
--- An **op** is one overload, such as `to.device`. The overloads of one name form an **overload set**. C supplies a few
--- fields of every op at start-up, and the parsed schema when the op is first used. An op is also the metatable of its
--- boxed calls.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local new_table = require("table.new")

--- An argument or a result.
---@class moth.Parameter
---@field name string?
---@field type string as the schema writes it
---@field kind string the type without its marks, such as "Tensor", "Tensor|Scalar" or "dim"; "object" for a class
---@field class string? the name of that class
---@field holds_tensors boolean
---@field optional boolean
---@field list boolean
---@field optional_items boolean
---@field written boolean
---@field keyword_only boolean
---@field default any
---@field alias string? the letter in `Tensor(a)`
---@field view_of integer? of a result: the position of the argument whose memory it may share

---@class moth.Op
---@field id integer
---@field name string
---@field overload string empty for the default one
---@field full_name string as `moth.op` takes it
---@field arg_count integer
---@field result_count integer
---@field is_builtin boolean?
---@field is_method boolean its first argument is a tensor
---@field is_composite boolean?
---@field is_plain boolean it returns one tensor, and needs no list, string or table
---@field is_sized boolean as `is_plain`, except that its second argument is a list of integers
---@field is_quick boolean? its calls may try the FFI entry
---@field takes_sizes boolean? its calls may try the FFI entry with a list
---@field functional integer? of a derived in-place form: the id of the op that it comes from
---@field source string?
---@field is_scan boolean? see graph/scan/op.lua
---@field skips_zeros boolean? its derivative takes false for the gradient of an unused result
---@field schema string this field and those below are set on first use
---@field args moth.Parameter[]
---@field returns moth.Parameter[]
---@field tags table<string, true>
---@field defaults any[]
---@field holds_tensors boolean[] for each argument
---@field tensor_args integer[] the positions of the arguments that can hold tensors
---@field dim_args integer[] the positions of those that are dimensions
---@field written_args integer[]|false
---@field returned_args table<integer, integer> for a result that is a written argument: its position
---@field has_list boolean some argument is a list
---@field many_tensors boolean some tensors may be in a list, or after the third argument
---@field is_small boolean it is built in, has at most four arguments, writes none, and has not `many_tensors`
---@field returns_tensor boolean it returns one tensor, and nothing else
---@field returns_new_tensor boolean `returns_tensor`, and the op writes no argument
---@field gives_view boolean it is built in, and its result may be a view of its first argument, or a list of such
---@field plans table<integer, moth.Plan> autograd's
---@field library_rules table<string, { rule: any }[]> by transform, the newest last
---@field entry moth.Builtin|false what lua/builtins has for it; false until a rule is asked for
local Op = {}
Op.__index = Op

--- An overload set outlasts its ops, so a function that a script holds works again once a closed library is redefined.
---@class moth.OverloadSet
---@field name string
---@field call function? what scripts call
---@field is_native boolean? a native library has had an op in it
---@field [integer] moth.Op

local ops = {
  ---@type table<string, moth.OverloadSet>
  sets = new_table(0, 512),
  --- The ops that exist now, by id. Some may not have their schema parsed yet.
  ---@type table<integer, moth.Op>
  defined = new_table(1024, 0),
  --- Any op by its id, with its schema parsed.
  ---@type table<integer, moth.Op>
  by_id = native.calls,
  --- What every boxed call can do.
  call_methods = {},
  --- The composites that a selective build has left out.
  ---@type table<string, true>
  left_out = {},
  --- Loads a built-in op's entry. lua/builtins sets this, in a build that has it.
  ---@type (fun(op: moth.Op): moth.Builtin?)?
  load_entry = nil,
  --- Completes `sets` and `defined`, which get most composites only as those are looked up; see lua/builtins.
  ---@type function?
  admit_all = nil,
  --- Revises what `infer` gives, while a trace has dynamic sizes.
  ---@type function?
  on_infer = nil,
}

---@param op moth.Op with the parsed schema from C
---@return moth.Op
local function complete(op)
  op.tensor_args, op.dim_args, op.holds_tensors, op.returned_args, op.defaults = {}, {}, {}, {}, new_table(4, 0)
  op.written_args, op.has_list, op.many_tensors, op.library_rules, op.entry = false, false, false, {}, false
  op.tags.composite = op.is_composite
  local aliased = {}
  for i, arg in ipairs(op.args) do
    op.holds_tensors[i], op.defaults[i], op.has_list = arg.holds_tensors, arg.default, op.has_list or arg.list
    op.many_tensors = op.many_tensors or arg.holds_tensors and (arg.list or i > 3)
    if arg.holds_tensors then table.insert(op.tensor_args, i) end
    if arg.kind == "dim" then table.insert(op.dim_args, i) end
    if arg.alias then aliased[arg.alias] = aliased[arg.alias] or i end
    if arg.written then
      op.written_args = op.written_args or {}
      table.insert(op.written_args, i)
    end
  end
  for i, result in ipairs(op.returns) do
    result.view_of = aliased[result.alias]
    op.returned_args[i] = result.written and result.view_of or nil
  end
  op.returns_tensor = op.result_count == 1 and op.returns[1].kind == "Tensor" and not op.returns[1].list
  op.returns_new_tensor = op.returns_tensor and not op.written_args
  op.is_small = op.is_builtin and op.arg_count <= 4 and not (op.many_tensors or op.written_args) or false
  op.gives_view = op.is_builtin
      and not op.written_args
      and op.result_count == 1
      and op.returns[1].view_of == 1
      and op.name ~= "detach"
    or false
  op.plans = {}
  local of_calls = { op = op, n = op.arg_count }
  for name, method in entries(ops.call_methods) do
    of_calls[name] = method
  end
  return setmetatable(rawset(op, "__index", of_calls), Op)
end

setmetatable(ops.by_id, {
  __index = function(by_id, id)
    by_id[id] = complete(native.describe_op(id, ops.defined[id]))
    return by_id[id]
  end,
})

---@param op moth.Op
---@return moth.OverloadSet
function ops.add(op)
  local set = ops.sets[op.name] or { name = op.name }
  ops.sets[op.name], ops.defined[op.id], set[#set + 1] = set, op, op
  return set
end

-- What runs once for each op at start-up would take longer to compile than to run, and use the host's trace cache.
jit.off(true)
jit.off(ops.add)
for _, op in ipairs(native.builtin_ops()) do
  ops.add(op)
end

--- The overloads that a name stands for: all of "to", or the one of "to.device".
---@param name string
---@return moth.Op[]
function ops.matching(name)
  native.catch_up()
  local base, overload = name:gsub("^core::", ""):match("^([^.]*)%.?(.*)$")
  local found = {}
  for _, op in ipairs(ops.sets[base] or found) do
    if overload == "" or op.overload == overload then found[#found + 1] = ops.by_id[op.id] end
  end
  return found
end

--- The one overload that a name stands for. Without an overload's name, that is the default one, or else the first.
---@param caller string
---@param name any such as "add", "to.device" or "game::damp"
---@return moth.Op
function ops.find(caller, name)
  errors.check(type(name) == "string", caller, "the op's name", "a string", name)
  local found = ops.matching(name)
  for _, op in ipairs(found) do
    if op.overload == "" then return op end
  end
  return found[1] or errors.raise("%s: there is no op %s", caller, errors.show(name))
end

--- The names of all ops, sorted.
---@return string[]
function ops.list()
  native.catch_up()
  if ops.admit_all then ops.admit_all() end
  local names = {}
  for name, set in entries(ops.sets) do
    if set[1] then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

---@param value any
---@return boolean
function ops.is_op(value) return getmetatable(value) == Op end

---@return moth.Op
local function checked(op, caller)
  return ops.is_op(op) and op or errors.raise("%s: call it on an op, with a colon", caller)
end

--- The op's schemas, and all that is registered for them, as text.
---@return string
function Op:dump() return require("moth.internal.explain").dump(checked(self, "dump").name) end

local NO_ENTRY = {}

--- The op's rule for a transform: the newest that a library has given, or else the built-in one.
---@param transform string
---@return any rule
---@return true? is_from_library
function Op:rule(transform)
  local given = checked(self, "rule").library_rules[transform]
  if given and given[1] then return given[#given].rule, true end
  self.entry = self.entry or self.is_builtin and ops.load_entry and ops.load_entry(self) or NO_ENTRY
  return self.entry[transform]
end

--- Whether a library has given the op a derivative, which decomposing the op above autograd would lose.
---@return boolean
function Op:has_derivative()
  local given = checked(self, "has_derivative").library_rules.vjp
  return given ~= nil and given[1] ~= nil
end

--- A tensor's metadata.
---@class moth.Description
---@field shape integer[]
---@field dtype string
---@field device string

--- Checks arguments, which are all given in schema order, and describes what the op would return for them: one
--- tensor, or a list. No handler runs.
---@return any
function Op:infer(...)
  local described, device = native.infer(checked(self, "infer").id, ...)
  described = described or require("moth.internal.infer")(self, device, ...)
  return ops.on_infer and ops.on_infer(self, described, ...) or described
end

return ops
