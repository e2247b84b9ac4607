--- What graphs need to know of an op. It is worked out once, as a lazy tensor asks at every call.
local ops = require("moth.internal.ops")

jit.off(true, true)

--- It does not refer to the op, which can so be collected once its library is closed.
---@class moth.OpFacts
---@field id integer
---@field name string as `moth.op` takes it
---@field acts boolean it must run even if nothing uses its results: it draws, checks, or has none
---@field reads boolean it tells the script something of a tensor's elements, if only by a shape
---@field has_plain_results boolean none is a list or optional
---@field has_optional_results boolean
---@field objects integer[] the positions of the arguments that may be generators or objects
---@field bases table<integer, integer> for a result that may be a view: the position of its argument

local VALUE_TYPES = { "^Tensor", "^Scalar", "^int", "^float", "^bool", "^str", "^dim", "^dtype", "^device" }

---@param arg moth.Parameter
---@return boolean
local function is_object(arg)
  for _, pattern in ipairs(VALUE_TYPES) do
    if arg.type:find(pattern) and not arg.type:find("::") then return false end
  end
  return true
end

---@param op moth.Op
---@return moth.OpFacts
local function work_out(op)
  local name = op.overload == "" and op.name or op.name .. "." .. op.overload
  local facts = {
    id = ops.outline("graph", name).id,
    name = name,
    acts = op.tags.random or op.name == "assert_all" or not (op.returns[1] or op.tags.inplace),
    reads = op.tags.data_dependent or false,
    has_plain_results = true,
    has_optional_results = false,
    objects = {},
    bases = {},
  }
  for i, arg in ipairs(op.args) do
    facts.acts = facts.acts or arg.type:find("^Any") ~= nil
    if is_object(arg) then table.insert(facts.objects, i) end
  end
  for i, result in ipairs(op.returns) do
    facts.reads = facts.reads or ops.details[facts.id].result_types[i] ~= "Tensor"
    facts.has_optional_results = facts.has_optional_results or result.optional
    facts.has_plain_results = facts.has_plain_results and not (result.list or result.optional)
    local alias = result.type:match("%(%w+")
    for k = alias and #op.args or 0, 1, -1 do
      if op.args[k].type:find(alias, 1, true) then facts.bases[i] = k end
    end
  end
  return facts
end

---@type table<moth.Op, moth.OpFacts>
return setmetatable({}, {
  __mode = "k",
  __index = function(known, op)
    known[op] = work_out(op)
    return known[op]
  end,
})
