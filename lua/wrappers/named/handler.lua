--- The key of named tensors, and its handler, which takes the names off, runs the op, and names the result by its rule.
local moth = require("moth")
local names = require("moth.wrappers.named.names")
local rules = require("moth.wrappers.named.rules")

jit.off(true, true)

local DROP_THEM = rules.DROP_THEM

local Named = moth.wrapper({ name = "named" })

local wrap = Named.wrap

--- Each tensor has a list of its own, so that a script that changes one changes no other.
---@param inner moth.Tensor
---@param list moth.Names
---@return moth.NamedTensor
local function make(inner, list)
  return rawset(wrap(Named, inner), "names", { unpack(list) }) -- as a field of `wrap`, it would be searched for tensors
end

---@param t moth.Tensor
---@return moth.Names
local function names_of(t) return Named:is(t) and t.names or names.none(t:ndim()) end

---@param call moth.Call
---@param dim integer|string
---@return integer
local function resolve(call, dim)
  if type(dim) ~= "string" then return dim end
  local tensors = call:tensors()
  for _, t in ipairs(tensors) do
    local found = t:ndim() == tensors[1]:ndim() and names.find(names_of(t), dim)
    if found then return found end
  end
  return call:error("%s", select(2, names.resolve(names_of(tensors[1]), dim))) --[[@as integer]]
end

--- Replaces each dimension that is given by name with its number.
---@param call moth.Call
---@param positions integer[] of the arguments that are dimensions
local function resolve_dims(call, positions)
  for _, i in ipairs(positions) do
    local given = call[i]
    if type(given) == "table" then
      call[i] = {}
      for k, dim in ipairs(given) do
        call[i][k] = resolve(call, dim)
      end
    elseif given then
      call[i] = resolve(call, given)
    end
  end
end

---@param call moth.Call
---@return any
local function without_rule(call)
  if call.op.tags.composite and not call.op.is_builtin and not call.op:has_derivative() then return nil end
  for _, t in ipairs(call:tensors()) do
    for _, name in ipairs(names_of(t)) do
      if name then call:error("it does not support names, and got %s; %s", names.show(t.names), DROP_THEM) end
    end
  end
  return Named:unwrap(call):forward()
end

---@param call moth.Call
---@param t moth.Tensor
---@param list moth.Names
---@return moth.NamedTensor
local function named_result(call, t, list)
  if t:ndim() ~= #list then
    call:error("it does not support names, as its result is not what its tags say; %s", DROP_THEM)
  end
  return make(t, list)
end

--- The result of a call, or nil if the op is to be split.
---@param call moth.Call
---@return any
local function answer(_, call)
  local op, first = call.op, moth.is_tensor(call[1]) and call[1] or call:tensors()[1]
  if not first then return call:forward() end
  local rule, is_from_library = op:rule("named")
  rule = is_from_library and rules.from_library(rule) or rule or rules.default(op)
  resolve_dims(call, op.dim_args)
  if not rule then return without_rule(call) end
  local own = names_of(first)
  local list = rule(call, own, names_of)
  if type(list) == "function" then
    local result = Named:unwrap(call):forward()
    return make(result, list(result))
  end
  local twice = list ~= own and names.repeated(list)
  if twice then call:error("the result would have the name %q twice; rename one of them", twice) end
  local result = Named:unwrap(call):forward()
  if op.args[1].written then
    if Named:is(call[1]) and #list == call[1]:ndim() then call[1].names = list end
    return result
  end
  if moth.is_tensor(result) then return named_result(call, result, list) end
  return moth.map(result, function(t) return named_result(call, t, list) end)
end

---@param call moth.Call
---@return any
local function handle(self, call)
  local result = answer(self, call)
  if result == nil and call.op.tags.composite then return call:decompose() end
  return result
end

Named:update({ fallback = handle })

return { key = Named, make = make, names_of = names_of, answer = answer }
