--- The ops that exist, by name and by id, and what scripts may know of each.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local foreign = require("moth.internal.foreign")
local new_table = require("table.new")

---@class moth.Parameter
---@field name string?
---@field type string as the schema writes it
---@field optional boolean
---@field list boolean
---@field written boolean
---@field keyword_only boolean
---@field default any

--- One overload of an op.
---@class moth.Op
---@field name string
---@field overload string empty for the default one
---@field schema string
---@field args moth.Parameter[]
---@field returns moth.Parameter[]
---@field tags table<string, true>
local Op = {}
Op.__index = Op

--- The little that is known of every op at start-up.
---@class moth.Outline
---@field id integer
---@field name string
---@field overload string
---@field arg_count integer
---@field result_count integer
---@field plain boolean it returns one tensor, and needs no list, string or table
---@field sized boolean the same, but that its second argument, and no other, is a list of integers
---@field method boolean
---@field functional integer? of a derived in-place form: the id of the op that it comes from
---@field source string?
---@field composite boolean?
---@field is_quick boolean? set if its calls may try the FFI entry
---@field takes_sizes boolean? set if they may do so with a list

--- The rest, worked out on first need. It is also the metatable of the op's calls.
---@class moth.OpDetails
---@field id integer
---@field op moth.Op
---@field tensor_args integer[] the positions of the arguments that can hold tensors
---@field holds_tensors boolean[] the same, for each argument
---@field written_args integer[]?
---@field returned_args table<integer, integer> for a result that is a written argument: its position
---@field result_types string[] without lists and options
---@field returns_tensor boolean one, and nothing else
---@field returns_new_tensor boolean and it is not in place
---@field defaults any[]
---@field has_list boolean?
---@field many_tensors boolean? some may be in a list, or after the third argument
---@field is_quick boolean?
---@field takes_sizes boolean?
---@field __index table

--- The overloads of one name, in order. It outlasts them, so that a function of the op that a script holds
--- follows when a library is closed and defined again.
---@class moth.Family
---@field name string
---@field entry function?
---@field is_native boolean? a native library has had an op in it
---@field [integer] moth.Outline

local ops = {
  ---@type table<string, moth.Family>
  families = {},
  ---@type table<integer, moth.Outline>
  outlines = {},
  ---@type table<integer, moth.OpDetails>
  details = foreign.calls,
  --- What every boxed call can do.
  call_methods = {},
  --- The rules that libraries have given, newest last.
  ---@type table<integer, { rules: table<string, function> }[]>
  derivatives = {},
  --- The composites that a selective build has left out.
  ---@type table<string, true>
  left_out = {},
}

---@type table<moth.Op, integer>
local ids = setmetatable({}, { __mode = "k" })

---@param id integer
---@return moth.OpDetails
local function work_out(id)
  local op, outline = foreign.describe_op(id), ops.outlines[id]
  local details = { id = id, op = op, tensor_args = {}, holds_tensors = {}, returned_args = {}, result_types = {} }
  details.is_quick, details.takes_sizes, details.defaults = outline.is_quick, outline.takes_sizes, new_table(4, 0)
  outline.source, op.source = outline.source or op.source, nil
  op.tags.composite = outline.composite
  local written = {}
  for i, arg in ipairs(op.args) do
    details.holds_tensors[i] = arg.base:find("^Tensor") ~= nil
    if details.holds_tensors[i] then
      table.insert(details.tensor_args, i)
      details.many_tensors = details.many_tensors or arg.list or i > 3
    end
    details.defaults[i], details.has_list = arg.default, details.has_list or arg.list
    if arg.written then
      details.written_args = details.written_args or {}
      table.insert(details.written_args, i)
      written[arg.alias] = i
    end
    arg.base, arg.alias = nil, nil
  end
  for i, result in ipairs(op.returns) do
    details.result_types[i], details.returned_args[i] = result.base, result.written and written[result.alias] or nil
    result.base, result.alias = nil, nil
  end
  details.returns_tensor = #op.returns == 1 and details.result_types[1] == "Tensor" and not op.returns[1].list
  details.returns_new_tensor = details.returns_tensor and not details.written_args
  ids[op] = id
  details.__index = { op = setmetatable(op, Op), n = #op.args }
  for name, method in entries(ops.call_methods) do
    details.__index[name] = method
  end
  return details
end

setmetatable(ops.details, {
  __index = function(details, id)
    details[id] = work_out(id)
    return details[id]
  end,
})

---@param outline moth.Outline
---@return moth.Family
function ops.add(outline)
  local family = ops.families[outline.name] or { name = outline.name }
  ops.families[outline.name], ops.outlines[outline.id], family[#family + 1] = family, outline, outline
  return family
end

-- What runs once for each op at start-up would take longer to compile than to run, and use the host's trace cache.
jit.off(true)
jit.off(ops.add)
for _, outline in ipairs(foreign.builtin_ops()) do
  ops.add(outline)
end

---@param id integer
---@param is_composite boolean
function ops.mark_composite(id, is_composite)
  local details = rawget(ops.details, id)
  ops.outlines[id].composite = is_composite or nil
  if details then details.op.tags.composite = is_composite or nil end
end

--- The overloads that a name stands for: all of "to", or the one of "to.device".
---@param name string
---@return moth.Outline[]
function ops.matching(name)
  foreign.catch_up()
  local base, overload = name:gsub("^core::", ""):match("^([^.]*)%.?(.*)$")
  local found = {}
  for _, outline in ipairs(ops.families[base] or found) do
    if overload == "" or outline.overload == overload then found[#found + 1] = outline end
  end
  return found
end

--- The one overload that a name stands for: without an overload's name, the default or else the first.
---@param who string
---@param name any
---@return moth.Outline
function ops.outline(who, name)
  errors.check(type(name) == "string", who, "the op's name", "a string", name)
  local found = ops.matching(name)
  if not found[1] then errors.raise("%s: there is no op %s", who, errors.show(name)) end
  for _, outline in ipairs(found) do
    if outline.overload == "" then return outline end
  end
  return found[1]
end

---@param name string such as "add", "to.device" or "game::damp"
---@return moth.Op
function ops.find(name) return ops.details[ops.outline("op", name).id].op end

--- The names of all ops, sorted.
---@return string[]
function ops.list()
  foreign.catch_up()
  local names = {}
  for name, family in entries(ops.families) do
    if family[1] then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

---@param op any
---@param who string
---@return integer
local function id_of(op, who) return ids[op] or errors.raise("%s: call it on an op, with a colon", who) end

--- The op's schemas, and all that is registered for them, as text.
---@return string
function Op:dump() return require("moth.internal.explain").dump(ops.outlines[id_of(self, "dump")].name) end

--- Whether a library has given the op a derivative, which splitting the op above autograd would lose.
---@return boolean
function Op:has_derivative()
  local stack = ops.derivatives[id_of(self, "has_derivative")]
  return stack ~= nil and stack[1] ~= nil
end

--- A tensor, but for its elements.
---@class moth.Description
---@field shape integer[]
---@field dtype string
---@field device string

--- Checks arguments, which are all given in schema order, and describes what the op would return for them: one
--- tensor, or a list. No key sees that.
---@return any
function Op:infer(...)
  local id = id_of(self, "infer")
  local described, device = foreign.infer(id, ...)
  return described or require("moth.internal.infer")(id, device, ...)
end

return ops
