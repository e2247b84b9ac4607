--- What the specs share.
local assert = require("luassert")
local moth = require("moth")

local helpers = {}

helpers.is_windows = jit.os == "Windows"

local wine = helpers.is_windows and require("spec.support.wine")
if wine then rawset(os, "tmpname", wine.tmpname) end

local function show(value)
  if type(value) ~= "table" then return tostring(value) end
  local parts = {}
  for i, item in ipairs(value) do
    parts[i] = show(item)
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

helpers.show = show

local function plain(value)
  return moth.map(value, function(t) return t:totable() end)
end

--- Asserts that tensors, nested lists or plain values agree. NaN agrees with NaN.
function helpers.close(expected, got, tolerance)
  tolerance = tolerance or 1e-5
  moth.testing.assert_close(plain(got), plain(expected), { rtol = tolerance, atol = tolerance, equal_nan = true })
end

--- Asserts that `fn` raises, with each of the given texts in the message, and returns the message.
function helpers.raises(fn, ...)
  local ok, message = pcall(fn)
  assert.is_false(ok, "no error was raised")
  for _, text in ipairs({ ... }) do
    assert.matches(text, tostring(message), 1, true)
  end
  return message
end

--- The formatter cannot read `1LL`.
helpers.int64 = require("ffi").typeof("int64_t")

function helpers.ints(list) return moth.tensor(list, { dtype = "int64" }) end

--- A mode that appends "name:op" to `log` for each call.
function helpers.spy(name, log)
  return moth.mode({
    name = name,
    fallback = function(_, call)
      log[#log + 1] = name .. ":" .. call.op.name
      return call:forward()
    end,
  })
end

--- A wrapper that counts its calls, and otherwise changes nothing.
function helpers.forwarding_wrapper(name, below)
  return moth.wrapper({
    name = name,
    below = below,
    calls = 0,
    fallback = function(self, call)
      self.calls = self.calls + 1
      return self:wrap(self:unwrap(call):forward())
    end,
  })
end

--- A graph after its way through a file.
function helpers.saved_and_loaded(graph)
  local stem = os.tmpname()
  moth.save(stem .. ".mothgraph", graph)
  local loaded = moth.load(stem .. ".mothgraph")
  os.remove(stem)
  os.remove(stem .. ".mothgraph")
  return loaded
end

--- A function that draws from 1 to `count`, apart from Moth's and Lua's generators.
function helpers.new_random(seed)
  local state = seed * 7919 % 2147483647
  return function(count)
    state = state * 48271 % 2147483647
    return math.floor(state / 7) % count + 1
  end
end

--- The folder of the build under test.
helpers.build = os.getenv("MOTH_BUILD") or "build"
--- The command that runs its programs, if they are for another platform.
helpers.runner = os.getenv("MOTH_RUNNER") or ""

function helpers.quote(word) return "'" .. word:gsub("'", "'\\''") .. "'" end

--- Runs a shell command, and returns all that it printed and its exit status.
function helpers.shell(command)
  if wine then return wine.shell(command) end
  local pipe = assert(io.popen(command .. ' 2>&1; echo ":$?"'))
  local output, status = pipe:read("*a"):match("^(.*):(%d+)\n$")
  pipe:close()
  return output, tonumber(status)
end

--- Runs a program for the platform under test, with a list of arguments.
function helpers.execute(program, words, prefix)
  local command = { prefix or "", helpers.runner, helpers.quote(program) }
  for _, word in ipairs(words) do
    command[#command + 1] = helpers.quote(word)
  end
  local output, status = helpers.shell(table.concat(command, " "))
  return wine and output:gsub("\r\n", "\n") or output, status
end

--- Runs the launcher with a list of arguments. `prefix` may set variables, as in "MOTH_SIMD=portable".
function helpers.launch(words, prefix) return helpers.execute(helpers.build .. "/moth", words, prefix) end

return helpers
