--- Collectives and data-parallel training on MPI. Every rank loads this module, which joins the job.
local errors = require("moth.internal.errors")
local ffi = require("ffi")
local moth = require("moth")

ffi.cdef('int moth_mpi_is_started(int *flag) __asm__("MPI_Initialized");')

--- The number of ranks that the launcher reports. MPICH, and Slurm without PMIx, set PMI_SIZE.
local LAUNCHED = tonumber(os.getenv("OMPI_COMM_WORLD_SIZE") or os.getenv("PMI_SIZE"))

--- Whether a launcher has started this process as a rank, or its host has started MPI.
local function is_in_job()
  if LAUNCHED or os.getenv("PMIX_RANK") then return true end
  local started = ffi.new("int[1]")
  return pcall(function() ffi.C.moth_mpi_is_started(started) end) and started[0] ~= 0
end

local function define_ops()
  if moth.ops.distributed and moth.ops.distributed.rank then return end
  if is_in_job() then
    local loaded, err = pcall(moth.load_library, "libmoth_mpi.so")
    if loaded then return end
    -- Only dlerror's text tells an absent plugin from a broken one, whose error must reach the user.
    if not tostring(err):find("libmoth_mpi.so: cannot open shared object file", 1, true) then error(err, 0) end
    if LAUNCHED ~= 1 then -- each rank would take itself for the only one
      errors.raise("distributed: this is an MPI job, but libmoth_mpi.so is not beside Moth; make builds it on Open MPI")
    end
  end
  require("moth.distributed.world_of_one")
end

define_ops()

local ops = moth.ops.distributed
local RANK, SIZE = ops.rank(), ops.size()
if LAUNCHED and LAUNCHED ~= SIZE then
  errors.raise("distributed: %d ranks were started, but Open MPI sees %d; use its own mpirun", LAUNCHED, SIZE)
end

---@class moth.distributed
---@field all_reduce fun(x: moth.Tensor, op: "sum"|"product"|"min"|"max"|"avg"|nil): moth.Tensor in place
---@field broadcast fun(x: moth.Tensor, src: integer?): moth.Tensor in place
---@field all_gather fun(x: moth.Tensor): moth.Tensor those of all ranks, stacked
---@field send fun(x: moth.Tensor, dst: integer)
---@field recv fun(x: moth.Tensor, src: integer): moth.Tensor in place
---@field barrier fun()
local distributed = {}

for _, name in ipairs({ "all_reduce", "broadcast", "all_gather", "send", "recv", "barrier" }) do
  distributed[name] = ops[name]
end

--- This process's rank, counted from 0 as in MPI.
---@return integer
function distributed.rank() return RANK end

---@return integer
function distributed.size() return SIZE end

--- How tensors on GPUs travel between the ranks.
---@return "nccl"|"host" route
---@return string? why it is not NCCL
function distributed.gpu_route()
  local lack = ops.lacks_nccl()
  if lack == "" then return "nccl" end
  return "host", lack
end

-- The scripts below are written against the module.
package.loaded["moth.distributed"] = distributed
local checkpoint = require("moth.distributed.checkpoint")
local parallel = require("moth.distributed.parallel")
distributed.broadcast_module, distributed.average_gradients = parallel.broadcast_module, parallel.average_gradients
distributed.shard = parallel.shard
distributed.save_checkpoint, distributed.load_checkpoint = checkpoint.save, checkpoint.load

return distributed
