--- Probability distributions, under PyTorch's names. A distribution holds its parameters, and computes its other
--- fields when they are read, so that it outlives any scope in which it is used.
local errors = require("moth.internal.errors")
local is_list = require("moth.internal.is_list")
local moth = require("moth")

local INF, HALF_LOG_TAU = math.huge, 0.9189385332046728

---@class moth.Distribution
---@field batch_shape integer[]
---@field [string] any

---@alias moth.Operand moth.Tensor|number

---@class moth.distributions
local distributions = {}

--- Makes a class. `fields` has the functions that compute its fields.
---@param name string
---@param fields table<string, fun(self: moth.Distribution): any>
---@return table
local function class(name, fields)
  local methods = { _name = name }
  function methods.__index(self, key)
    if fields[key] then return (fields[key](self)) end
    return methods[key]
  end
  return methods
end

---@param methods table
---@param options { validate_args: boolean? }
---@return moth.Distribution
local function new(methods, options) return setmetatable({ _validates = options.validate_args ~= false }, methods) end

--- Raises unless each element of `condition(...)` is true, or the distribution was told not to check.
local function validate(self, message, condition, ...)
  if self._validates then condition(...):assert_all(self._name .. ": " .. message) end
end

--- Whether two shapes are surely equal. Comparing two different dynamic sizes would tie a trace to their present
--- values, so those count as unequal.
---@param a integer[]
---@param b integer[]
---@return boolean
local function same_shape(a, b)
  for dim, size in ipairs(a) do
    if not rawequal(size, b[dim]) then return false end
  end
  return #a == #b
end

