--- Defines the ops of backends/mpi for a process that is in no job, and so needs no MPI.
local handler_tables = require("moth.internal.handler_tables")
local moth = require("moth")
local raise = require("moth.internal.errors").raise

local REDUCTIONS = { sum = true, product = true, min = true, max = true, avg = true }

local function all_reduce(x, op)
  if not REDUCTIONS[op] then
    raise("distributed::all_reduce: op must be sum, product, min, max or avg, got '%s'", op)
  end
  if op == "avg" and not x:is_floating_point() then
    raise("distributed::all_reduce: avg needs a float dtype, got %s", x:dtype())
  end
  return x:copy_(x) -- a real write, as among several ranks
end

local function broadcast(x, src)
  if src ~= 0 then raise("distributed::broadcast: there is no rank %.0f; they are from 0 to 0", src) end
  return x:copy_(x)
end

local function alone(name)
  return function() raise("distributed::%s: needs another rank than its own, and this is a world of one", name) end
end

local AT_ONCE = { data_dependent = true }

local library = moth.library("distributed")
for _, row in ipairs({
  { 'all_reduce(Tensor(a!) x, str op="sum") -> Tensor(a!)', all_reduce, AT_ONCE },
  { "broadcast(Tensor(a!) x, int src=0) -> Tensor(a!)", broadcast, AT_ONCE },
  { "all_gather(Tensor x) -> Tensor", function(x) return x:unsqueeze(1):clone() end, AT_ONCE },
  { "send(Tensor x, int dst) -> ()", alone("send"), AT_ONCE },
  { "recv(Tensor(a!) x, int src) -> Tensor(a!)", alone("recv"), AT_ONCE },
  { "barrier() -> ()", function() end, AT_ONCE },
  { "rank() -> int", function() return 0 end },
  { "size() -> int", function() return 1 end },
  { "lacks_nccl() -> str", function() return "this is a world of one" end, AT_ONCE },
}) do
  library:def(row[1], { tags = row[3] })
  for _, backend in ipairs(handler_tables.backends) do
    if backend.name == "cpu" or backend.name == "cuda" then library:impl(row[1]:match("^[%w_]+"), backend, row[2]) end
  end
end
