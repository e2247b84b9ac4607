--- usage: moth spec/fuzz/main.lua FIRST_SEED CALLS [verbose]
--- Runs seeded rounds of hostile calls until it has made that many. Each call must give a result, or an error that is
--- not Lua's own from inside Moth. After each round, Moth must work as before and hold no more tensors. `verbose`
--- prints each call before it is made.
local callbacks = require("spec.fuzz.callbacks")
local ffi = require("ffi")
local moth = require("moth")
local round = require("spec.fuzz.round")
local step = require("spec.fuzz.calls")

local STEPS, FUEL, SECONDS_FOR_A_ROUND = 300, 24, 120

ffi.cdef("unsigned alarm(unsigned); char *mkdtemp(char *); int chdir(const char *);")

callbacks.step = step

--- A coroutine that yields is resumed later, or dropped.
local function take_step()
  round.depth, round.fuel = 0, FUEL
  if round.chance(0.75) then return pcall(step) end
  local job = round.chance(0.2) and round.recall("coroutine") or coroutine.create(step)
  coroutine.resume(job)
  if coroutine.status(job) == "suspended" and round.chance(0.7) then round.meet(job, "coroutine") end
end

local SHARED_KEYS = {}
for i, name in ipairs({ "autograd", "complex", "lazy", "named", "nested", "quantized" }) do
  SHARED_KEYS[i] = require("moth.wrappers." .. name)
end

local function run(seed)
  round.start(seed)
  moth.seed(seed)
  collectgarbage() -- so that finalizers run at the same steps, whatever came before
  moth.configure({ max_bytes = round.MAX_BYTES, threads = 2, gc = "auto", entry = round.pick({ "ffi", "c" }) })
  moth.configure({ deterministic = round.chance(0.1) })
  for i = 1, STEPS do
    take_step()
    for _, keys in ipairs(i % 30 == 0 and { SHARED_KEYS, round.met.mode or {}, round.met.wrapper } or {}) do
      round.switch_off(keys)
    end
  end
  for _, library in ipairs(round.met.library or {}) do
    pcall(library.close, library)
  end
  round.met, round.sandbox, round.buffer, round.fuel = nil, nil, nil, 0
end

local function check_health()
  moth.configure({ max_bytes = round.MAX_BYTES, deterministic = false })
  local x = moth.tensor({ 1, 2 }):requires_grad_()
  moth.sum(x * x):backward()
  assert(x.grad:get(2) == 4 and #moth.explain("neg", moth.zeros({})) == 1, "a key is still on")
  moth.testing.check_mode(moth.mode({ name = "idle" }), { ops = { "zeros" } }) -- it keeps its last sample's tensors
end

--- What a finalizer holds goes a cycle later.
local function tensors_left(expected)
  for _ = 1, 8 do
    if moth.memory().tensors <= expected then break end
    collectgarbage()
  end
  return moth.memory().tensors
end

local seed, wanted = assert(tonumber(arg[1]), "no first seed"), assert(tonumber(arg[2]), "no number of calls")
local function say(text) io.stderr:write(text, "\n") end
round.log = arg[3] and say

local template = (os.getenv("TMPDIR") or "/tmp") .. "/moth-fuzz-XXXXXX"
local folder = ffi.string(assert(ffi.C.mkdtemp(ffi.new("char[?]", #template + 1, template))))
assert(ffi.C.chdir(folder) == 0)
rawset(_G, "print", function() end) -- the modes' reports

local first, held = seed, tensors_left(0)
while round.calls < wanted do
  say("seed " .. seed)
  ffi.C.alarm(SECONDS_FOR_A_ROUND) -- ends the process if a call hangs
  for name in ("npy npz safetensors mothgraph json onnx pt"):gmatch("%S+") do
    os.remove("a." .. name)
  end
  run(seed)
  jit.flush() -- a trace keeps the functions that it has met
  tensors_left(held)
  moth.scope(check_health)
  local left = tensors_left(held)
  if left > held then error(("seed %d leaks %d tensors"):format(seed, left - held)) end
  seed = seed + 1
end
os.execute("rm -r '" .. folder .. "'")
say(("%d calls in seeds %d to %d, of which %d raised an error"):format(round.calls, first, seed - 1, round.failures))
for _, line in ipairs(round.sorted_keys(round.raw_errors)) do
  say(round.raw_errors[line])
end
assert(not next(round.raw_errors), "Lua raised those errors inside Moth")
