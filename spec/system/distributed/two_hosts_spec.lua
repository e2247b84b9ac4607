--- Jobs over TCP, on two hosts that two_hosts.sh makes of this machine. Without the right to make them, all is skipped.
local files = require("spec.io.files.support")
local helpers = require("spec.support.helpers")
local moth = require("moth")
local support = require("spec.system.distributed.support")

local quote, shell = helpers.quote, helpers.shell

local SCRIPT = shell("realpath spec/system/distributed/two_hosts.sh"):match("[^\n]+")
local HOSTS = ("%s moth-test-%s"):format(SCRIPT, shell("echo $PPID"):match("%d+"))
local MPIRUN = "mpirun --allow-run-as-root --bind-to none --host 192.0.2.1,192.0.2.2 -n 2 --mca pml ob1"
  .. " --mca btl self,tcp --mca odls_base_sigkill_timeout 0 --mca plm_rsh_agent "
  .. quote(HOSTS)

local function hosts(action)
  local output, status = shell(HOSTS .. " " .. action)
  assert.equal(0, status, output)
  return output
end

local refusal, refused = shell(("(%s make && %s slow)"):format(HOSTS, HOSTS))
shell(HOSTS .. " remove")

local function given_hosts(title, test)
  if refused == 0 then return it(title, test) end
  pending(("%s (this machine refuses the network: %s)"):format(title, refusal:match("[^\n]*")))
end

describe("two hosts", function()
  local folder, remove

  before_each(function()
    folder, remove = support.folder()
    files.write(folder .. "/log", "")
    if refused == 0 then hosts("make") end
  end)
  after_each(function()
    if refused == 0 then hosts("remove") end
    remove()
  end)

  local function log() return files.read(folder .. "/log") end

  --- Starts a job, whose output and then status go to the log.
  local function start(options, words)
    local job = ("TMPDIR=%s %s %s %s %s; echo status $?"):format(folder, MPIRUN, options, support.launcher, words)
    shell(("(%s 192.0.2.1 %s >%s/log 2>&1 </dev/null &)"):format(HOSTS, quote(job), folder))
  end

  local function wait_until(holds)
    local deadline = os.time() + 60
    while not holds() do
      assert(os.time() < deadline, "the job hung:\n" .. log())
      shell("sleep 0.05")
    end
  end

  local function status() return tonumber(log():match("status (%d+)\n$")) end
  local function has_ranks() return ("\n" .. hosts("left")):find("\nmoth\n") end

  local function training(epochs, name)
    require("spec.support.short_data")(folder, 5 * 64 + 2)
    return ("examples/fashion_mnist.lua %d %s --checkpoint %s/%s.safetensors"):format(epochs, folder, folder, name)
  end

  local function checkpoint(name) return moth.load(("%s/%s.safetensors"):format(folder, name)) end

  given_hosts("train the main job to the weights of one process", function()
    assert.equal(0, select(2, shell(support.launcher .. " " .. training(2, "one"))))
    start("", training(2, "two"))
    wait_until(status)
    assert.equal(0, status(), log())
    local difference = support.largest_difference(checkpoint("one"), checkpoint("two"))
    assert.is_true(difference <= 1e-5, difference)
    local steps, gradient_bytes = 12, 784 * 256 * 4
    assert.is_true(tonumber(hosts("received")) > steps * gradient_bytes)
  end)

  given_hosts("end the main job on both when mpirun finds the link cut, and keep its checkpoint", function()
    local keepalive = "--mca oob_tcp_keepalive_time 1 --mca oob_tcp_keepalive_intvl 1 --mca oob_tcp_keepalive_probes 2"
    start(keepalive, training(1e6, "cut"))
    wait_until(function() return log():find("test accuracy") end)
    hosts("cut")
    wait_until(function() return status() and hosts("left") == "" end)
    assert.are_not.equal(0, status())
    assert.matches("lost communication with a remote daemon", log())
    assert.is_true(checkpoint("cut").step:item() >= 1)
  end)

  local function start_code(code) start("-x MOTH_DISTRIBUTED_TIMEOUT=2", "-e " .. quote(support.PRELUDE .. code)) end

  given_hosts("end their ranks at Moth's limit if the link is cut between ops", function()
    local code = "for step = 1, 3 do dist.barrier() if rank == 0 and step == 1 then os.execute(%q) end end"
    start_code(code:format(HOSTS .. " cut"))
    wait_until(function() return log():find("rank 0 has waited 2 s for rank 1") and not has_ranks() end)
  end)

  given_hosts("end their ranks at Moth's limit if the link is cut in the middle of an op", function()
    hosts("slow")
    start_code("dist.all_reduce(moth.zeros({ 2 ^ 22 }))")
    wait_until(function() return tonumber(hosts("received")) > 2e5 end)
    hosts("cut")
    local message = "distributed::all_reduce: rank 0 has not finished moving the elements within 2 s"
    wait_until(function() return log():find(message) and not has_ranks() end)
  end)
end)
