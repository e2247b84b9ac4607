--- Named tensors: names follow dimensions through ops, are checked where they meet, and can stand for dimensions.
local install = require("moth.wrappers.named.install")
local moth = require("moth")
local names = require("moth.wrappers.named.names")
local rules = require("moth.wrappers.named.rules")

jit.off(true, true)

---@class moth.Named: moth.Wrapper
local Named = moth.wrapper({ name = "named" })

local wrap = Named.wrap

--- Wraps `inner` with a copy of the names, so that a script that changes one list changes no other.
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
      if name then call:error("it does not support names, and got %s; %s", names.show(t.names), rules.DROP_THEM) end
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
    call:error("it does not support names, as its result is not what its tags say; %s", rules.DROP_THEM)
  end
  return make(t, list)
end

--- Strips the names, runs the op, and names the result by its rule. Returns nil to have the op decomposed.
---@param call moth.Call
---@return any
local function handle(call)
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

-- Methods

---@class moth.NamedTensor: moth.Tensor
---@field inner moth.Tensor
---@field names moth.Names
local methods = {}

--- Returns `value`, or raises `err` in the name of the method `caller`.
---@generic T
---@param caller string
---@param value T?
---@param err string?
---@return T
local function need(caller, value, err)
  if err then moth.raise("%s: %s", caller, err) end
  return value
end

--- Names the dimensions of a tensor, or of each one in a list. Names that it has already are replaced.
---@generic T
---@param value T
---@param fields { names: moth.Names? }?
---@return T
function Named:wrap(value, fields)
  if self ~= Named then moth.raise("wrap: call it with a colon, as in named:wrap(x, fields)") end
  local keys = names.keys_of(fields or {})
  if not keys or keys[2] or (keys[1] or "names") ~= "names" then
    moth.raise('wrap: the only field is names, as in { names = { "N", "C" } }')
  end
  return moth.map(value, function(t)
    local list = need("wrap", names.checked(fields and fields.names or names_of(t), names_of(t)))
    return make(Named:unwrap(t), list)
  end)
end

--- A tensor with these names around another.
---@param inner moth.Tensor
---@return moth.NamedTensor
function methods:with_inner(inner)
  if not moth.is_tensor(inner) or inner:ndim() ~= #self.names then
    moth.raise("with_inner: needs a tensor of %d dimensions", #self.names)
  end
  return make(inner, self.names)
end

--- Applies a table from old names to new ones to `current`.
---@param current moth.Names
---@param changes table<string, string|false>
---@return moth.Names? renamed
---@return string? err
local function renamed(current, changes)
  local list = { unpack(current) }
  for _, old in ipairs(names.keys_of(changes) or {}) do
    local dim, err = names.resolve(current, tostring(old))
    if err then return nil, err end
    list[dim] = changes[old]
  end
  return list
end

--- Takes a list of names, or a table from old names to new. With neither, gives the tensor without names.
---@param new moth.Names|table<string, string|false>|nil
---@return moth.Tensor
function methods:rename(new)
  if new == nil then return self.inner end
  if names.keys_of(new) and #new == 0 then new = need("rename", renamed(self.names, new)) end
  return make(self.inner, need("rename", names.checked(new, self.names)))
end

--- Names the dimensions that have no name, and checks that the others have these.
---@param new moth.Names
---@return moth.NamedTensor
function methods:refine_names(new)
  local list = need("refine_names", names.checked(new, self.names))
  for dim, name in ipairs(self.names) do
    if name and name ~= list[dim] then
      local message = "refine_names: %s would change %q in %s; use rename for that"
      moth.raise(message, names.show(new), name, names.show(self.names))
    end
  end
  return make(self.inner, list)
end

---@param t moth.NamedTensor
---@param wanted moth.Names
---@param caller string
---@return moth.NamedTensor
local function aligned(t, wanted, caller)
  local sources = need(caller, names.alignment(t.names, wanted))
  local order, list, added = {}, {}, {}
  for _, name in ipairs(wanted) do
    if name ~= "..." and not names.find(t.names, name) then added[#added + 1] = name end
  end
  for dim, source in ipairs(sources) do
    order[#order + 1] = source or nil
    list[dim] = not source and table.remove(added, 1) or t.names[source]
  end
  local inner = t.inner:permute(order)
  for dim, source in ipairs(sources) do
    if not source then inner = inner:unsqueeze(dim) end
  end
  return make(inner, list)
end

--- A view with the dimensions in this order. A name that it lacks gets a size of 1, and "..." stands for the others.
---@param wanted string[]
---@return moth.NamedTensor
function methods:align_to(wanted) return aligned(self, wanted, "align_to") end

--- A view that broadcasts against `other` by name.
---@param other moth.NamedTensor
---@return moth.NamedTensor
function methods:align_as(other)
  if not Named:is(other) then moth.raise("align_as: the other tensor must have names") end
  return aligned(self, other.names, "align_as")
end

--- `moth.flatten`; or, given a list of consecutive names, merges those dimensions into one that is called `name`.
---@param dims any
---@param name any
---@return moth.Tensor
function methods:flatten(dims, name)
  if not (names.keys_of(dims) and dims[1]) then return moth.flatten(self, dims, name) end
  local first = need("flatten", names.resolve(self.names, tostring(dims[1])))
  for i, dim in ipairs(dims) do
    if self.names[first + i - 1] ~= dim then
      moth.raise("flatten: %s do not follow each other in %s", names.show(dims), names.show(self.names))
    end
  end
  local last = first + #dims - 1
  local list = names.spliced(self.names, first, last, { name or false })
  return make(self.inner:flatten(first, last), need("flatten", names.checked(list, list)))
end

--- Splits a dimension into several, as in `t:unflatten("F", { { "H", 2 }, { "W", -1 } })`.
---@param dim string|integer
---@param parts { [1]: string|false, [2]: integer }[]
---@return moth.NamedTensor
function methods:unflatten(dim, parts)
  dim = need("unflatten", names.resolve(self.names, type(dim) == "cdata" and tonumber(dim) or dim))
  if type(dim) ~= "number" or self.names[dim < 0 and dim + #self.names + 1 or dim] == nil then
    moth.raise("unflatten: there is no dimension %s in %s", tostring(dim), names.show(self.names))
  end
  dim = dim < 0 and dim + #self.names + 1 or dim
  local labels, sizes = {}, {}
  for i, part in ipairs(names.keys_of(parts) and parts[1] and parts or { {} }) do
    if not names.keys_of(part) or #part ~= 2 then
      moth.raise('unflatten: needs a list of names and sizes, such as { { "H", 2 }, { "W", 3 } }')
    end
    labels[i], sizes[i] = part[1], part[2]
  end
  local list = names.spliced(self.names, dim, dim, labels)
  list = need("unflatten", names.checked(list, list))
  return make(self.inner:view(names.spliced(self:shape(), dim, dim, sizes)), list)
end

---@param dim string|integer
---@return integer
function methods:size(dim) return self.inner:size(need("size", names.resolve(self.names, dim))) end

-- The inner tensor may be a wrapper that overrides these.
for _, method in ipairs({ "is_contiguous", "version", "get", "set" }) do
  methods[method] = function(t, ...) return t.inner[method](t.inner, ...) end
end

local GUARDED = "with_inner rename refine_names align_to align_as flatten unflatten size is_contiguous version get set"

install(Named, handle, methods, GUARDED, function(t, method)
  if Named:is(t) and t.inner and t.names then return end
  moth.raise("%s: call it on a named tensor, as named:wrap makes, with a colon", method)
end)

return Named
