--- Operators, indexing and printing of tensors, in terms of ops.
local errors = require("moth.internal.errors")
local native = require("moth.internal.native")
local library = require("moth.internal.library")
local tensor = require("moth.internal.tensor")

local core, rawget, type = library.namespaces.core, rawget, type
local Tensor, methods, properties = native.Tensor, tensor.methods, tensor.properties
local neg, select_op, is_int64 = core.neg, core.select, native.is_int64

local function is_index(cdata) return is_int64(cdata) or errors.is_tracer(cdata) end

Tensor.__add, Tensor.__sub, Tensor.__mul, Tensor.__div = core.add, core.sub, core.mul, core.div
Tensor.__mod, Tensor.__pow = core.remainder, core.pow

function Tensor.__unm(t) return (neg(t)) end

function Tensor.__lt() errors.raise("tensors have no order; use :lt(), :le(), :gt() or :ge(), or compare :item()") end
Tensor.__le = Tensor.__lt

function Tensor.__tostring(t) return require("moth.internal.format")(t, 0) end

function Tensor.__index(t, key)
  local handlers = rawget(t, "_handlers")
  local found = handlers and handlers.methods[key] or methods[key]
  if found then return found end
  if key == "_handle" then return rawset(t, key, native.handle_of(t))[key] end -- Note [Bare tensors] in bridge.h
  if type(key) == "number" or type(key) == "cdata" and is_index(key) then return (select_op(t, 1, key)) end
  if type(key) ~= "string" then return (require("moth.internal.indexing").read(t, key)) end
  return properties[key] and properties[key].get(t)
end

--- The value of an assignment to a part of `t`: a list is made a tensor, and leading dimensions of size 1 are dropped.
---@param t moth.Tensor
---@param value moth.Tensor|number|boolean|table
---@return any
local function assigned(t, value)
  if type(value) ~= "table" then return value end
  if not tensor.is_tensor(value) then
    local list = value
    value = core.tensor(list, { dtype = t:dtype(), device = t:device() })
    errors.check_no_fraction("assignment", list, t:dtype())
  end
  while value:ndim() > 0 and rawequal(value:size(1), 1) do
    value = select_op(value, 1, 1)
  end
  return value
end

function Tensor.__newindex(t, key, value)
  if type(key) == "number" or type(key) == "cdata" and is_index(key) then
    local write = type(value) == "table" and core.copy_ or core.fill_
    write(select_op(t, 1, key), assigned(t, value))
  elseif type(key) ~= "string" then
    require("moth.internal.indexing").write(t, key, assigned(t, value))
  elseif properties[key] then
    properties[key].set(t, value)
  else
    if methods[key] and not rawget(t, "_handlers") then
      local advice = methods[key .. "_"] and "; call " .. key .. "_" or ""
      errors.raise("cannot set '%s' of a tensor, which is a method%s", key, advice)
    end
    rawset(t, key, value)
  end
end

---@param t moth.Tensor
---@param count integer how many of the further arguments are indices
---@return moth.Tensor
local function element(caller, t, count, ...)
  if not tensor.is_tensor(t) then tensor.reject(t, caller) end
  if count ~= t:ndim() then
    errors.raise("%s: needs an index for each of %d dimensions, got %d", caller, t:ndim(), math.max(count, 0))
  end
  for dim = count, 1, -1 do -- from the last, so that an error names the dimension that the caller means
    t = select_op(t, dim, (select(dim, ...)))
  end
  return t
end

--- "strided" or "sparse_coo". A wrapper tensor has the layout of its inner one.
---@param t moth.Tensor
---@return string
function methods.layout(t)
  while tensor.is_tensor(t) and tensor.is_tensor(rawget(t, "inner")) and rawget(t, "_handlers") do
    t = t.inner
  end
  return tensor.is(t, "strided", "layout") and "strided" or native.layout(t)
end

local function names_dim(value) return errors.is_table(value) and value.dim ~= nil end

-- Without `dim`, `max` and `min` give their value alone, as the index would spill into the call around them. The op
-- itself always has both results.
for _, name in ipairs({ "max", "min" }) do
  local both = core[name]
  local function entry(x, dim, keepdim, named, ...)
    local has_dim = dim ~= nil and type(dim) ~= "table"
      or names_dim(x)
      or names_dim(dim)
      or names_dim(keepdim)
      or names_dim(named)
    if has_dim then return both(x, dim, keepdim, named, ...) end
    return (both(x, dim, keepdim, named, ...))
  end
  library.publish_core(name, entry)
end

--- One element: `x:get(row, column)`.
---@param t moth.Tensor
---@return number|boolean
function methods.get(t, ...) return (core.item(element("get", t, select("#", ...), ...))) end

--- Sets one element: `x:set(row, column, value)`.
---@param t moth.Tensor
function methods.set(t, ...) core.fill_(element("set", t, select("#", ...) - 1, ...), (select(-1, ...))) end
