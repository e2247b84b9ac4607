local helpers = require("spec.support.helpers")

describe("the fuzzer of calls", function()
  for jit, seed in pairs({ on = 1, off = 101 }) do
    it("gets a result or an error from each, with the JIT " .. jit, function()
      local output, status =
        helpers.launch({ "-e", ("jit.%s()"):format(jit), "spec/fuzz/main.lua", tostring(seed), "2500" })
      assert.equal(0, status, output)
      local calls, failures = output:match("(%d+) calls in .* (%d+) raised an error")
      assert.is_true(tonumber(failures) > calls / 4 and tonumber(failures) < calls * 3 / 4, output)
    end)
  end
end)
