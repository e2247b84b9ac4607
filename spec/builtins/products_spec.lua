local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises, ints, tensor, einsum = helpers.close, helpers.raises, helpers.ints, moth.tensor, moth.einsum

local function noise(...) return moth.randn({ ... }, { generator = moth.generator(select("#", ...) + ...) }) end

--- Runs `fn` with only so many megabytes to spare.
local function within(megabytes, fn)
  collectgarbage()
  collectgarbage()
  finally(function() moth.configure({ max_bytes = 0 }) end)
  moth.configure({ max_bytes = moth.memory().bytes + megabytes * 2 ^ 20 })
  moth.scope(fn)
end

describe("the gradient of a broadcast matmul", function()
  it("does not hold a product for each copy of a factor", function()
    local a, b = noise(100, 2, 1, 300):requires_grad_(), noise(2, 300, 300):requires_grad_()
    within(16, function() a:matmul(b):sum():backward() end) -- the copies would take 72 MB
    close(a:sum(1):transpose(2, 3):expand(b:shape()), b.grad, 1e-4)
  end)
end)

describe("cross", function()
  it("works along the first dimension of size 3, or the one that is given", function()
    close({ -3, 6, -3 }, ints({ 1, 2, 3 }):cross(ints({ 4, 5, 6 })))
    close({ { 0, -1, 0 }, { 1, 0, 0 }, { 0, 0, 0 } }, moth.eye(3):cross(tensor({ { 0, 0, 1 } }), -1))
    close({ { 0, 1, 0 }, { -1, 0, 0 }, { 0, 0, 0 } }, moth.eye(3):cross(tensor({ { 0 }, { 0 }, { 1 } })))
  end)

  it("refuses vectors of another length, and two dtypes", function()
    raises(function() noise(2):cross(noise(2)) end, "cross:", "a size of 3", "got 2 and 2")
    raises(function() noise(3):cross(noise(2, 3)) end, "cross:", "got 3 and 2x3")
    raises(function() noise(3):cross(ints({ 1, 2, 3 })) end, "cross: got float32 and int64")
  end)
end)

describe("cdist", function()
  local MODES = { "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist" }

  it("gives the p-norm between each pair of rows", function()
    local a, b = tensor({ { 0, 0 }, { 3, 0 } }), tensor({ { 3, 4 } })
    for p, first in pairs({ [0] = 2, [1] = 7, [2] = 5, [math.huge] = 4 }) do
      close({ { first }, { p == 0 and 1 or 4 } }, a:cdist(b, p))
    end
    assert.same({ 5, 4, 0, 2 }, noise(5, 1, 0, 3):cdist(noise(4, 2, 3)):shape())
    close({ { 0 } }, noise(1, 0):cdist(noise(1, 0), math.huge))
  end)

  it("gives the same in batches of points as at once, by either method", function()
    local a, b = noise(2, 150, 2), noise(1500, 2)
    local expected = (a:unsqueeze(3) - b):norm(2, -1)
    for _, mode in ipairs(MODES) do
      assert.is_true(a:cdist(b, 2, mode):allclose(expected, 1e-5, 1e-6))
    end
  end)

  it("is accurate far from the origin, and is 0 with a gradient of 0 between equal points", function()
    for _, mode in ipairs(MODES) do
      local points = (noise(30, 8) + 1000):requires_grad_()
      local distances = points:cdist(points:detach(), 2, mode)
      close((points[1] - points[2]):norm(), distances[1][2])
      distances:diagonal():sum():backward()
      assert.same({ 0, 0 }, { distances:diagonal():norm():item(), points.grad:norm():item() })
    end
  end)

  it("has gradients that never hold all the differences, in any transform", function()
    local points = noise(100, 1000) -- whose differences take 40 MB
    for _, p in ipairs({ 1, 2, 3, math.huge }) do
      local function loss(x) return x:cdist(points, p, MODES[2]):sum() end
      within(20, function() loss(points:clone():requires_grad_()):backward() end)
      within(20, function() moth.grad(loss)(points) end)
      within(20, function() moth.vmap(moth.grad(loss))(points:unsqueeze(1)) end)
      within(20, function() moth.jvp(loss, points, points) end)
    end
  end)

  it("does not hold the differences of many small matrices at once", function()
    local a, b = noise(100, 1, 1000):requires_grad_(), noise(100, 1000):requires_grad_()
    within(20, function() a:cdist(b, 1):sum():backward() end)
    close((a:detach()[1] - b):sign():sum(1, true), a.grad[1])
  end)

  it("has the gradients of its definition, across batches of points", function()
    local a, b, weights = noise(2, 150, 3), noise(700, 3), noise(2, 150, 700)
    local function gradients(distances)
      return moth.grad(function(x) return (distances(x[1], x[2]) * weights):sum() end)({ a, b })
    end
    for _, p in ipairs({ 1, 1.5, 2, math.huge }) do
      local expected = gradients(function(x, y) return (x:unsqueeze(3) - y):norm(p, -1) end)
      close(expected, gradients(function(x, y) return x:cdist(y, p) end), 1e-3)
    end
  end)

  it("refuses bad arguments", function()
    raises(function() noise(2, 3):cdist(noise(2, 4)) end, "cdist: needs rows of equal length", "2x3 and 2x4")
    raises(function() noise(2, 1, 3):cdist(noise(3, 1, 3)) end, "cdist: cannot broadcast 2x1x3 with 3x1x3")
    raises(function() noise(2, 3):cdist(noise(2, 3), -1) end, "cdist: p must be 0 or more, got -1")
    raises(function() noise(2, 3):cdist(noise(2, 3), 2, "fast") end, 'there is no compute_mode "fast"')
  end)
end)

