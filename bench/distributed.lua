--- An epoch of the Fashion-MNIST example, shared among ranks on this machine. distributed.py is its twin.
local moth = require("moth")

local MPIRUN =
  "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"

local work = {}

--- What each rank runs. Only rank 0 gives the time.
---@param batch integer of all ranks together
function work.rank_epoch(batch)
  local distributed, nn, images, labels = moth.distributed, moth.nn, require("idx").fashion_mnist("train")
  local model = distributed.broadcast_module(nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)))
  local parameters = model:parameters()
  local optimizer = moth.optim.Adam(parameters, { lr = 1e-3 })
  local batches = distributed.broadcast(moth.randperm(labels:numel())):split(batch)
  local function step(rows)
    rows = distributed.shard(rows)
    moth.cross_entropy(model(images:index_select(1, rows)), labels:index_select(1, rows)):backward()
    distributed.average_gradients(parameters, { weight = rows:numel() })
    optimizer:step()
    optimizer:zero_grad()
  end
  local start = moth.clock()
  for _, rows in ipairs(batches) do
    moth.scope(step, rows)
  end
  if distributed.rank() > 0 then os.exit(0) end
  return moth.clock() - start
end

---@param ranks integer
---@param batch integer
function work.epoch(ranks, batch)
  if ranks == 1 then return work.rank_epoch(batch) end
  local pipe =
    assert(io.popen(("%s -n %d %s %s 1 distributed rank_epoch %d"):format(MPIRUN, ranks, arg[-1], arg[0], batch)))
  local seconds = tonumber(pipe:read("*a"))
  pipe:close()
  return seconds or error("the job failed", 0)
end

return work
