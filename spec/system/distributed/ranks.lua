-- What each rank of a job checks, in a world of any size. It prints a line for each check that it passes.
-- usage: moth spec/system/distributed/ranks.lua DEVICE
package.path = "./?.lua;" .. package.path
local helpers = require("spec.support.helpers")
local moth = require("moth")
local reference = require("spec.support.reference")

local dist, close, raises, device = moth.distributed, helpers.close, helpers.raises, arg[1]
local rank, size = dist.rank(), dist.size()

local function T(data, dtype) return moth.tensor(data, { dtype = dtype, device = device }) end

local function check(title, fn)
  moth.scope(fn)
  io.write(("%s: rank %d of %d\n"):format(title, rank, size))
  io.flush()
end

--- Each rank's tensor, which any rank can make. Sums and products of bytes wrap.
local function tensor_of(whose, shape, dtype)
  local high = (dtype == "int8" or dtype == "uint8") and 127 or dtype == "bool" and 1 or 5
  return moth.randint(0, high, shape, { generator = moth.generator(whose) }):to(device, dtype)
end

local function everyones(shape, dtype)
  local parts = {}
  for i = 1, size do
    parts[i] = tensor_of(i - 1, shape, dtype)
  end
  return moth.stack(parts)
end

local function each_case(fn)
  for _, dtype in ipairs(reference.DTYPES) do
    for _, shape in ipairs({ {}, { 0, 2 }, { 3, 37 } }) do
      for _, has_gaps in ipairs({ false, true }) do
        local function own()
          local x = tensor_of(rank, shape, dtype)
          return has_gaps and moth.stack({ x, x }, -1):select(-1, 2) or x
        end
        fn(own, everyones(shape, dtype), dtype)
      end
    end
  end
end

local function same(expected, got)
  assert(got:dtype() == expected:dtype() and got:device() == expected:device() and got:equal(expected), tostring(got))
end

check("all_reduce", function()
  each_case(function(own, all, dtype)
    for op, fold in ipairs({ "sum", "prod", "amin", "amax" }) do
      local x = own()
      assert(rawequal(x, dist.all_reduce(x, ({ "sum", "product", "min", "max" })[op])))
      same(all[fold](all, 1):to(dtype), x)
    end
    if reference.is_float(dtype) then close(all:mean(1), dist.all_reduce(own(), "avg"), reference.tolerance(dtype)) end
  end)
  for _, op in ipairs({ "min", "max" }) do
    assert(dist.all_reduce(moth.eye(size, { device = device })[rank + 1]:neg():sqrt(), op):isnan():all():item())
  end
end)

check("broadcast and all_gather", function()
  each_case(function(own, all)
    same(all[-1], dist.broadcast(own(), size - 1))
    same(all, dist.all_gather(own()))
  end)
  same(
    moth.range(0, size - 1):to(device):view({ size, 1 }):expand({ size, 2 }),
    dist.all_gather(T(rank, "int64"):expand({ 2 }))
  )
end)

check("send and recv", function()
  each_case(function(own, all)
    if rank > 0 then same(all[rank], dist.recv(own(), rank - 1)) end
    if rank < size - 1 then dist.send(own(), rank + 1) end
  end)
end)

check("modes, graphs and autograd", function()
  local log = {}
  local x = T({ 1, 2 })
  moth.with(helpers.spy("spy", log), function()
    dist.all_reduce(x)
    dist.barrier()
  end)
  assert(table.concat(log, " ") == "spy:distributed::all_reduce spy:distributed::barrier", log[1])
  assert(x:version() > 0)
  local before = moth.with(require("moth.wrappers.lazy"), function()
    local y = T({ 1 }) * 2
    return y + 1, dist.all_reduce(y)
  end)
  close({ 3 }, before:eval())
  local step = moth.compile(function(t) return dist.all_reduce(t * 2 + 1) * 2 end)
  close(moth.full({ 5000 }, 6 * size), step(moth.ones({ 5000 })))
  assert(moth.compile_stats(step).breaks[1].reason == "distributed::all_reduce")
  raises(function() moth.trace(dist.all_reduce, x) end, "inside trace")
  x:requires_grad_()
  raises(function() dist.all_reduce(x) end, "no_grad")
  raises(function() dist.all_gather(x):sum():backward() end, "has no derivative")
end)

