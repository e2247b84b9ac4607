--- Runs examples/love on LÖVE itself.
local helpers = require("spec.support.helpers")

local quote, shell = helpers.quote, helpers.shell

describe("the game", function()
  local folder

  local function love(before, ...)
    local settings = ("XDG_DATA_HOME=%s/data LUA_CPATH=%s"):format(folder, quote(helpers.build .. "/?.so"))
    local output, status = shell(("%s timeout 60 %s love %s"):format(settings, before, table.concat({ ... }, " ")))
    assert.equal(0, status, output)
    local seen = {}
    for name, value in output:gmatch("([%w_]+)=(%S+)") do
      seen[name] = tonumber(value)
    end
    return output, seen
  end

  setup(function()
    folder = shell("mktemp -d"):match("[^\n]+")
    local copy = "cp -r examples/love F/driven && mv F/driven/main.lua F/driven/game.lua"
    assert.same(
      { "", 0 },
      { shell((copy .. " && cp spec/system/game/driver.lua F/driven/main.lua"):gsub("F/", folder .. "/")) }
    )
  end)
  after_each(function() shell("rm -rf " .. quote(folder .. "/data")) end)
  teardown(function() shell("rm -r " .. quote(folder)) end)

  it("runs from a .love archive, with the network that it ships", function()
    assert.same({ "", 0 }, { shell(("MAKEFLAGS= make -s BUILD=%s %s/moths.love"):format(folder, folder)) })
    local output = love("", folder .. "/moths.love", "--headless --frames 3")
    assert.is_true(tonumber(output:match("3 frames, .* loss ([%d.]+);")) < 2, output)
  end)

  it("learns, paints over many frames and reloads its mode, without a window", function()
    local output, seen = love("", folder .. "/driven", "--headless")
    assert.is_true(seen.last_loss < seen.first_loss / 3, output)
    assert.is_true(seen.first_sky < 0.5 and seen.first_sky < seen.last_sky, output)
    assert.is_true(seen.embers_in_sight > 30000 and seen.tensors < 200, output)
    assert.matches(
      "\nReloaded nerves.lua\nnerves.lua:1: unexpected symbol[^\n]*\nnerves.lua:1: [^\n]*no_such_method",
      output
    )
    assert.matches("\nthe steering is not finite\n", output)
    assert.is_true(seen.fleeing > 0, "the last good version, which steers all one way, is not in place\n" .. output)
  end)

  it("draws the lamp at the mouse, the embers and the profiler, under Xvfb", function()
    local output, seen = love("xvfb-run -a -s '-screen 0 1280x720x24'", folder .. "/driven")
    assert.is_true(seen.dark < 0.4 and seen.lamp > 0.8, output)
    assert.is_true(seen.overlay > seen.plain + 0.1 and seen.fire > seen.no_fire + 0.1, output)
  end)
end)
