local helpers = require("spec.support.helpers")
local support = require("spec.system.distributed.support")

local has_plugin = select(2, helpers.shell("test -f " .. helpers.build .. "/libmoth_mpi.so")) == 0

describe("the collectives", function()
  local with_plugin = has_plugin and it or pending

  with_plugin("take tensors on GPUs, of any strides, and beside tensors on the host", function()
    local output, status = support.job(
      2,
      [[local device = "cuda:" .. rank % moth.cuda.device_count()
      local function show(t) if rank == 1 then print(t:device() == device, unpack(t:flatten():totable())) end end
      local function own(dtype) return moth.tensor({ { rank, 2 }, { 4, 6 * rank } }):to(device, dtype):t() end
      show(dist.all_reduce(own("float16"), "avg"))
      show(dist.all_reduce(own("float32"), "max"))
      show(dist.all_gather(own("int8")))
      show(rank == 0 and dist.send(own("int64"), 1) or rank == 1 and dist.recv(own("int64"), 0))
      show(dist.broadcast(own("float32"):to(rank == 0 and "cpu" or device)))]]
    )
    local expected = "true 0.5 4 2 3\ntrue 1 4 2 6\ntrue 0 4 2 0 1 4 2 6\ntrue 0 4 2 0\ntrue 0 4 2 0\n"
    assert.same({ expected, 0 }, { (output:gsub("\t", " ")), status })
  end)
end)