check("bad arguments", function()
  raises(function() dist.all_reduce(T(1), "mean") end, "all_reduce: op must be sum, product, min, max or avg")
  raises(function() dist.all_reduce(T(1, "int32"), "avg") end, "all_reduce: avg needs a float dtype")
  raises(function() dist.broadcast(T(1), size) end, "broadcast: there is no rank " .. size)
  raises(function() dist.send(T(1), rank) end, "send: needs another rank")
  raises(function() dist.all_reduce(T({ 1 }):to_sparse()) end, "sparse")
  raises(function() dist.average_gradients({ T(1) }, { weight = 0 }) end, "the weight is 0 on every rank")
  raises(function() dist.average_gradients({ T(1), nil, T(1) }) end, "each parameter must be a tensor, got nil")
  raises(function() dist.save_checkpoint("no/such/folder.safetensors", {}, 1) end, "save: no/such/folder")
  raises(function() dist.average_gradients({ T(1) }, { weight = -1 }) end, "the weight must be a number from 0")
end)

check("disagreements", function()
  local is_odd = rank == size - 1
  local function disagree(fn, ...) return size > 1 and raises(fn, "the ranks disagree", ...) end
  disagree(function() dist.all_reduce(T({ { 1, 2 } }):view(is_odd and { 2, 1 } or { 1, 2 })) end, "1x2", "2x1")
  disagree(function() dist.all_gather(T(1, is_odd and "int32" or "float32")) end, "int32", "float32")
  disagree(function() dist.all_reduce(T(1), is_odd and "max" or "sum") end, "max", "sum")
  disagree(function() dist.broadcast(T(1), is_odd and rank or 0) end, "from 0")
  disagree(function() return is_odd and dist.all_gather(T(1)) or dist.barrier() end, "all_gather", "barrier")
  disagree(function() dist.average_gradients({ T({ { 1, 2 } }):view(is_odd and { 2, 1 } or { 1, 2 }) }) end, "shapes")
  if rank < 2 then
    disagree(function() dist.send(T(1), 1 - rank) end, "rank 0 calls send", "rank 1 calls send")
    disagree(function() return rank == 0 and dist.recv(T({ 1 }), 1) or dist.send(T({ 1, 2 }), 0) end, "float32 2")
  end
  close(size, dist.all_reduce(T(1)))
end)

check("data parallelism", function()
  local function network(seed)
    moth.seed(seed)
    local nn = moth.nn
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2):to("float64"), nn.Linear(2, 2)):to(device)
  end
  local model, first = network(rank), network(0)
  model[2].running_mean:fill_(rank)
  dist.broadcast_module(model)
  for name, t in pairs(first:state_dict()) do
    same(t, model:state_dict()[name])
  end
  for count, bucket_bytes in ipairs({ 0, 90, 1e6, 1e6 }) do -- a rank may get no example, and one layer no gradient
    local batch = moth.randn({ count, 4 }, { device = device, generator = moth.generator(count) })
    local function backward(m, x)
      m:zero_grad()
      m[3](m[1](x):tanh():to("float64")):square():mean():backward()
    end
    backward(first, batch)
    backward(model, dist.shard(batch))
    dist.average_gradients(model:parameters(), { weight = dist.shard(batch):size(1), bucket_bytes = bucket_bytes })
    for i, parameter in ipairs(first:parameters()) do
      close(parameter.grad, model:parameters()[i].grad)
    end
  end
  local lone = T({ 1 }):requires_grad_()
  lone.grad = rank == 0 and T({ size }) or nil
  dist.average_gradients({ lone })
  close({ 1 }, lone.grad)
end)
