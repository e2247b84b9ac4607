--- Runs MPI jobs on this machine alone, over shared memory.
local helpers = require("spec.support.helpers")

local support = {}

-- Open MPI keeps memory until the process ends, and waits a second between its signals to a job that has failed.
local MPIRUN = "ASAN_OPTIONS=detect_leaks=0 timeout -v -k 5 60 mpirun --allow-run-as-root --oversubscribe"
  .. " --bind-to none --host localhost --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
  .. " --mca odls_base_sigkill_timeout 0 -n "

--- Gives all that the job printed, and its exit status. `prefix` may set variables.
function support.run(ranks, words, prefix)
  local command = { prefix or "", MPIRUN .. ranks }
  for _, word in ipairs(words) do
    command[#command + 1] = helpers.quote(word)
  end
  local output, status = helpers.shell(table.concat(command, " ") .. " </dev/null")
  assert(not output:find("timeout: sending signal", 1, true), "the job hung:\n" .. output)
  return output, status
end

support.launcher = helpers.build .. "/moth"
support.PRELUDE = 'local moth = require("moth") local dist = moth.distributed local rank = dist.rank() '

--- The same for some code, which has `moth`, `dist` and `rank`.
function support.job(ranks, code, prefix)
  return support.run(ranks, { support.launcher, "-e", support.PRELUDE .. code }, prefix)
end

--- Between the weights of two checkpoints.
function support.largest_difference(a, b)
  local largest = 0
  for name, t in pairs(a) do
    if name:find("^model%.") then largest = math.max(largest, (t - b[name]):abs():amax():item()) end
  end
  return largest
end

--- A new folder, and the function that removes it.
function support.folder()
  local path = helpers.shell("mktemp -d"):gsub("\n", "")
  return path, function() helpers.shell("rm -r " .. path) end
end

return support
