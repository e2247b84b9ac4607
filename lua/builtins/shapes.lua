--- The built-in ops that make tensors and views, and are made of other ops.
local common = require("moth.builtins.common")
local errors = require("moth.internal.errors")
local library = require("moth.internal.library")
local moth = require("moth")

jit.off(true, true) -- each caller would take a copy of a composite into the trace cache, and gain little

local raise, resolve, like = errors.raise, common.resolve, common.like

local VIEW, FACTORY = { view = true }, { factory = true }
local OPTIONS = "*, dtype? dtype=None, device? device=None) -> Tensor"

local function full_like(x, value, dtype, device)
  if not dtype then errors.check_no_fraction("full_like", value, x:dtype()) end
  return moth.full(x:shape(), value, { dtype = dtype or x:dtype(), device = device or x:device() })
end

local function eye(n, m, dtype, device)
  if math.min(n, m or n) < 0 then raise("a size cannot be negative, got %.0f", math.min(n, m or n)) end
  local options = { device = device }
  return moth.range(1, n, options):view({ n, 1 }):eq(moth.range(1, m or n, options)):to(dtype or "float32")
end

local function squeeze(x, dims)
  local chosen, shape = common.resolve_all(dims or {}, x:ndim()), {}
  for dim, size in ipairs(x:shape()) do
    if size ~= 1 or (dims and not chosen[dim]) then shape[#shape + 1] = size end
  end
  return x:view(shape)
end

local function unsqueeze(x, dim)
  local shape = x:shape()
  table.insert(shape, resolve(dim, #shape + 1), 1)
  return x:view(shape)
end

local function transpose(x, dim0, dim1)
  local order, a, b = {}, resolve(dim0, x:ndim()), resolve(dim1, x:ndim())
  for dim = 1, x:ndim() do
    order[dim] = dim == a and b or dim == b and a or dim
  end
  return x:permute(order)
end

local function t(x)
  if x:ndim() > 2 then raise("needs at most 2 dimensions, got %d; use transpose", x:ndim()) end
  return x:transpose(1, -1)
end

local function flatten(x, start_dim, end_dim)
  local first, last, shape = resolve(start_dim, x:ndim()), resolve(end_dim, x:ndim()), { 1 }
  if first > last then raise("start_dim %d is after end_dim %d", first, last) end
  for dim, size in ipairs(x:shape()) do
    local merged = dim > first and dim <= last
    local at = merged and first or dim > last and dim - last + first or dim
    shape[at] = merged and shape[at] * size or size
  end
  return x:reshape(shape)
end

local function narrow(x, dim, start, length)
  local size = x:size(resolve(dim, x:ndim()))
  local first = start < 0 and start + size + 1 or start
  if start == 0 then raise("indices start at 1, got 0") end
  if first < 1 or length < 0 or first + length - 1 > size then
    raise("%.0f elements from %.0f do not fit a dimension of size %.0f", length, start, size)
  end
  return x:slice(dim, first, first + length - 1)
end

--- An empty or a meta tensor can have more parts than memory has room for.
local function check_parts(count)
  if count > 2 ^ 24 then raise("it would make %.0f tensors, and one call makes at most 2^24", count) end
  return count
end

local function split_by_sizes(x, sizes, dim)
  local parts, first, size = {}, 1, x:size(resolve(dim, x:ndim()))
  for i, length in ipairs(sizes) do
    parts[i], first = narrow(x, dim, first, length), first + length
  end
  if first - 1 ~= size then raise("the sizes add up to %.0f, but the dimension has %.0f", first - 1, size) end
  return parts
end

local function split(x, length, dim)
  local sizes, size = {}, x:size(resolve(dim, x:ndim()))
  if length < math.min(size, 1) then raise("the size of a part must be at least 1, got %.0f", length) end
  check_parts(math.ceil(size / math.max(length, 1)))
  for first = 1, math.max(size, 1), math.max(length, 1) do
    sizes[#sizes + 1] = math.min(length, size - first + 1)
  end
  return split_by_sizes(x, sizes, dim)
end

local function chunk(x, chunks, dim)
  if chunks < 1 then raise("the number of chunks must be at least 1, got %.0f", chunks) end
  return split(x, math.ceil(x:size(resolve(dim, x:ndim())) / chunks), dim)
end

local function unbind(x, dim)
  local parts = {}
  for i = 1, check_parts(x:size(resolve(dim, x:ndim()))) do
    parts[i] = x:select(dim, i)
  end
  return parts
end

local function stack(tensors, dim)
  if not tensors[1] then raise("needs at least one tensor") end
  local parts, shape = {}, table.concat(tensors[1]:shape(), "x")
  for i, each in ipairs(tensors) do
    local own = table.concat(each:shape(), "x")
    if own ~= shape then raise("tensor %d has the shape {%s}, but the first has {%s}", i, own, shape) end
    parts[i] = each:unsqueeze(dim)
  end
  return moth.cat(parts, dim)
end

library.define_builtins({
  { "zeros", function(shape, dtype, device) return moth.full(shape, 0, { dtype = dtype, device = device }) end },
  { "ones", function(shape, dtype, device) return moth.full(shape, 1, { dtype = dtype, device = device }) end },
  { "eye", eye },
  { "empty_like(Tensor x, " .. OPTIONS, like("empty"), tags = FACTORY },
  { "zeros_like(Tensor x, " .. OPTIONS, like("zeros"), tags = FACTORY },
  { "ones_like(Tensor x, " .. OPTIONS, like("ones"), tags = FACTORY },
  { "full_like(Tensor x, Scalar fill_value, " .. OPTIONS, full_like, tags = FACTORY },
  { "zero_(Tensor(a!) x) -> Tensor(a!)", function(x) return x:fill_(0) end, tags = { pointwise = true } },
  { "contiguous", function(x) return x:is_contiguous() and x or x:clone() end },
  { "reshape", function(x, shape) return x:contiguous():view(shape) end },
  { "squeeze", squeeze },
  { "unsqueeze", unsqueeze },
  { "transpose", transpose },
  { "t(Tensor(a) x) -> Tensor(a)", t, tags = VIEW },
  { "flatten(Tensor(a) x, dim start_dim=1, dim end_dim=-1) -> Tensor(a)", flatten, tags = VIEW },
  { "narrow(Tensor(a) x, dim dim, int start, int length) -> Tensor(a)", narrow, tags = VIEW },
  { "split(Tensor(a) x, int split_size, dim dim=1) -> Tensor(a)[]", split, tags = VIEW },
  { "split.sizes(Tensor(a) x, int[] split_size, dim dim=1) -> Tensor(a)[]", split_by_sizes, tags = VIEW },
  { "chunk(Tensor(a) x, int chunks, dim dim=1) -> Tensor(a)[]", chunk, tags = VIEW },
  { "unbind(Tensor(a) x, dim dim=1) -> Tensor(a)[]", unbind, tags = VIEW },
  { "stack(Tensor[] tensors, dim dim=1) -> Tensor", stack },
})
