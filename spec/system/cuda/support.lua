--- What the specs of a GPU share.
local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local support = {}

support.is_emulated = moth.cuda.get_device_name():lower():find("emulated") ~= nil

--- The emulator's counters and controls, or nil on a real GPU.
if support.is_emulated then
  ffi.cdef("extern int emulated_waits, emulated_products, emulated_graph_launches; void emulated_illegal_access(void);")
  support.emulator = ffi.load(helpers.build .. "/libmoth_cuda.so")
end

function support.ints(list) return helpers.ints(list):to("cuda") end

--- Runs a test where `condition` holds, and otherwise reports it as skipped.
function support.it_if(condition, needs, title, test)
  if condition then return require("busted").it(title, test) end
  require("busted").pending(("%s: needs %s"):format(title, needs))
end

--- Runs code in a process of its own, where it has `moth` and `GPU`, and returns what it printed.
function support.apart(code, prefix)
  local output, status =
    helpers.launch({ "-e", 'moth, GPU = require("moth"), { device = "cuda" }', "-e", code }, prefix)
  assert(status == 0, output)
  return output
end

local TOLERANCES = { float64 = 1e-11, float32 = 1e-4, float16 = 4e-3, bfloat16 = 3e-2 }

function support.normal(...) return moth.randn({ ... }, { dtype = "float64" }) end

--- Runs an op on the GPU in each of `dtypes`, and on the CPU in float64. Errors count beside the largest element.
function support.agrees(dtypes, name, ...)
  local args, count = { ... }, select("#", ...)
  local function run(dtype, computed, device)
    local function moved(t) return (t:is_floating_point() and t:to(dtype):to(computed) or t):to(device) end
    return { moth[name](unpack(moth.map(args, moved), 1, count)) }
  end
  for dtype in dtypes:gmatch("%S+") do
    local got = run(dtype, dtype, "cuda")
    for i, expected in ipairs(run(dtype, "float64", "cpu")) do
      local error = ((got[i]:to("cpu"):to("float64") - expected):abs():amax() / expected:abs():amax()):item()
      assert(error <= TOLERANCES[dtype], ("result %d of %s is off by %g in %s"):format(i, name, error, dtype))
    end
  end
end

return support
