local as_recorded = require("spec.support.as_recorded")
local complex = require("moth.wrappers.complex")
local helpers = require("spec.support.helpers")
local moth = require("moth")

local close, raises = helpers.close, helpers.raises

local function of(pairs) return complex:wrap(moth.tensor(pairs)) end

local RECORDED = {
  arithmetic = function(z, w) return (z * w + 2 - z / w) * w:real() - 3 / z + w:imag() / z:conj() - -w / 2 end,
  functions = function(z, w)
    local powers = z:sqrt() + z ^ 3 + z ^ w + 2 ^ w + z:square() + w:reciprocal()
    return z:exp() + w:log() + powers
  end,
  polar = function(z, w) return complex:polar(z:abs(), w:angle()) end,
  products = function(z, w) return z:matmul(w) + z:real():matmul(w) + z:matmul(w:imag()) end,
  views = function(z, w)
    return moth.cat({ z:t():flatten(), w:flip(1), z:select(-1, 2), w:real(), z:roll(1, -1):view({ -1 }) })
  end,
  sums = function(z, w) return z:sum(-1) + z:mean() + w:cumsum(1):sum() + moth.where(w:real():gt(0), w, 2):sum() end,
}

describe("a complex tensor", function()
  for name, fn in pairs(RECORDED) do
    it("has PyTorch's results and gradients for " .. name, function()
      local function on_pairs(z, w) return fn(complex:wrap(z), complex:wrap(w)) end
      as_recorded("complex " .. name, on_pairs, { 2, 3, 2 }, { 3, 2 })
    end)
  end

  it("cannot be made without its parts", function()
    helpers.raises(function() complex:new({ shape = { 2 } }) end, "new", "parts")
  end)

  it("has the shape of its numbers, and prints its parts", function()
    local z = complex:from(moth.tensor({ 1, 2 }), moth.tensor(-1))
    assert.same({ { 2 }, 1, 2, { 2 } }, { z:shape(), z:ndim(), z:numel(), z:strides() })
    assert.same({ { 1, -1 }, { 2, -1 } }, z:totable())
    assert.equal("complex(real=tensor({1., 2.}),\n        imag=tensor({-1., -1.}))", tostring(z))
  end)

  it("is written through its views", function()
    local z = of({ { 1, 2 }, { 3, 4 }, { 5, 6 } })
    z[1] = 7
    z:narrow(1, 2, 1):mul_(of({ 0, 1 }))
    z:imag()[3] = 0
    z:add_(z)
    close({ { 14, 0 }, { -8, 6 }, { 10, 0 } }, z)
    z:copy_(moth.tensor({ 1, 2, 3 })):slice(1, 3):zero_()
    close({ { 1, 0 }, { 2, 0 }, { 0, 0 } }, z)
  end)

  it("neither overflows nor has a NaN gradient at 0", function()
    local large = of({ 3e30, 4e30 })
    close({ 5e30, { 1, 0 } }, { large:abs(), large / large })
    local zero = of({ 0, 0 }):requires_grad_()
    moth.add(zero:abs(), zero:angle()):backward()
    close({ 0, 0 }, zero.grad)
  end)

  it("stays complex as an argument and a result of transforms", function()
    local z = of({ { { 1, 2 }, { 3, 4 }, { 0, 1 } }, { { 5, 6 }, { 7, 8 }, { 1, 0 } } })
    local function energy(x) return (x * x:conj()):sum():real() end
    local function squared(x) return x:flip(1) * x:flip(1) end
    close(z * 2, moth.grad(energy)(z))
    close(z * 2, moth.vmap(moth.grad(energy))(z))
    close(squared(z) * 2, (select(2, moth.jvp(squared, z, z))))
    close(squared(z), moth.vmap(squared, -1, -1)(z))
    close(squared(z), moth.compile(squared)(z))
    close(z[1] * z:real(), moth.vmap(function(row) return z[1] * row end)(z:real()))
    raises(function() moth.grad(moth.sum)(z) end, "grad")
  end)

  it("refuses an op that would be wrong, also where a mode decomposes it", function()
    local z, splitter = of({ { 1, 2 }, { 3, 4 } }), moth.mode({ name = "splitter" })
    for _, name in ipairs({ "var", "relu", "max", "linalg_inv", "ones_like" }) do
      raises(function() moth.with(splitter, moth[name], z) end, name, "not defined for complex tensors")
    end
    raises(function() moth.zeros({ 2 }):add_(z) end, "into a real tensor")
    raises(function() z:to("int32") end, "must stay floats")
    raises(function() z:pad({ 1, 1 }, "constant", 3) end, "other than 0")
    raises(function() complex:wrap(moth.ones({ 3 })) end, "last dimension of 2")
  end)
end)
