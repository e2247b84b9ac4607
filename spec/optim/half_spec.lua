--- Training in 16-bit floats, whose optimizer state and totals are float32.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, optim = helpers.close, helpers.raises, moth.optim

local OPTIMIZERS = {
  Adam = { lr = 1e-3 },
  AdamW = { lr = 1e-3, weight_decay = 0.1 },
  SGD = { lr = 1e-4, momentum = 0.9, weight_decay = 0.1 },
}

for _, dtype in ipairs({ "float16", "bfloat16" }) do
  local function narrow(list) return moth.tensor(list, { dtype = dtype }) end

  --- Takes steps on gradients that are tiny, ordinary and huge, and that stop at times.
  local function train(optimizer, w, first, last)
    for step = first, last do
      w.grad = narrow({ step % 5 == 1 and 2e-3 or 0, 1, -300 }):to(w:dtype())
      moth.scope(optimizer.step, optimizer)
    end
  end

  describe("a " .. dtype .. " parameter", function()
    for name, options in pairs(OPTIMIZERS) do
      it("is a float32 one, rounded, under " .. name, function()
        local w, wide = narrow({ 1, 1, 1 }):requires_grad_(), moth.ones({ 3 }):requires_grad_()
        train(optim[name]({ w }, options), w, 1, 200)
        train(optim[name]({ wide }, options), wide, 1, 200)
        close(wide:to(dtype), w, 0)
      end)

      it("resumes to the same bits under " .. name, function()
        local w, path = narrow({ 1, 1, 1 }):requires_grad_(), os.tmpname()
        finally(function() return os.remove(path), os.remove(path .. ".safetensors") end)
        local optimizer = optim[name]({ w }, options)
        train(optimizer, w, 1, 7)
        moth.save(path .. ".safetensors", optimizer:state_dict())
        local twin = w:detach():clone():requires_grad_()
        local resumed = optim[name]({ twin })
        resumed:load_state_dict(moth.load(path .. ".safetensors"))
        train(optimizer, w, 8, 40)
        train(resumed, twin, 8, 40)
        close({ w, optimizer:state_dict() }, { twin, resumed:state_dict() }, 0)
      end)
    end

    it("goes on from a value that the script has set", function()
      local w = narrow({ 1, 1, 1 }):requires_grad_()
      local optimizer = optim.SGD({ w }, { lr = 2 ^ -12 })
      train(optimizer, w, 1, 1)
      w:detach():set(2, -4)
      train(optimizer, w, 2, 2)
      close(-4 - 2 ^ -12, optimizer:state_dict()["state.0.master"]:get(2), 0)
    end)

    it("resumes from the 16-bit state that 0.4.0 saved", function()
      local state = moth.load(("spec/io/files/adam_%s.safetensors"):format(dtype))
      local w = state.weight:requires_grad_()
      local before, optimizer = w:detach():to("float32"), optim.Adam({ w })
      state.weight = nil
      assert.equal(dtype, state["state.0.exp_avg_sq"]:dtype())
      optimizer:load_state_dict(state)
      close(state["state.0.exp_avg"], optimizer:state_dict()["state.0.exp_avg"], 0)
      w.grad = narrow({ 2e-3, 1, -10000 }) -- as in the saved step, whose squares left the range of float16
      optimizer:step()
      local resumed = optimizer:state_dict()
      assert.same({ 2, "float32" }, { resumed["state.0.step"]:item(), resumed["state.0.exp_avg_sq"]:dtype() })
      close({ -1, -1, 1 }, (resumed["state.0.master"] - before) / optimizer.lr, 0.02)
    end)

    it("needs float32 averages in adam_step_", function()
      local x = narrow({ 1 })
      raises(function() x:adam_step_(x:clone(), x:clone(), x:clone(), 1) end, "'exp_avg' must be float32")
    end)
  end)

  describe("a " .. dtype .. " gradient does not saturate", function()
    local COUNT = 4096
    local firsts = moth.ones({ COUNT }, { dtype = "int64" })
    local USES = {
      gather = function(w) return w:gather(1, firsts) end,
      index = function(w) return w:index({ firsts }) end,
      index_select = function(w) return w:index_select(1, firsts) end,
      embedding = function(w) return moth.embedding(firsts, w:view({ 2, 1 })) end,
      expand = function(w) return w[1]:expand({ COUNT }) end,
      ["separate ops"] = function(w)
        local uses, first = {}, w[1]
        for i = 1, COUNT do
          uses[i] = first * 1
        end
        return moth.stack(uses)
      end,
    }

    for name, use in pairs(USES) do
      it("over many uses by " .. name, function()
        local w = narrow({ 1, 1 }):requires_grad_()
        use(w):sum():backward()
        local by_grad = moth.grad(function(x) return use(x):sum() end)(w:detach())
        close({ { COUNT, 0 }, { COUNT, 0 } }, { w.grad, by_grad }, 0)
        assert.same({ dtype, dtype }, { w.grad:dtype(), by_grad:dtype() })
      end)
    end

    it("over many passes, and follows a write between them", function()
      local w = narrow({ 1, 1 }):requires_grad_()
      local function pass() w:sum():backward() end
      for _ = 1, COUNT do
        moth.scope(pass)
      end
      close({ COUNT, COUNT }, w.grad, 0)
      w.grad:zero_()
      moth.scope(pass)
      close({ 1, 1 }, w.grad, 0)
    end)
  end)
end