describe("einsum", function()
  it("takes an order whose intermediate results are small", function()
    local u, v, matrix = noise(2000), noise(2000), noise(2000, 2000)
    within(1, function() close(u:matmul(matrix):dot(v), einsum("i,j,ij->", u, v, matrix), 1e-3) end)
  end)

  local a, b, v, square = noise(2, 3), noise(3, 4), noise(4), noise(3, 3)

  it("takes its operands in a list, or one by one", function()
    close(a:matmul(b), einsum("ij,jk->ik", { a, b }))
    close(a:matmul(b):matmul(v), einsum("ij, jk, k -> i", a, b, v))
  end)

  it("without an arrow, keeps the labels that occur once, in alphabetical order", function()
    close(a:matmul(b):t(), einsum("kj,ji", a, b))
    close(a:t(), einsum("aB", a))
    close(v:dot(v), einsum("i,i", v, v))
  end)

  it("takes a diagonal where a label repeats", function()
    close(square:diagonal():sum(), einsum("ii", square))
    close(a * square:diagonal(), einsum("ij,jj->ij", a, square))
    close({ 1, 14, 27 }, einsum("iii->i", moth.range(1, 27):view({ 3, 3, 3 })))
  end)

  it("broadcasts ellipses and sizes of 1", function()
    local left, right = noise(5, 1, 2, 3), noise(4, 3, 2)
    close(left:matmul(right), einsum("...ij,...jk", left, right))
    close(left:sum({ 1, 2, 3 }), einsum("...i->i", left))
    close(a:sum(2), einsum("ij,j->i", a, tensor({ 1 })))
    close(v * 2, einsum(",...", tensor(2), v))
  end)

  it("gives zeros for an empty sum, and a copy of a lone operand", function()
    close({ { 0 }, { 0 } }, einsum("ij,jk", noise(2, 0), noise(0, 1)))
    local own = v:clone()
    einsum("i->i", own):zero_()
    close(v, own)
  end)

  it("contracts by matmul, the cheapest pair first", function()
    local sizes = {}
    local function note(_, call)
      local product = call:forward()
      sizes[#sizes + 1] = product:numel()
      return product
    end
    local matrix, vector = moth.empty({ 1e6, 1e6 }, { device = "meta" }), moth.empty({ 1e6 }, { device = "meta" })
    moth.with(moth.mode({ name = "sizes", ops = { matmul = note } }), einsum, "ij,jk,k", matrix, matrix, vector)
    assert.same({ 1e6, 1e6 }, sizes)
  end)

  it("says what is wrong with an equation", function()
    for equation, message in pairs({
      ["ij"] = '"ij" is for 1 operands, got 2',
      ["i,jk"] = '"i" does not suit operand 1, which is 2x3',
      ["ij,ik"] = "'i' has size 3 in operand 2, but 2 before it",
      ["...,..."] = "'...' has size 3 in operand 2, but 2 before it",
      ["ii,jk"] = "'i' repeats in operand 1, but its sizes differ in 2x3",
      ["ij,jk->z"] = "'z' is in the result, but in no operand",
      ["ij,jk->ii"] = "'i' is in the result twice",
      ["i1,jk"] = "subscripts are letters and at most one '...', got \"i1\"",
      ["ij,jk->i->k"] = "subscripts are letters",
    }) do
      raises(function() einsum(equation, a, b) end, "einsum: " .. message)
    end
    raises(function() einsum("ij,jk", a, nil, b) end, "a list with a gap")
  end)
end)
