--- examples/engine, in this build, in its ThreadSanitizer build, and in the build under AddressSanitizer.
local helpers = require("spec.support.helpers")

local function engine(folder, words) return helpers.shell(("%s%s/engine %s"):format(helpers.build, folder, words)) end

--- Runs the example's script, and expects so many runs that agree and leave nothing behind.
local function expect_runs(count, output, status)
  assert.equal(0, status, output)
  local digest = assert(output:match("^Played [^\n]* digest (%x+)"), output)
  local rest, runs = output:gsub("[^\n]* digest " .. digest .. ", [1-9]%d* requests from Moth, 0 bytes left\n", "")
  assert.same({ "", count }, { rest, runs })
end

local function with_script(text)
  local path = os.tmpname()
  local file = assert(io.open(path, "w"))
  file:write('local moth = require("moth") ', text)
  file:close()
  local output, status = engine("", path .. " 4 2 2")
  os.remove(path)
  assert.equal(1, status, output)
  return output
end

describe("the engine", function()
  it("replays a run bit for bit", function() expect_runs(2, engine("", "examples/engine/step.lua 60")) end)

  it("sees when a replay differs", function()
    local script = "return function(position) return position:add_(moth.clock() % 1):mean(1) end"
    assert.matches("the replay differs at frame 1", with_script(script))
  end)

  it("stops a script that kept the array from before it moved", function()
    local script = "local kept return function(position) kept = kept or position return kept:mean(1) end"
    assert.matches("revoked", with_script(script))
  end)

  it(
    "leaks nothing over 100 cycles of open and close",
    function() expect_runs(100, engine("/emulated", "examples/engine/step.lua 2 1 1 99")) end
  )
end)

describe("ThreadSanitizer", function()
  it("finds no race in the engine", function() expect_runs(2, engine("/tsan", "examples/engine/step.lua 20 4 6")) end)

  for _, name in ipairs({ "threads", "jobs", "registry", "manners" }) do
    it(("finds none in tests/%s_test.c"):format(name), function()
      local output, status = helpers.shell(("%s/tsan/tests/%s_test"):format(helpers.build, name))
      assert.equal(0, status, output)
    end)
  end
end)
