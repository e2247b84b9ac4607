--- Gradients through memory that the host or a script can write where autograd does not see it.
local ffi = require("ffi")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

--- Each gives the tensor { 2, 3 }, and a function that overwrites its elements unseen.
local SOURCES = {
  from_pointer = function()
    local buffer = ffi.new("float[2]", 2, 3)
    return moth.from_pointer(buffer, { 2 }), function() ffi.fill(buffer, 8) end
  end,
  data = function()
    local x = T({ 2, 3 })
    local pointer = x:data()
    return x, function() ffi.fill(pointer, x:numel() * 4) end
  end,
  dlpack = function()
    local x = T({ 2, 3 })
    local other = moth.from_dlpack(moth.to_dlpack(x))
    return x, function() other:zero_() end
  end,
}

local PROGRAMS = {
  ["a product"] = function(w, x) return w * x end,
  ["a view"] = function(w, x) return w:outer(x:flip(1)) * x:view({ 2, 1 }) end,
  ["a list"] = function(w, x) return moth.einsum("i,i->i", { w, x }) end,
  ["a write"] = function(w, x) return w:clone():mul_(x) end,
  ["a fused op"] = function(w, x) return moth.mse_loss(w, x) end,
  ["a wrapper"] = function(w, x) return helpers.forwarding_wrapper("forwarding"):wrap(x) * w end,
}

describe("a gradient is that of the forward pass", function()
  for source, make in pairs(SOURCES) do
    for name, program in pairs(PROGRAMS) do
      it(("when memory from %s changes after %s"):format(source, name), function()
        local w = T({ 5, 7 })
        local expected = moth.grad(function(v) return program(v, T({ 2, 3 })):sum() end)(w)
        local function loss(v)
          local x, overwrite = make()
          local total = program(v, x):sum()
          overwrite()
          return total
        end
        close(expected, moth.grad(loss)(w))
        loss(w:requires_grad_()):backward()
        close(expected, w.grad)
      end)
    end
  end

  it("under nested transforms", function()
    local x, overwrite = SOURCES.from_pointer()
    local function loss(w, each)
      local total = (w * each):square():sum()
      overwrite()
      return total
    end
    close({ 8, 18 }, moth.vmap(moth.grad(loss), { false, 1 })(T(1), x))
    x, overwrite = SOURCES.from_pointer()
    local function slopes(v)
      return moth.grad(function(w) return loss(w, w) end)(v):sum()
    end
    close({ 12 * 4, 12 * 9 }, moth.grad(slopes)(x))
  end)

  it("when one buffer is refilled for each step, with indices too", function()
    local floats, places = ffi.new("float[1]"), ffi.new("int64_t[1]")
    local x, at = moth.from_pointer(floats, { 1 }), moth.from_pointer(places, { 1 })
    local w, loss = moth.ones({ 3 }):requires_grad_(), 0
    for step = 1, 3 do
      floats[0], places[0] = 10 * step, step
      loss = loss + w:index_select(1, at) * x
    end
    loss:backward()
    close({ 10, 20, 30 }, w.grad)
  end)

  it("when the exposed tensor is itself the leaf", function()
    local buffer = ffi.new("float[1]", 3)
    local w = moth.from_pointer(buffer, { 1 }):requires_grad_()
    local loss = (w * w):sum()
    buffer[0] = 0
    loss:backward()
    close({ 6 }, w.grad)
  end)
end)

describe("a tensor whose pointer is taken after autograd has saved it", function()
  it("may be read", function()
    local w = T({ 0, 1 }):requires_grad_()
    local y = w:exp()
    assert.equal(1, y:data()[0])
    y:sum():backward()
    close({ 1, math.exp(1) }, w.grad)
  end)

  it("makes backward raise if it is written, also between two passes", function()
    local w, x = T({ 1 }):requires_grad_(), T({ 2 })
    local loss = (w * x):sum()
    local pointer = x:data()
    loss:backward(nil, { retain_graph = true })
    pointer[0] = 9
    raises(function() loss:backward() end, "mul", "changed")
    close({ 2 }, w.grad)
  end)
end)

describe("autograd's copies", function()
  local function grown_by(fn)
    local x, w = moth.ones({ 1e5 }), moth.ones({ 1 }):requires_grad_()
    x:data()
    return moth.scope(function()
      local before = moth.memory().bytes
      local held = fn(w, x)
      return held and math.floor((moth.memory().bytes - before) / 4e5)
    end)
  end

  before_each(function()
    collectgarbage()
    collectgarbage()
  end)

  it("are one for a tensor that many ops save unchanged", function()
    local copies_and_results = grown_by(function(w, x)
      local results = {}
      for i = 1, 20 do
        results[i] = w * x
      end
      return results
    end)
    assert.equal(1 + 20, copies_and_results)
  end)

  it("are one for each view, however often it is taken", function()
    local copies_and_results = grown_by(function(w, x)
      local results = {}
      for i = 1, 10 do
        results[i] = { w * x:view({ 100, -1 }), w * x:view({ 100, -1 }):t() }
      end
      return results
    end)
    assert.equal(2 + 20, copies_and_results)
  end)

  it("follow a change between two uses of a view", function()
    local x, w = T({ { 1, 2 }, { 3, 4 } }), moth.ones({ 2, 2 }):requires_grad_()
    local pointer, first = x:data(), w * x:t()
    pointer[1] = 20
    (first + w * x:t()):sum():backward()
    close({ { 2, 6 }, { 22, 8 } }, w.grad)
  end)

  it("are not made for an op whose rule reads no elements", function()
    assert.equal(1, grown_by(function(w, x) return w + x end))
  end)
end)
