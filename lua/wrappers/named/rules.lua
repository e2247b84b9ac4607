--- The names of each op's result. A rule is `function(call, x, of)`: `x` has the names of the first tensor, and `of(t)`
--- gives those of any. It runs before the op, which reports a dimension out of range, so it need only survive one.
local names = require("moth.wrappers.named.names")

jit.off(true, true)

local spliced = names.spliced

---@alias moth.NameRule fun(call: moth.Call, x: moth.Names, of: fun(t: moth.Tensor): moth.Names): moth.Names

--- By the op's name, or by "name.overload".
---@type table<string, moth.NameRule>
local rules = {}

---@param ops string separated by spaces
---@param rule moth.NameRule
local function define(ops, rule)
  for name in ops:gmatch("%S+") do
    rules[name] = rule
  end
end

local function positive(dim, ndim) return dim < 0 and dim + ndim + 1 or dim end

local function unify(call, a, b)
  local unified, fault = names.unify(a, b)
  return unified or call:error("%s", fault)
end

--- The names for whose dimensions `is_kept` holds.
local function filtered(x, is_kept)
  local kept = {}
  for dim, name in ipairs(x) do
    if is_kept(dim) then kept[#kept + 1] = name end
  end
  return kept
end

--- Whether `dims`, which is one dimension or a list, has `dim`. None, or an empty list, has all.
local function has(dims, dim, ndim)
  dims = type(dims) == "number" and { dims } or dims or {}
  return not dims[1] or names.find(dims, dim) or names.find(dims, dim - ndim - 1)
end

local function without(x, dims)
  return filtered(x, function(dim) return not has(dims, dim, #x) end)
end

local function appended(x, ...) return spliced(x, #x + 1, #x, { ... }) end

-- Ops that leave each dimension where it is

local function same(_, x) return x end

local function broadcast(call, x, of)
  for i, t in ipairs(call:tensors()) do
    if i > 1 then x = unify(call, x, of(t)) end
  end
  return x
end

define("clone contiguous detach to to_dense to_sparse coalesce bernoulli dropout", same)
define("empty_like zeros_like ones_like full_like rand_like randn_like", same)
define("slice narrow split chunk flip roll pad tril triu index_select index_put index_put_", same)
define("cumsum sort argsort topk softmax log_softmax normalize max_pool2d avg_pool2d adaptive_avg_pool2d", same)
define("batch_norm conv1d conv2d", same)
define("cat cross max.other min.other layer_norm rms_norm adam_step_ allclose equal", broadcast)

--- The other tensors are free to give `dim` another name, as it has another length in them.
local function indexed(call, x, of)
  local dim = positive(call[2], #x)
  for _, t in ipairs(call:tensors()) do
    if t:ndim() == #x and x[dim] ~= nil then x = unify(call, x, spliced(of(t), dim, dim, { false })) end
  end
  return x
end

define("scatter scatter_ scatter_add scatter_add_ index_add index_add_", indexed)

--- A 0-d tensor and a vector may index each other.
function rules.gather(call, x, of) return #x == call[3]:ndim() and indexed(call, x, of) or of(call[3]) end

-- Reductions

local function reduction(call, x) return call:arg("keepdim") and x or without(x, call:arg("dim")) end

define("item totable assert_all var.unbiased std.unbiased", function() return {} end)

define("mse_loss binary_cross_entropy_with_logits", function(call, x, of)
  local unified = broadcast(call, x, of)
  return call:arg("reduction") == "none" and unified or {}
end)

function rules.cross_entropy(call, x, of)
  local classes, target = math.min(#x, 2), of(call[2])
  local samples = #target == #x and without(unify(call, x, target), classes) or unify(call, without(x, classes), target)
  return call:arg("reduction") == "none" and samples or {}
end

function rules.masked_select(call, x, of) return broadcast(call, x, of) and { false } end

-- Views

define("select unbind", function(call, x) return without(x, call[2]) end)
define("expand tile", function(call, x) return unify(call, x, names.none(#call[2])) end)

function rules.squeeze(call, x)
  local shape = call[1]:shape()
  return filtered(x, function(dim) return shape[dim] ~= 1 or call[2] and not (call[2][1] and has(call[2], dim, #x)) end)
end

define("unsqueeze stack", function(call, x, of)
  local dim = positive(call[2], #x + 1)
  return spliced(broadcast(call, x, of), dim, dim - 1, { false })
end)

function rules.permute(call, x)
  local permuted = {}
  for i, dim in ipairs(call[2]) do
    permuted[i] = names.find(call[2], dim) == i and x[positive(dim, #x)] or false
  end
  return permuted
end

local function swapped(x, first, second)
  local result, a, b = { unpack(x) }, positive(first, #x), positive(second, #x)
  if x[a] ~= nil and x[b] ~= nil then
    result[a], result[b] = x[b], x[a]
  end
  return result
end

function rules.transpose(call, x) return swapped(x, call[2], call[3]) end

function rules.t(_, x) return swapped(x, 1, -1) end

function rules.diagonal(call, x) return appended(without(x, { call[3], call[4] }), false) end

function rules.flatten(call, x)
  local first, last = positive(call[2], #x), positive(call[3], #x)
  if #x == 0 then return { false } end
  return first >= last and x or spliced(x, first, last, { false })
end

-- Products. As in PyTorch, the names of the dimensions that a product sums over are not compared.

local function leading(x, left_out) return { unpack(x, 1, #x - left_out) } end

define("matmul dot", function(call, a, of)
  local b = of(call[2])
  local result = unify(call, leading(a, 2), leading(b, 2))
  if #a > 1 then result[#result + 1] = a[#a - 1] end
  if #b > 1 then result[#result + 1] = b[#b] end
  return result
end)

function rules.outer(call, a, of) return { a[1] or false, of(call[2])[1] or false } end

function rules.linear(call, x, of)
  local product = spliced(x, #x, #x, leading(of(call[2]), 1))
  return call[3] and unify(call, product, of(call[3])) or product
end

define("attention scaled_dot_product_attention", function(call, query, of)
  local key, value = of(call[2]), of(call[3])
  local keys = unify(call, leading(key, 1), leading(value, 1))
  local batch = unify(call, leading(query, 2), leading(keys, 1))
  if call[4] then batch = unify(call, batch, leading(of(call[4]), 2)) end
  return appended(batch, query[#query - 1] or false, value[#value] or false)
end)

function rules.embedding(call, indices, of) return appended(indices, of(call[2])[2] or false) end

function rules.one_hot(_, x) return appended(x, false) end

---@param op moth.Op
---@param name string
---@return boolean
local function takes(op, name)
  for _, arg in ipairs(op.args) do
    if arg.name == name then return true end
  end
  return false
end

--- An op's rule. One that is not listed, such as a library's, may have a tag that says enough.
---@param op moth.Op
---@return moth.NameRule?
return function(op)
  return rules[op.name .. "." .. op.overload]
    or rules[op.name]
    or op.tags.pointwise and broadcast
    or op.tags.reduction and takes(op, "dim") and takes(op, "keepdim") and reduction
    or nil
end
