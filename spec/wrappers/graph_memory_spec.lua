--- What a graph holds, and how much work a backward pass does.
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, T = helpers.close, helpers.raises, moth.tensor

local SIZE = 2 ^ 14

local function settled_bytes()
  collectgarbage()
  collectgarbage()
  return moth.memory().bytes
end

--- How many tensors of SIZE floats stay alive, beyond its result, after 20 times `step`.
local function held_by(step)
  local y = moth.ones({ SIZE }):requires_grad_():clone()
  local before = settled_bytes()
  for _ = 1, 20 do
    y = step(y)
  end
  local held = math.floor((settled_bytes() - before) / (4 * SIZE) + 0.5)
  y:sum():backward()
  return held
end

describe("a graph", function()
  local constant = moth.ones({ SIZE })
  for code, count in pairs({
    ["y + 1"] = 0,
    ["y:add_(1)"] = 0,
    ["y * 2"] = 0,
    ["y * constant"] = 0,
    ["y:mul_(constant)"] = 0,
    ["y / 2 - y:mean()"] = 0,
    ["y + y:view({ 2, -1 }):sum(2):sum()"] = 0,
    ["moth.cat({ y:slice(1, 2), y:slice(1, 1, 1) })"] = 0,
    ["moth.stack(y:view({ 2, -1 }):unbind()):flatten():pad({ 1, -1 })"] = 0,
    ["y:view({ -1, 2 }):matmul(moth.eye(2)):flatten()"] = 0,
    ["y:view({ -1, 2 }):linear(moth.eye(2)):flatten()"] = 0,
    ["y:tanh() + 1"] = 20,
    ["y:sin() + 1"] = 20,
    ["y:view({ -1, 4 }):layer_norm({ 4 }):flatten() + 1"] = 20,
  }) do
    it(("holds %d tensors for 20 times %s"):format(count, code), function()
      local step = assert(loadstring("local moth, y, constant = unpack({ ... }) return " .. code))
      assert.equal(count, held_by(function(y) return step(moth, y, constant) end))
    end)
  end

  local function passed_on(grad) return grad end

  for name, case in pairs({
    ["takes no tensor"] = { function(grad) return grad * 2 end, 0 },
    ["ignores them"] = { function(grad, _, _, factor) return grad * factor end, 0 },
    ["asks for shapes"] = { function(grad, out, x) return grad:view(out:shape()):view({ x:size(-1) }) * 2 end, 0 },
    ["has a closure without them"] = {
      function(grad, _, _, factor)
        return (function() return grad * factor end)()
      end,
      0,
    },
    ["reads its argument"] = { function(grad, _, x) return grad * (x * 0 + 2) end, 20 },
    ["hands it on"] = { function(grad, _, x) return passed_on(grad, x) * 2 end, 20 },
    ["captures it"] = {
      function(grad, _, x)
        return (function() return grad * (x * 0 + 2) end)()
      end,
      20,
    },
    ["takes ..."] = { function(grad, _, ...) return grad * select(2, ...) + select(1, ...) * 0 end, 20 },
    ["is a callable table"] = { setmetatable({}, { __call = function(_, grad) return grad * 2 end }), 40 },
  }) do
    it(("holds %d tensors for a library's rule that %s"):format(case[2], name), function()
      local lib = moth.library("held")
      finally(function() lib:close() end)
      lib:def("scale(Tensor x, float factor) -> Tensor")
      lib:impl("scale", "cpu", moth.mul)
      lib:derivative("scale", { x = case[1] })
      assert.equal(case[2], held_by(function(y) return moth.ops.held.scale(y, 2) / 2 end))
      local x = T({ 1, 2 }):requires_grad_()
      moth.ops.held.scale(x, 2):sum():backward()
      close({ 2, 2 }, x.grad)
    end)
  end

  it("follows a derivative that is given to a built-in op later", function()
    local x, lib = T({ 1, 2 }):requires_grad_(), moth.library("core", { fragment = true })
    finally(function() lib:close() end)
    for _ = 1, 2 do
      x:neg():sum():backward()
    end
    local rule = lib:derivative("neg", { x = function(grad, _, own) return grad * own * 10 end })
    x:neg():sum():backward()
    rule:remove()
    x:neg():sum():backward()
    close({ 7, 17 }, x.grad)
  end)

  it("holds as little under grad", function()
    moth.grad(function(y)
      local before = settled_bytes()
      for _ = 1, 20 do
        y = (y + 1) * 0.5
      end
      assert.is_true(settled_bytes() - before < 2 * 4 * SIZE)
      return y:sum()
    end)(constant)
  end)

  it("lets go of what it has saved as backward goes", function()
    local first, at_the_end = moth.ones({ SIZE }):requires_grad_() * 1, nil
    first:register_hook(function() at_the_end = settled_bytes() end)
    local before, y = settled_bytes(), first
    for _ = 1, 20 do
      y = y:tanh()
    end
    local loss = y:sum()
    collectgarbage() -- clears the unused part of the Lua stack, where an earlier call may have left an old `y`
    loss:backward()
    assert.is_true(at_the_end - before <= 4 * 4 * SIZE)
  end)

  it("raises for a saved tensor that a write outside autograd has changed", function()
    local y = T({ 1, 2 }):requires_grad_() * 1
    local loss = y:sin():sum()
    y:detach()[1] = 0
    raises(function() loss:backward() end, "sin", "changed in place")
  end)
end)

describe("filling rows", function()
  local ROWS = 60

  --- The elements in the results of all the ops of `fn`, but for those that are not written.
  local function work_of(fn)
    local total = 0
    local counting = moth.mode({
      name = "counting",
      fallback = function(_, call)
        local result, tags = call:forward(), call.op.tags
        local is_free = tags.view or tags.uninitialized or tags.inplace and not tags.pointwise
        if not is_free then moth.map(result, function(t) total = total + t:numel() end) end
        return result
      end,
    })
    moth.with(counting, fn)
    return total
  end

  local PUTS = {
    assignment = function(path, i, row) path[i] = row end,
    ["a chain of views"] = function(path, i, row) path:t():select(2, i):add_(row) end,
    index_put_ = function(path, i, row) path:index_put_({ helpers.ints({ i, i }) }, row) end,
    index_add_ = function(path, i, row) path:index_add_(1, helpers.ints({ i }), row:unsqueeze(1)) end,
  }
  local WAYS = {
    backward = function(f, w)
      f(w:requires_grad_()):backward()
      return w.grad:sum()
    end,
    grad = function(f, w) return moth.grad(f)(w):sum() end,
    jvp = function(f, w) return (select(2, moth.jvp(f, w, w:ones_like()))) end,
  }

  for put_name, put in pairs(PUTS) do
    for name, way in pairs(WAYS) do
      it(("by %s, each from the one before, takes linear work in %s"):format(put_name, name), function()
        local function work(rows)
          local function f(w)
            local path = put_name == "a chain of views" and moth.zeros({ 2, 4, rows })[2]:t() or moth.zeros({ rows, 4 })
            put(path, 1, w)
            for i = 2, rows do
              put(path, i, path[i - 1] * w)
            end
            return path:sum()
          end
          return work_of(function() close(4 * rows * (rows + 1) / 2, way(f, moth.ones({ 4 }))) end)
        end
        assert.is_true(work(2 * ROWS) < 2.1 * work(ROWS))
      end)
    end
  end
end)
