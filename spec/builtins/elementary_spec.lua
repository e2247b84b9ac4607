--- Moth's own maths functions, beside the C library's in float64.
local ffi = require("ffi")
local moth = require("moth")

local UNARY = "exp expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
local BINARY = "pow atan2 hypot"
local INF, NAN = math.huge, 0 / 0
local CORNERS = { 0, 0.5, 1, 2, 3, 2.5, 88.7, 89.4, 103, 709.7, 710.4, 745, 2 ^ 23 + 1, 2 ^ 53, 1e22, 3e38, 1.7e308 }

--- A float64 may also have the C library's error.
local FORMATS =
  { float32 = { digits = 24, least = -149, ulps = 4 }, float64 = { digits = 53, least = -1074, ulps = 7 } }

local function corners(dtype)
  local list = moth.tensor({ 1e-42, 1e-310, 2 ^ -1074, INF, NAN, unpack(CORNERS) }, { dtype = "float64" })
  return moth.cat({ list, -list }):to(dtype)
end

--- Numbers near 0, near 1, near multiples of pi / 2, and of every size.
local function spread(dtype)
  local function draw() return moth.randn({ 200 }, { dtype = "float64" }) end
  local quarters, sizes = (draw() * 2000):round() * (math.pi / 2), draw() * (draw() * 25):exp()
  return moth.cat({ draw(), draw() * 4, draw() * 50, quarters, 1 + (draw() * 9):exp() * draw(), sizes }):to(dtype)
end

local function check(name, x, y)
  local format, got = FORMATS[x:dtype()], moth[name](x, y):totable()
  local first, second, exact = x:totable(), y and y:totable(), {}
  for i, a in ipairs(first) do
    exact[i] = second and ffi.C["exact_" .. name](a, second[i]) or ffi.C["exact_" .. name](a)
  end
  for i, rounded in ipairs(moth.tensor(exact, { dtype = "float64" }):to(x:dtype()):totable()) do
    local unit = 2 ^ math.max(select(2, math.frexp(exact[i])) - format.digits, format.least)
    local is_right = math.abs(got[i] - exact[i]) <= format.ulps * unit
    if exact[i] == 0 or rounded - rounded ~= 0 then is_right = tostring(got[i]) == tostring(rounded) end
    if not is_right then
      error(
        ("%s(%a, %a) in %s is %a, not %a"):format(name, first[i], y and second[i] or 0, x:dtype(), got[i], exact[i])
      )
    end
  end
end

for _, deterministic in ipairs({ false, true }) do
  describe(deterministic and "a deterministic maths function" or "a maths function", function()
    setup(function() moth.configure({ deterministic = deterministic }) end)
    teardown(function() moth.configure({ deterministic = false }) end)

    it("is within a few units in the last place, and has C's special cases", function()
      if jit.os ~= "Linux" then return pending("the reference is the C library of Linux") end
      moth.seed(1)
      for dtype in pairs(FORMATS) do
        local ends = corners(dtype)
        for name in UNARY:gmatch("%S+") do
          ffi.cdef(('double exact_%s(double) asm("%s");'):format(name, name))
          check(name, spread(dtype))
          check(name, ends)
        end
        for name in BINARY:gmatch("%S+") do
          ffi.cdef(('double exact_%s(double, double) asm("%s");'):format(name, name))
          check(name, spread(dtype):abs(), spread(dtype):flip(1))
          check(name, spread(dtype), spread(dtype):round())
          check(name, ends:repeat_interleave(ends:numel()), ends:tile({ ends:numel() }))
        end
      end
    end)

    it("is exact where the result is a small integer", function()
      for dtype in pairs(FORMATS) do
        local function of(list) return moth.tensor(list, { dtype = dtype }) end
        assert.same({ 1024, 1000, 243, -27, 3 }, of({ 2, 10, 3, -3, 9 }):pow(of({ 10, 3, 5, 3, 0.5 })):totable())
        assert.same({ 0, 1, 2, 3, 6, 10 }, of({ 1, 10, 100, 1e3, 1e6, 1e10 }):log10():totable())
        assert.same({ -3, 0, 10 }, of({ 0.125, 1, 1024 }):log2():totable())
        assert.same({ 1, -1, 1 }, of({ 0, math.pi, 2 * math.pi }):cos():totable())
        assert.same({ 5, 13 }, of({ 3, 5 }):hypot(of({ 4, 12 })):totable())
      end
    end)

    it("gives an element the same bits wherever it lies, even beside a far angle", function()
      for dtype in pairs(FORMATS) do
        local x = moth.rand({ 37 }, { dtype = dtype })
        local longer = moth.cat({ moth.full({ 3 }, 1e30, { dtype = dtype }), x })
        for name in UNARY:gsub("acosh", ""):gmatch("%S+") do
          assert.is_true(moth[name](longer):slice(1, 4):equal(moth[name](x)), name)
        end
      end
    end)
  end)
end
