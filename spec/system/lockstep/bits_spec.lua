--- Checks that a deterministic context gives equal bits on each SIMD level of the build under test.
local helpers = require("spec.support.helpers")

local function on(level, ...)
  local output, status = helpers.launch({ ... }, "MOTH_SIMD=" .. level)
  assert.equal(0, status, output)
  return output
end

local function given_level(level, title, test)
  if on(level, "--version"):find("SIMD " .. level) then return it(level .. " " .. title, test) end
  pending(("%s %s (this processor lacks it)"):format(level, title))
end

describe("in lockstep,", function()
  for _, level in ipairs(jit.arch == "x64" and { "portable", "avx2", "avx512" } or { "portable" }) do
    given_level(level, "gives the recorded hash of training and of a simulation, plain and compiled", function()
      local output = on(level, "tests/lockstep.lua")
      assert.matches("^plain, threads 1: (%S+)\ncompiled, threads 3: %1\n$", output)
    end)
  end

  local plain
  for _, level in ipairs(jit.arch == "x64" and { "avx2", "avx512" } or {}) do
    given_level(level, "on threads gives the portable bits for the samples of every op", function()
      plain = plain or on("portable", "spec/support/lockstep_digests.lua", "plain", "1")
      assert.matches("\nconv2d\t%d+\n", plain)
      assert.equal(
        plain,
        on(level, "spec/support/lockstep_digests.lua", level == "avx2" and "compiled" or "plain", "3")
      )
    end)
  end
end)
