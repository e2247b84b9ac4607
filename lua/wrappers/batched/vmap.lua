--- `moth.vmap`: makes a function of one example act on a batch.
local batch = require("moth.wrappers.batched.batch")
local batched = require("moth.wrappers.batched")
local moth = require("moth")

local is_tensor, held_by = moth.is_tensor, moth.tree.held
local entries = pairs -- luacheck: ignore (no function that uses it is compiled; see docs/architecture.md)

--- A dimension; false for none; or a table of them, shaped like the value that they belong to.
---@alias moth.Dims integer|false|table

---@param format string
local function refuse(format, ...) moth.raise("vmap: " .. format, ...) end

--- Whether a tensor is a nested one, or a wrapper around such.
---@param t moth.Tensor
---@return boolean
local function is_ragged(t)
  for _, size in ipairs(rawget(t, "inner") and t:shape() or {}) do
    if size == "ragged" then return true end
  end
  return false
end

--- A tensor like `model` around `inner`. A mode may have dropped the wrapper from the model.
---@param model moth.Tensor
---@param inner moth.Tensor
---@return moth.Tensor
local function around(model, inner) return model.with_inner and model:with_inner(inner) or inner end

--- Converts the tensors that a wrapper tensor holds, all of which have its dimension `dim`.
---@param t moth.Tensor
---@param dim integer|false from 1
---@param convert function
---@param level moth.BatchingLevel
---@param adds boolean the dimension is added, rather than removed
---@return moth.Tensor
local function converted_parts(t, dim, convert, level, adds)
  local shape = t:shape()
  local size = dim and not adds and table.remove(shape, dim)
  if dim and adds then table.insert(shape, dim, level.size) end
  local fields = moth.map(held_by(t), function(part)
    if dim and part:ndim() == 0 and t:ndim() > 0 then -- it is the same for all examples, or one for each
      if not (adds and level:is(part)) then return adds and convert(part, false, level) or part end
      part = moth.with(level, moth.view, part, { unpack({ 1, 1, 1, 1, 1, 1, 1 }, 1, t:ndim()) })
    elseif dim and part:ndim() < t:ndim() then
      refuse("a wrapper tensor of %d dimensions holds one of %d; give it all, with sizes of 1", t:ndim(), part:ndim())
    end
    if dim and size and part:size(dim) ~= size then
      local text = "cannot map over dimension %d of a wrapper tensor of {%s}, which holds one of {%s}"
      refuse(text, dim, table.concat(t:shape(), ", "), table.concat(part:shape(), ", "))
    end
    return convert(part, dim, level)
  end)
  return (moth.tree.holding(t, assert(fields), shape))
end

--- Wraps an argument in the level, with its examples along `dim`.
---@param x moth.Tensor
---@param dim integer|false
---@param level moth.BatchingLevel
---@return moth.Tensor
local function opened(x, dim, level)
  if not dim then return x end
  local ndim = x:ndim()
  if dim > ndim or dim < -ndim then
    refuse("cannot map over dimension %.0f of a tensor with %d; pass false in in_dims", dim, ndim)
  end
  if is_ragged(x) then refuse("cannot map over a ragged tensor; its ops act on each row") end
  if held_by(x, "vmap") then return (converted_parts(x, batch.resolved(x, dim), opened, level, false)) end
  if x.with_inner then
    local inner = opened(batch.inner_of(x), batch.resolved(x, dim), level)
    return around(x:size(dim) > 0 and x:select(dim, 1) or x:sum(dim), inner)
  end
  if x:layout() ~= "strided" then refuse("cannot map over a sparse tensor; convert it with to_dense") end
  local size = x:size(dim)
  if size ~= (level.size or size) then
    refuse("the mapped dimensions must have one size, got %.0f and %.0f", level.size, size)
  end
  level.size = size
  return (level:wrap(dim == 1 and x or batch.moved(x, batch.resolved(x, dim), 1)))
end

local PROBE = moth.mode({ name = "vmap_probe", fallback = function() return 0 end })

--- Whether a tensor is, or holds, one of a level that has ended. Only such a tensor keeps a call from reaching the
--- innermost mode.
---@param t moth.Tensor
---@return boolean
local function has_escaped(t)
  return not pcall(moth.with, PROBE, moth.item, t) or moth.is_tensor(t.inner) and has_escaped(t.inner)
end

--- Unwraps a result from the level, with its examples along `dim`.
---@param y moth.Tensor
---@param dim integer|false
---@param level moth.BatchingLevel
---@return moth.Tensor
local function closed(y, dim, level)
  if dim == 1 and level:is(y) then return y.inner end
  local ndim = y:ndim() + 1
  if dim and (dim > ndim or dim < -ndim) then
    refuse("cannot put the examples along dimension %.0f of a result with %d", dim, ndim)
  end
  if dim and is_ragged(y) then refuse("cannot stack ragged tensors; pad them") end
  if held_by(y) then return (converted_parts(y, dim and (dim > 0 and dim or dim + ndim + 1), closed, level, true)) end
  if y.with_inner then
    local inner = closed(batch.inner_of(y), dim and (dim > 0 and dim or dim + ndim + 1), level)
    return around(dim and moth.with(level, moth.unsqueeze, y, dim) or y, inner)
  end
  if not level:is(y) and has_escaped(y) then
    local held = batched.unwrapped(level, y)
    if not held then refuse("the wrapper of a result did not forward copy_; return what it wraps") end
    y = held --[[@as moth.Tensor]]
  end
  if level:is(y) and not dim then refuse("out_dims has false for a result that differs by example") end
  return dim and batch.moved(batch.of(level, y), 1, dim > 0 and dim or dim + ndim + 1) or y
