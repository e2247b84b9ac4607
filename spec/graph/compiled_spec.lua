-- What only hot code reaches: the FFI entry, and tensors whose Lua objects the compiler leaves out.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises = helpers.close, helpers.raises

for _, entry in ipairs({ "ffi", "c" }) do
  describe("by the entry " .. entry, function()
    before_each(function() moth.configure({ entry = entry }) end)
    after_each(function() moth.configure({ entry = "auto", max_bytes = 0 }) end)

    it("a scope's survivors go to the collector, and no sooner than they are dropped", function()
      local x, results = moth.ones({ 2 }), {}
      collectgarbage()
      local before = moth.memory().tensors
      for i = 1, 500 do
        results[i] = moth.scope(function()
          local kept, returned = (x * i):keep(), x + i
          if i % 50 == 0 then collectgarbage() end
          return { kept, returned }
        end)
      end
      collectgarbage()
      for i, pair in ipairs(results) do
        close({ { i, i }, { i + 1, i + 1 } }, pair)
        results[i] = false
      end
      collectgarbage()
      collectgarbage()
      assert.is_true(moth.memory().tensors <= before + 2)
    end)

    it("a long scope's garbage is collected", function()
      local x = moth.ones({ 2 })
      moth.scope(function()
        local before = moth.memory().tensors
        for _ = 1, 30000 do
          local _ = x + 1
        end
        collectgarbage()
        assert.is_true(moth.memory().tensors - before < 5000)
      end)
    end)

    it("a scope's garbage does not use up max_bytes", function()
      local x, total = moth.ones({ 1000 }), 0
      collectgarbage()
      moth.configure({ max_bytes = moth.memory().bytes + 2 ^ 20 })
      moth.scope(function()
        for _ = 1, 2000 do
          total = total + (x + 1):sum():item()
        end
      end)
      assert.equal(4e6, total)
    end)

    it("a dropped result makes room under max_bytes", function()
      local big = moth.ones({ 2 ^ 16 })
      collectgarbage()
      moth.configure({ max_bytes = moth.memory().bytes + 1.5 * 2 ^ 18 })
      for _ = 1, 5 do
        assert.equal(2 ^ 16, moth.neg(big):numel())
      end
    end)

    it("a finalizer's ops cost no tensor its life", function()
      local x, model, count = moth.ones({ 2 }), newproxy(true), 0
      getmetatable(model).__gc = function() return x + 1 end
      for i = 1, 100000 do
        if i % 50 == 0 then newproxy(model) end
        count = count + (x * 2):numel()
      end
      getmetatable(model).__gc = nil
      assert.equal(200000, count)
    end)

    it("a handler gets the defaults, and a number as a list", function()
      local seen = {}
      local mode = moth.mode({
        name = "m",
        fallback = function(_, call)
          seen[call.op.name] = { unpack(call, 2, call.n) }
          return call:forward()
        end,
      })
      local x = moth.ones({ 2 })
      moth.with(mode, function() return (x + 3):slice(1):sum(1) end)
      assert.same({ add = { 3, 1 }, slice = { 1, 1, -1, 1 }, sum = { { 1 }, false } }, seen)
      raises(function() moth.add(x, x, 2) end, "too many")
    end)

    it("a stack overflow leaves no block or handler open", function()
      local x, w, log = moth.ones({ 1 }), moth.ones({ 1 }):requires_grad_(), {}
      local spy, inside = helpers.spy("s", log), nil
      local function step() return moth.with(spy, moth.add_, x, (w * 2):detach()) end
      for padding = 0, 24, 3 do
        local source = "local scope, step = ... local function recur() %s scope(step) recur() end return recur"
        local recur = assert(loadstring(source:format(("local _ = 1 "):rep(padding))))(moth.scope, step)
        local dive = assert(
          loadstring(
            ([[local recur = ...
          local function dive(n) %s if n > 0 then dive(n - 1) else recur() end end return dive]]):format(
              ("local _ = 1 "):rep(150)
            )
          )
        )(recur)
        raises(function() dive(420) end, "stack overflow")
        local calls = #log
        inside = w * 2
        assert.is_true(inside:requires_grad())
        assert.equal(calls, #log)
        assert.is_true(moth.scope(moth.neg, inside):requires_grad())
      end
      close({ 2 }, inside)
    end)
  end)
end
