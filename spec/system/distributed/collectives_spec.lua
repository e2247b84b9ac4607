local helpers = require("spec.support.helpers")
local support = require("spec.system.distributed.support")

local CHECKS = 7

local function passes(size, output, status)
  assert.equal(0, status, output)
  assert.equal(CHECKS * size, select(2, output:gsub(": rank %d of " .. size .. "\n", "")), output)
end

local DESCRIBE = [[for _, name in ipairs(moth.list_ops()) do
  if name:find("^distributed::") then print(moth.op(name).schema, moth.op(name).tags.data_dependent) end end]]

describe("the collectives", function()
  for size = 2, 3 do
    it(
      ("work among %d ranks"):format(size),
      function() passes(size, support.run(size, { support.launcher, "spec/system/distributed/ranks.lua", "cpu" })) end
    )
  end

  it("work without mpirun, as the same ops", function()
    passes(1, helpers.launch({ "spec/system/distributed/ranks.lua", "cpu" }))
    assert.same({ support.job(1, DESCRIBE) }, { helpers.launch({ "-e", support.PRELUDE .. DESCRIBE }) })
  end)

  it("need no plugin without mpirun, and do not take each rank of a job for the only one", function()
    local folder, remove = support.folder()
    finally(remove)
    helpers.shell(("cp %s %s"):format(support.launcher, folder))
    local code = support.PRELUDE .. "print(rank, dist.size())"
    assert.same({ "0\t1\n", 0 }, { helpers.shell(folder .. "/moth -e " .. helpers.quote(code)) })
    assert.matches("libmoth_mpi.so is not beside Moth", (support.run(2, { folder .. "/moth", "-e", code })), 1, true)
  end)

  it("do not take each rank of another MPI's launcher for the only one", function()
    local output, status = support.run(1, { "env", "OMPI_COMM_WORLD_SIZE=2", support.launcher, "-e", support.PRELUDE })
    assert.is_truthy(status ~= 0 and output:find("2 ranks were started, but Open MPI sees 1"), output)
  end)

  it("join a host that has started MPI, and leave it its messages and the ending", function()
    local code = support.PRELUDE
      .. [[print("sum " .. dist.all_reduce(moth.tensor(rank + 1)):item())
      if rank == 0 then dist.send(moth.tensor(1), 1) else dist.recv(moth.tensor(0), 0) end]]
    local output, status = support.run(2, { helpers.build .. "/tests/mpi/host", code })
    assert.equal(0, status, output)
    assert.equal(2, select(2, output:gsub("sum 3\n", "")), output)
    assert.is_truthy(output:find("rank 0 heard 1") and output:find("rank 1 heard 0"), output)
  end)
end)

describe("a rank that has not yet used moth.distributed", function()
  local IS_LAST = 'local is_last = os.getenv("OMPI_COMM_WORLD_RANK") == "2" '
  local BARRIER = ' require("moth").distributed.barrier()'

  local function run(code, prefix, program)
    local words = program and { program, IS_LAST .. code } or { support.launcher, "-e", IS_LAST .. code }
    return support.run(3, words, prefix)
  end

  it("ends the job if it has exited before any other starts MPI", function()
    local folder, remove = support.folder()
    finally(remove)
    local script = [[if [ $OMPI_COMM_WORLD_RANK = 2 ]; then echo $$ >$0/new && mv $0/new $0/pid; exit 0; fi
      until [ -e $0/pid ] && ! kill -0 $(cat $0/pid) 2>/dev/null; do sleep 0.05; done; exec "$@"]]
    local output, status = support.run(3, { "sh", "-c", script, folder, support.launcher, "-e", BARRIER })
    assert.are_not.equal(0, status, output)
    assert.matches("rank 2 has ended without using moth.distributed", output, 1, true)
  end)

  it("is waited for, even with its output closed", function()
    local script = '[ $OMPI_COMM_WORLD_RANK != 2 ] || { exec >/dev/null 2>&1; sleep 3; }; exec "$@"'
    assert.same({ "", 0 }, { support.run(3, { "sh", "-c", script, "sh", support.launcher, "-e", BARRIER }) })
  end)

  it("ends the job at the deadline", function()
    local output, status =
      run("if is_last then os.execute('sleep 100') end" .. BARRIER, "MOTH_DISTRIBUTED_START_TIMEOUT=1")
    assert.are_not.equal(0, status, output)
    assert.matches("has not used moth.distributed within 1 s", output, 1, true)
  end)

  it("has the others raise at the deadline in a host that has started MPI", function()
    local host = helpers.build .. "/tests/mpi/host"
    local output = run("if is_last then return end" .. BARRIER, "MOTH_DISTRIBUTED_START_TIMEOUT=0.2", host)
    assert.equal(2, select(2, output:gsub("has not used moth.distributed within 0.2 s", "")), output)
  end)
end)

describe("a job ends with a message", function()
  local function ends(title, size, code, message, prefix)
    it(title, function()
      local output, status = support.job(size, code, prefix)
      assert.are_not.equal(0, status, output)
      assert.matches(message, output)
    end)
  end
  local OTHERS_WAIT = " dist.all_reduce(moth.ones({ 2 }))"

  ends("on a script error", 3, 'if rank == 1 then error("no data") end' .. OTHERS_WAIT, "moth: .*no data")
  ends(
    "when a rank is killed",
    3,
    'local ffi = require("ffi") ffi.cdef("int raise(int)") if rank == 2 then ffi.C.raise(9) end' .. OTHERS_WAIT,
    "rank 2 .*signal 9"
  )
  ends("when a rank leaves early", 3, "if rank == 0 then return end" .. OTHERS_WAIT, "all_reduce: rank 0 has ended")
  ends("when the ranks disagree", 2, "dist.all_reduce(moth.ones({ rank + 1 }))", "disagree: .*float32 1, sum")
  ends(
    "when a rank waits for one that waits for all, even if the script goes on",
    3,
    "print(pcall(function() if rank == 0 then dist.recv(moth.ones({ 2 }), 1) end"
      .. OTHERS_WAIT
      .. " end)) print(pcall(dist.barrier))",
    "disagree: [^\n]*recv"
  )
  ends(
    "when ranks wait for each other in a ring",
    3,
    "dist.recv(moth.ones({ 2 }), (rank + 1) % 3)",
    "recv: rank %d has waited 0.2 s for rank %d",
    "MOTH_DISTRIBUTED_TIMEOUT=0.2"
  )
end)