---@param first integer[]?
---@param second integer[]
---@return integer[]
local function joined(first, second)
  local shape = { unpack(first or {}) }
  return table.move(second, 1, #second, #shape + 1, shape)
end

--- Makes a number a tensor, with the device of `like`, and its dtype if that is a float.
---@return moth.Tensor
local function as_tensor(self, what, value, like)
  if moth.is_tensor(value) then return value end
  local is_number = errors.is_scalar(value) or errors.is_tracer(value)
  errors.check(is_number, self._name, what, "a tensor or a number", value)
  if not moth.is_tensor(like) then return moth.full({}, value, { dtype = "float32" }) end
  return moth.full(
    {},
    value,
    { dtype = like:is_floating_point() and like:dtype() or "float32", device = like:device() }
  )
end

---@return moth.Tensor
local function as_parameter(self, what, value, like)
  local t = as_tensor(self, what, value, like)
  if not t:is_floating_point() then
    errors.raise("%s: %s must be of a float dtype, got %s", self._name, what, t:dtype())
  end
  return t
end

--- Makes a distribution of two parameters, which are broadcast, and which a last table may name.
---@return moth.Distribution
local function of_two(methods, first, second, a, b, options)
  if errors.is_table(a) or errors.is_table(b) then
    a, b, options = not errors.is_table(a) and a or nil, nil, errors.is_table(a) and a or b
  end
  options = errors.options(methods._name, options, { [first] = "any", [second] = "any", validate_args = "boolean" })
  local self = new(methods, options)
  a, b = a or options[first], b or options[second]
  a, b = as_parameter(self, first, a, b), as_parameter(self, second, b, a)
  self["_" .. first], self["_" .. second] = a, b
  self.batch_shape = (same_shape(a:shape(), b:shape()) and a or a:lt(b)):shape()
  return self
end

--- The field for one of two parameters. It is broadcast and promoted when read, so it follows an optimizer's steps.
---@param name string
---@param other string
---@return fun(self: moth.Distribution): moth.Tensor
local function parameter(name, other)
  return function(self)
    local t, beside = self[name], self[other]
    if t:dtype() ~= beside:dtype() then return t + beside:zeros_like() end
    return same_shape(t:shape(), self.batch_shape) and t or t:expand(self.batch_shape)
  end
end

--- Makes a distribution of `probs` or `logits`, and returns the one that was given too.
---@return moth.Distribution, moth.Tensor?, moth.Tensor?
local function of_chances(methods, probs, options)
  if errors.is_table(probs) and probs[1] == nil then
    probs, options = nil, probs
  end
  options = errors.options(methods._name, options, { probs = "any", logits = "any", validate_args = "boolean" })
  local self, logits = new(methods, options), options.logits
  if (probs and 1 or 0) + (options.probs and 1 or 0) + (logits and 1 or 0) ~= 1 then
    errors.raise("%s: needs either probs or logits", methods._name)
  end
  if logits then return self, nil, as_parameter(self, "logits", logits) end
  return self, as_parameter(self, "probs", probs or options.probs), nil
end

--- Checks the arguments of `sample` or `rsample`. Returns the shape of the sample, and the generator.
---@return integer[], any
local function request(self, caller, shape, options)
  if errors.is_table(shape) and not is_list(shape) then
    shape, options = nil, shape
  end
  options = errors.options(caller, options, { generator = "any", sample_shape = "any" })
  shape = shape or options.sample_shape
  if type(shape) == "number" then shape = { shape } end
  errors.check(shape == nil or errors.is_table(shape), caller, "the shape", "a list of sizes", shape)
  return joined(shape, self.batch_shape), options.generator
end

--- The noise for a sample, from `rand` or `randn`, with the dtype and the device of `like`.
local function noise(self, draw, like, shape, options)
  local sizes, generator = request(self, "sample", shape, options)
  return draw(sizes, { dtype = like:dtype(), device = like:device(), generator = generator })
end

local function detached_sample(self, shape, options) return self:rsample(shape, options):detach() end

local function is_not_nan(t) return t:eq(t) end

-- Normal

local Normal = class("Normal", {
  loc = parameter("_loc", "_scale"),
  scale = parameter("_scale", "_loc"),
  mean = function(self) return self.loc end,
  stddev = function(self) return self.scale end,
  variance = function(self) return self.scale:square() end,
})

---@param loc moth.Operand|table
---@param scale moth.Operand|table|nil
---@param options { validate_args: boolean? }?
---@return moth.Distribution
function distributions.Normal(loc, scale, options)
  local self = of_two(Normal, "loc", "scale", loc, scale, options)
  validate(self, "loc must not be NaN", is_not_nan, self.loc)
  validate(self, "scale must be above 0", moth.gt, self.scale, 0)
  return self
end

Normal.sample = detached_sample

function Normal:rsample(shape, options)
  local standard = noise(self, moth.randn, self.loc, shape, options)
  return self.loc + self.scale * standard
end

function Normal:log_prob(value)
  local distance = (as_tensor(self, "the value", value, self.loc) - self.loc) / self.scale
  return distance:square() * -0.5 - self.scale:log() - HALF_LOG_TAU
end

function Normal:entropy() return self.scale:log() + (0.5 + HALF_LOG_TAU) end

function Normal._divergence(p, q)
  local ratio = p.scale / q.scale
  return (ratio:square() + ((p.loc - q.loc) / q.scale):square() - 1) / 2 - ratio:log()
end

-- Uniform

local Uniform = class("Uniform", {
  low = parameter("_low", "_high"),
  high = parameter("_high", "_low"),
  mean = function(self) return (self.low + self.high) / 2 end,
  stddev = function(self) return (self.high - self.low) / math.sqrt(12) end,
  variance = function(self) return (self.high - self.low):square() / 12 end,
})

---@param low moth.Operand|table
---@param high moth.Operand|table|nil
---@param options { validate_args: boolean? }?
---@return moth.Distribution
function distributions.Uniform(low, high, options)
  local self = of_two(Uniform, "low", "high", low, high, options)
  validate(self, "low must be below high", moth.lt, self.low, self.high)
  return self
end

Uniform.sample = detached_sample

--- A sample that is rounded to `high`, which is outside, wraps around.
function Uniform:rsample(shape, options)
  local drawn = self.low + (self.high - self.low) * noise(self, moth.rand, self.low, shape, options)
  return moth.where(drawn:ge(self.high), self.low, drawn)
end

function Uniform:log_prob(value)
  value = as_tensor(self, "the value", value, self.low)
  validate(self, "the value must not be NaN", is_not_nan, value)
  return moth.where(value:ge(self.low):logical_and(value:lt(self.high)), -self:entropy(), -INF)
end

function Uniform:entropy() return (self.high - self.low):log() end

function Uniform._divergence(p, q)
  return moth.where(q.low:le(p.low):logical_and(q.high:ge(p.high)), q:entropy() - p:entropy(), INF)
end

-- Discrete distributions. `_outcomes` gives the probability and the logarithm of each, along a last dimension.

--- Returns `log(x)`, whose gradient is 0 rather than NaN where x is `pole`, at which the result is -inf.
local function guarded(log, x, pole)
  local is_pole = x:eq(pole)
  return log(x:masked_fill(is_pole, 0.5)):masked_fill(is_pole, -INF)
end

--- Returns `weight * log`, where 0 times -inf is 0.
local function weighted(weight, log) return weight * moth.where(weight:eq(0), 0, log) end

local function discrete_entropy(self) return 0 - weighted(self:_outcomes()):sum(-1) end

local function discrete_divergence(p, q)
  local probs, own = p:_outcomes()
  local _, other = q:_outcomes()
  if not rawequal(own:size(-1), other:size(-1)) and own:size(-1) ~= other:size(-1) then
    errors.raise("kl_divergence: one has %d categories, and the other %d", own:size(-1), other:size(-1))
  end
  local never, excluded = own:eq(-INF), other:eq(-INF)
  local terms = probs * (own:masked_fill(never, 0) - other:masked_fill(excluded, 0))
  return moth.where(excluded:logical_and(never:logical_not()), INF, terms):sum(-1)
end

--- The logarithms of the probabilities of 0 and of 1.
---@return moth.Tensor, moth.Tensor
local function both_logs(self)
  local probs = rawget(self, "probs")
  if probs then return guarded(moth.log1p, -probs, -1), guarded(moth.log, probs, 0) end
  local linear_from = 40 -- where softplus(x) is x in float64 too
  return self.logits:softplus(1, linear_from):neg(), self.logits:neg():softplus(1, linear_from):neg()
end

local Bernoulli = class("Bernoulli", {
  probs = function(self) return self.logits:sigmoid() end,
  logits = function(self)
    local of_0, of_1 = both_logs(self)
    return of_1 - of_0
  end,
  mean = function(self) return self.probs end,
  stddev = function(self) return self.variance:sqrt() end,
  variance = function(self) return self.probs * (1 - self.probs) end,
})

local function is_fraction(t) return t:clamp(0, 1):eq(t) end

---@param probs moth.Operand|{ probs: moth.Operand?, logits: moth.Operand?, validate_args: boolean? }
---@param options { validate_args: boolean? }?
---@return moth.Distribution
function distributions.Bernoulli(probs, options)
  local self, chances, logits = of_chances(Bernoulli, probs, options)
  self.probs, self.logits, self.batch_shape = chances, logits, assert(chances or logits):shape()
  if chances then validate(self, "probs must be from 0 to 1", is_fraction, chances) end
  if logits then validate(self, "logits must not be NaN", is_not_nan, logits) end
  return self
end

Bernoulli.entropy, Bernoulli._divergence = discrete_entropy, discrete_divergence

function Bernoulli:_outcomes()
  local logs, probs = moth.stack({ both_logs(self) }, -1), rawget(self, "probs")
  return probs and moth.stack({ 1 - probs, probs }, -1) or logs:exp(), logs
end

function Bernoulli:sample(shape, options)
  local sizes, generator = request(self, "sample", shape, options)
  return self.probs:detach():expand(sizes):bernoulli({ generator = generator })
end

local function is_bit(t) return t:eq(0):logical_or(t:eq(1)) end

function Bernoulli:log_prob(value)
  local of_0, of_1 = both_logs(self)
  value = as_tensor(self, "the value", value, of_0):to(of_0:dtype())
  validate(self, "the value must be 0 or 1", is_bit, value)
  return weighted(1 - value, of_0) + weighted(value, of_1)
end

local Categorical = class("Categorical", {
  probs = function(self) return self.logits:exp() end,
  logits = function(self) return guarded(moth.log, self.probs, 0) end,
})

local function are_weights(probs, normalized) return probs:ge(0):logical_and(is_not_nan(normalized)) end

--- The categories lie along the last dimension, and count from 1. Their `probs` or `logits` need not be normalized.
---@param probs moth.Tensor|{ probs: moth.Tensor?, logits: moth.Tensor?, validate_args: boolean? }
---@param options { validate_args: boolean? }?
---@return moth.Distribution
function distributions.Categorical(probs, options)
  local self, weights, logits = of_chances(Categorical, probs, options)
  local shape = assert(weights or logits):shape()
  if rawequal(table.remove(shape) or 0, 0) then errors.raise("Categorical: needs a last dimension of categories") end
  self.batch_shape = shape
  if weights then
    self.probs = weights / weights:sum(-1, true)
    validate(self, "probs must be finite and not negative, and no row may be all 0", are_weights, weights, self.probs)
  else
    self.logits = assert(logits):log_softmax(-1)
    validate(self, "logits must not be NaN or inf, and no row may be all -inf", is_not_nan, self.logits)
  end
  return self
end

Categorical.entropy, Categorical._divergence = discrete_entropy, discrete_divergence

function Categorical:_outcomes() return self.probs, self.logits end

function Categorical:sample(shape, options)
  local sizes, generator = request(self, "sample", shape, options)
  local probs, count = self.probs:detach(), 1
  for dim = 1, #sizes - #self.batch_shape do
    count = count * sizes[dim]
  end
  if rawequal(count, 0) then return moth.zeros(sizes, { dtype = "int64", device = probs:device() }) end
  local rows = probs:unsqueeze(1):flatten(1, -2)
  return rows:multinomial(count, true, { generator = generator }):t():reshape(sizes)
end

local function is_category(value, index, count) return index:clamp(1, count):eq(value) end

function Categorical:log_prob(value)
  local logits = self.logits
  if type(value) == "number" then value = moth.full({}, value, { dtype = "float64", device = logits:device() }) end
  errors.check(moth.is_tensor(value), "Categorical", "the value", "a tensor or a number", value)
  local index, count = value:to("int64"), logits:size(-1)
  validate(self, "the value must be a category, and those count from 1", is_category, value, index, count)
  if same_shape(index:shape(), self.batch_shape) then return logits:gather(-1, index:unsqueeze(-1)):squeeze(-1) end
  local rows = logits:unsqueeze(1):flatten(1, -2) -- expanding them instead would expand their gradient too
  return rows:index({ moth.range(1, rows:size(1), { device = rows:device() }):view(self.batch_shape), index })
end

local is_kind = {}
for _, methods in ipairs({ Normal, Uniform, Bernoulli, Categorical }) do
  is_kind[methods] = true
  for _, name in ipairs({ "sample", "rsample", "log_prob", "entropy" }) do
    local method = methods[name]
    methods[name] = method
      and function(self, ...)
        if getmetatable(self) ~= methods then errors.raise("%s: call it with a colon, as in d:%s()", name, name) end
        return (method(self, ...))
      end
  end
end

--- The Kullback-Leibler divergence of `p` from `q`, which are of one kind.
---@param p moth.Distribution
---@param q moth.Distribution
---@return moth.Tensor
function distributions.kl_divergence(p, q)
  errors.check(is_kind[getmetatable(p)], "kl_divergence", "the first argument", "a distribution", p)
  errors.check(getmetatable(q) == getmetatable(p), "kl_divergence", "the second argument", "a " .. p._name .. " too", q)
  return p:_divergence(q)
end

return distributions
