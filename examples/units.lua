-- Tensors that carry physical units: a wrapper that works out the unit of each result, and refuses to add metres to
-- seconds. A unit is the exponents of kg, m and s, and a plain tensor or a number has none.
-- usage: moth examples/units.lua
local moth = require("moth")

local SYMBOLS, NONE = { "kg", "m", "s" }, { 0, 0, 0 }
local Quantity = moth.wrapper({ name = "quantity" })

local function unit_of(value) return Quantity:is(value) and value.unit or NONE end

--- The unit `a` times the unit `b` to a power.
local function times(a, b, power) return { a[1] + b[1] * power, a[2] + b[2] * power, a[3] + b[3] * power } end

local function show(unit)
  local parts = {}
  for i, exponent in ipairs(unit) do
    if exponent ~= 0 then parts[#parts + 1] = SYMBOLS[i] .. (exponent == 1 and "" or "^" .. exponent) end
  end
  return parts[1] and table.concat(parts, " ") or "no unit"
end

--- Gives `unit`, which each of the values must have.
local function expect(call, unit, values)
  for _, value in ipairs(values) do
    if show(unit_of(value)) ~= show(unit) then call:error("expected %s, got %s", show(unit), show(unit_of(value))) end
  end
  return unit
end

local function first(call) return unit_of(call[1]) end
local function shared(call) return expect(call, first(call), { call[2] }) end
local function product(call) return times(first(call), unit_of(call[2]), 1) end
local function compared(call) return shared(call) and NONE end

--- The unit of each op's result.
local RULES = {
  add = shared,
  sub = shared,
  lt = compared,
  gt = compared,
  mul = product,
  matmul = product,
  div = function(call) return times(first(call), unit_of(call[2]), -1) end,
  sqrt = function(call) return times(NONE, first(call), 0.5) end,
  pow = function(call) return type(call[2]) == "number" and times(NONE, first(call), call[2]) end,
  cat = function(call) return expect(call, unit_of(call[1][1]), call[1]) end,
}
for name in ("neg abs sum mean clone to item totable"):gmatch("%S+") do
  RULES[name] = first
end

Quantity:update({
  fallback = function(self, call)
    local rule = RULES[call.op.name] or call.op.tags.view and first
    local unit = rule and rule(call) or expect(call, NONE, call:tensors()) -- there is no sine of a metre
    return self:wrap(self:unwrap(call):forward(), { unit = unit })
  end,
  methods = { __tostring = function(t) return ("%s %s"):format(tostring(t.inner), show(t.unit)) end },
})

local function quantity(values, unit) return Quantity:wrap(moth.tensor(values), { unit = unit }) end

local mass, distance, time = quantity(2, { 1, 0, 0 }), quantity({ 30, 40 }, { 0, 1, 0 }), quantity(10, { 0, 0, 1 })
local function energy(velocity) return mass * (velocity ^ 2):sum() / 2 end

print("velocity", distance / time)
print("energy", energy(distance / time))
print("momentum", moth.grad(energy)(distance / time)) -- the derivatives are ops too, so they get their units
print(select(2, pcall(moth.add, distance, time)))