end

local converted

--- Copies a table, whose items each have their own entry in `dims`.
---@param value any
---@param dims table
---@param convert function
---@param level moth.BatchingLevel
---@return table
local function converted_by_key(value, dims, convert, level)
  local which = convert == opened and "in_dims" or "out_dims"
  if type(value) ~= "table" or getmetatable(value) then
    refuse("%s has a table for a %s", which, is_tensor(value) and "tensor" or "value that is no table")
  end
  local copy = {}
  for key in entries(dims) do
    if value[key] == nil then refuse("%s has an entry '%s' that the table lacks", which, tostring(key)) end
  end
  for key, item in entries(value) do
    copy[key] = converted(item, dims[key], convert, level)
  end
  return copy
end

--- Converts each tensor of a tree along one `dim`. Its closure would keep `converted` from being compiled.
---@param value table
---@param dim integer|false
---@param convert function
---@param level moth.BatchingLevel
---@return table
local function converted_alike(value, dim, convert, level)
  return (moth.map(value, function(t) return convert(t, dim, level) end))
end

--- Copies a tree, with `convert` applied to each tensor in it and its dimension.
---@param value any
---@param dims moth.Dims?
---@param convert function
---@param level moth.BatchingLevel
---@return any
function converted(value, dims, convert, level)
  if dims == nil then dims = 1 end
  if type(dims) == "table" then return (converted_by_key(value, dims, convert, level)) end
  if is_tensor(value) then return (convert(value, dims, level)) end
  if type(value) ~= "table" or not dims and convert == opened then return value end
  return (converted_alike(value, dims, convert, level))
end

--- Converts each argument or result, in place.
---@param values any[]
---@param count integer
---@param dims moth.Dims?
---@param convert function
---@param level moth.BatchingLevel
local function convert_all(values, count, dims, convert, level)
  if type(dims) == "table" and table.maxn(dims) > count then
    local what = convert == opened and "in_dims has %d entries, for %d arguments"
      or "out_dims has %d entries, for %d results"
    refuse(what, table.maxn(dims), count)
  end
  for i = 1, count do
    local own = dims
    if type(dims) == "table" then own = dims[i] end
    values[i] = converted(values[i], own, convert, level)
  end
end

--- A checked copy of some dimensions, in which each int64 cdata is a number.
---@param which string
---@param dims any
---@param open table<table, true?>? the tables that contain `dims`; nil for the list of arguments or results
---@return moth.Dims?
local function checked(which, dims, open)
  dims = type(dims) == "cdata" and tonumber(dims) or dims
  if dims == 0 then refuse("%s has a 0, but dimensions start at 1", which) end
  if not dims or type(dims) == "number" and dims % 1 == 0 then return dims end
  if type(dims) ~= "table" or getmetatable(dims) then
    local got = is_tensor(dims) and "a tensor" or tostring(dims)
    refuse("%s must be a dimension, false, or a table of those, got %s", which, got)
  end
  local copy, below = {}, open or {}
  if below[dims] then refuse("the tables of %s may not contain themselves", which) end
  below[dims] = true
  for key, item in entries(dims) do
    copy[key] = checked(which, item, below)
    local is_position = type(key) == "number" and key >= 1 and key % 1 == 0
    if not (open or is_position) then refuse("%s must be a list, but has the key '%s'", which, tostring(key)) end
  end
  below[dims] = nil
  return copy
end

--- Checks `in_dims` and `out_dims`, whether they were given by position or in a table of options.
---@return moth.Dims? in_dims
---@return moth.Dims? out_dims
local function checked_dims(in_dims, out_dims)
  local is_plain = type(in_dims) == "table" and not getmetatable(in_dims)
  if is_plain and out_dims == nil and (in_dims.in_dims ~= nil or in_dims.out_dims ~= nil) then
    for key in entries(in_dims) do
      if key ~= "in_dims" and key ~= "out_dims" then refuse("there is no option '%s'", tostring(key)) end
    end
    in_dims, out_dims = in_dims.in_dims, in_dims.out_dims
  end
  return checked("in_dims", in_dims), checked("out_dims", out_dims)
end

jit.off(converted_by_key)
jit.off(checked)
jit.off(checked_dims)

---@return any[] values
---@return integer count
local function pack(...) return { ... }, select("#", ...) end

--- Makes a function that calls `fn` once, as if for each example of its arguments, and stacks the results.
---@param fn function
---@param in_dims moth.Dims? where the examples lie: one dimension for all arguments, or a list; by default 1
---@param out_dims moth.Dims? where they go in the results. Both may also be named in a table of options
---@return function
return function(fn, in_dims, out_dims)
  local metatable = getmetatable(fn)
  if type(fn) ~= "function" and not (type(metatable) == "table" and metatable.__call) then
    refuse("the first argument must be a function, got %s", is_tensor(fn) and "a tensor" or type(fn))
  end
  in_dims, out_dims = checked_dims(in_dims, out_dims)
  return function(...)
    local level, args, arg_count = batched.new(), pack(...)
    convert_all(args, arg_count, in_dims, opened, level)
    if not level.size then refuse("no argument has a tensor to map over") end
    local results, result_count = pack(moth.with(level, fn, unpack(args, 1, arg_count)))
    convert_all(results, result_count, out_dims, closed, level)
    return unpack(results, 1, result_count)
  end
end
