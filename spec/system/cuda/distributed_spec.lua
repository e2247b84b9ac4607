local helpers = require("spec.support.helpers")
local jobs = require("spec.system.distributed.support")
local moth = require("moth")
local support = require("spec.system.cuda.support")

local function has(library) return select(2, helpers.shell(("test -f %s/%s"):format(helpers.build, library))) == 0 end

--- Under AddressSanitizer, dlopen ignores the rpath that leads to libmoth_nccl.so.
local function job(ranks, code, prefix)
  return jobs.job(ranks, code, ("LD_LIBRARY_PATH=%s:$LD_LIBRARY_PATH %s"):format(helpers.build, prefix or ""))
end

local it_if, has_mpi = support.it_if, has("libmoth_mpi.so")
local has_nccl = has("libmoth_nccl.so") and moth.cuda.device_count() > 1

--- Runs every op with each rank's tensors on this device, and returns the route that they took.
local function route_of(device, prefix)
  local output, status = job(
    2,
    ("local device = moth.empty({}, { device = %s }):device()\n"):format(device)
      .. [[local function show(t) if rank == 1 then print(t:device() == device, unpack(t:flatten():totable())) end end
      local function own(dtype) return moth.tensor({ { rank, 2 }, { 4, 6 * rank } }):to(device, dtype):t() end
      show(dist.all_reduce(own("float16"), "avg"))
      show(dist.all_reduce(own("float32"), "max"))
      show(dist.all_gather(own("int8")))
      show(rank == 0 and dist.send(own("int64"), 1) or rank == 1 and dist.recv(own("int64"), 0))
      show(dist.broadcast(own("float32")))
      show(dist.broadcast(own("float32"):to(rank == 0 and "cpu" or device)))
      if rank == 1 then print(dist.gpu_route()) end]],
    prefix
  )
  local results, route = output:gsub("\t", " "):match("^(.*\n)(.+)\n$")
  local expected = "true 0.5 4 2 3\ntrue 1 4 2 6\ntrue 0 4 2 0 1 4 2 6\n" .. ("true 0 4 2 0\n"):rep(3)
  assert.same({ expected, 0 }, { results, status }, output)
  return route
end

describe("the collectives", function()
  it_if(
    has_mpi,
    "Open MPI",
    "go through the host for ranks that share a GPU",
    function() assert.matches("^host .*NCCL", route_of('"cuda"')) end
  )

  it_if(
    has_nccl,
    "NCCL and two GPUs",
    "take NCCL's route for ranks on GPUs of their own",
    function() assert.equal("nccl", route_of('"cuda:" .. rank')) end
  )

  local emulates_nccl = has_nccl and support.is_emulated

  it_if(emulates_nccl, "the emulator and Open MPI", "say why NCCL could not start", function()
    local route = route_of('"cuda:" .. rank', "MOTH_EMULATED_NCCL=refuses")
    assert.equal("host NCCL could not start on rank 0: unhandled system error", route)
  end)

  for fault, message in pairs({ fails = "there was a network error", hangs = "not finished within 1 s" }) do
    it_if(emulates_nccl, "the emulator and Open MPI", "raise if NCCL " .. fault, function()
      local code = [[local x = moth.ones({ 4 }, { device = "cuda:" .. rank })
        io.write(select(2, pcall(dist.all_reduce, x)) .. " " .. x:sum():item() .. "\n")]]
      local output = job(2, code, "MOTH_DISTRIBUTED_TIMEOUT=1 MOTH_EMULATED_NCCL=" .. fault)
      assert.matches("all_reduce: NCCL failed on rank %d: [^\n]*" .. message .. "[^\n]* 4\n", output)
    end)
  end
end)
