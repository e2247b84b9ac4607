--- Data parallelism: each rank has the whole model and a part of each batch.
local distributed = require("moth.distributed")
local errors = require("moth.internal.errors")
local is_list = require("moth.internal.is_list")
local moth = require("moth")

local BUCKET_BYTES, PRIME = 25 * 2 ^ 20, 2 ^ 31 - 1

local parallel = {}

--- Gives a module, on every rank, the parameters and buffers that it has on rank 0.
---@param module moth.nn.Module
---@return moth.nn.Module module
function parallel.broadcast_module(module)
  local suits = errors.is_table(module) and errors.is_callable(module.parameters) and errors.is_callable(module.buffers)
  errors.check(suits, "broadcast_module", "the argument", "a module", module)
  for _, tensors in ipairs({ module:parameters(), module:buffers() }) do
    for _, t in ipairs(tensors) do
      moth.no_grad(distributed.broadcast, t, 0)
    end
  end
  return module
end

--- This rank's part of a tensor, as a view. The sizes of the parts differ by at most one, and some may be 0.
---@param x moth.Tensor
---@param dim integer? by default the first
---@return moth.Tensor
function parallel.shard(x, dim)
  errors.check(moth.is_tensor(x) and x:ndim() > 0, "shard", "the first argument", "a tensor with a dimension", x)
  local count, rank, size = x:size(dim or 1), distributed.rank(), distributed.size()
  local function taken_by(ranks) return ranks * math.floor(count / size) + math.min(ranks, count % size) end
  return x:slice(dim or 1, taken_by(rank) + 1, taken_by(rank + 1))
end

--- The parameters that have a gradient on any rank, in runs of one dtype and device.
---@param parameters moth.Tensor[]
---@param counts number[] for each parameter, how many ranks have a gradient
---@param limit number
---@return moth.Tensor[][]
local function into_buckets(parameters, counts, limit)
  local buckets, last, bytes = {}, nil, 0
  for i, parameter in ipairs(parameters) do
    if counts[i] > 0 then
      local own = parameter:numel() * parameter:element_size()
      local is_alike = last and last:dtype() == parameter:dtype() and last:device() == parameter:device()
      if not is_alike or bytes + own > limit then
        buckets[#buckets + 1], bytes = {}, 0
      end
      table.insert(buckets[#buckets], parameter)
      last, bytes = parameter, bytes + own
    end
  end
  return buckets
end

--- Averages a bucket's gradients in one all_reduce, and makes them views of its result. A rank whose share is 0 adds
--- zeros, whatever its gradients are.
---@param bucket moth.Tensor[]
---@param share number
local function average(bucket, share)
  local parts, first = {}, 1
  for i, parameter in ipairs(bucket) do
    parts[i] = (share > 0 and parameter.grad or moth.zeros_like(parameter)):reshape({ parameter:numel() })
  end
  local flat = distributed.all_reduce(moth.cat(parts):mul_(share))
  for _, parameter in ipairs(bucket) do
    parameter.grad = flat:slice(1, first, first + parameter:numel() - 1):view(parameter:shape())
    first = first + parameter:numel()
  end
end

--- Hashes the shapes in order, to detect ranks that disagree. The hash is small enough to sum exactly in float64.
---@param parameters moth.Tensor[]
---@return integer
local function layout_of(parameters)
  local hash = 0
  for _, parameter in ipairs(parameters) do
    for dim = 1, parameter:ndim() do
      hash = (hash * 65599 + parameter:size(dim) + 1) % PRIME
    end
    hash = hash * 65599 % PRIME
  end
  return hash
end

---@param parameters moth.Tensor[]
---@param weight number
---@param limit number
local function average_all(parameters, weight, limit)
  local counts, layout = {}, layout_of(parameters)
  for i, parameter in ipairs(parameters) do
    counts[i] = weight > 0 and parameter.grad and 1 or 0
  end
  counts[#parameters + 1], counts[#parameters + 2] = weight, layout
  counts = distributed.all_reduce(moth.tensor(counts, { dtype = "float64" })):totable()
  local total, layouts = counts[#parameters + 1], counts[#parameters + 2]
  if layouts ~= layout * distributed.size() then
    errors.raise("average_gradients: the ranks disagree on the shapes of the parameters, or on their order")
  end
  if total == 0 then errors.raise("average_gradients: the weight is 0 on every rank") end
  for i, parameter in ipairs(parameters) do
    if counts[i] == 0 then parameter.grad = nil end
  end
  for _, bucket in ipairs(into_buckets(parameters, counts, limit)) do
    average(bucket, weight / total)
  end
end

--- Replaces each gradient by the mean over all ranks. If the loss is a mean over this rank's examples, `weight` is
--- their number, and the result is the gradient of the whole batch.
---@param parameters moth.Tensor[]
---@param options { weight: number?, bucket_bytes: number? }?
function parallel.average_gradients(parameters, options)
  local caller = "average_gradients"
  errors.check(is_list(parameters), caller, "the parameters", "a list of tensors", parameters)
  for i = 1, table.maxn(parameters) do
    errors.check(moth.is_tensor(parameters[i]), caller, "each parameter", "a tensor", parameters[i])
  end
  options = errors.options(caller, options, { weight = "number", bucket_bytes = "number" })
  local weight, limit = options.weight or 1, options.bucket_bytes or BUCKET_BYTES
  errors.check(weight >= 0 and weight < math.huge, caller, "the weight", "a number from 0", weight)
  errors.check(limit >= 0, caller, "bucket_bytes", "a number from 0", limit)
  if distributed.size() > 1 or weight == 0 then moth.no_grad(average_all, parameters, weight, limit) end
end

return parallel
