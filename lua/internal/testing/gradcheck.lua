--- Derivatives against finite differences: each element of each result, by each element of each input.
local autograd = require("moth.wrappers.autograd")
local chain = require("moth.wrappers.autograd.chain")
local close = require("moth.internal.testing.close")
local errors = require("moth.internal.errors")
local inside = require("moth.wrappers.autograd.level").inside
local moth = require("moth")
local nodes = require("moth.wrappers.autograd.nodes")

jit.off(true, true)

local OPTIONS = { eps = "number", atol = "number", rtol = "number", check_forward_ad = "boolean" }

--- An input that is differentiated by.
---@class moth.testing.Variable
---@field position integer among the arguments
---@field values number[]
---@field like moth.Tensor

--- For each variable and each of its elements, the slopes of all the numbers in the results.
---@alias moth.testing.Jacobian number[][][]

--- Appends the numbers in tensors and nested lists.
---@param value any
---@param numbers number[]
---@return number[] numbers
local function flattened(value, numbers)
  if moth.is_tensor(value) then value = value:totable() end
  for _, item in ipairs(type(value) == "table" and value or {}) do
    flattened(item, numbers)
  end
  numbers[#numbers + 1] = type(value) == "number" and value or nil
  return numbers
end

---@param values number[]
---@param like moth.Tensor
---@return moth.Tensor
local function tensor_of(values, like)
  return moth.tensor(values, { dtype = "float64", device = like:device() }):view(like:shape())
end

---@param like moth.Tensor
---@param at integer? of its only 1
---@return moth.Tensor
local function unit(like, at)
  return moth.range(1, like:numel(), { device = like:device() }):eq(at or 0):to("float64"):view(like:shape())
end

--- The inputs that require grad or, if none does, all the float tensors.
---@param args table
---@return moth.testing.Variable[]
local function variables_of(args)
  local floats, wanting = {}, {}
  for position = 1, args.n do
    local t = args[position]
    if moth.is_tensor(t) and t:is_floating_point() then
      local variable = { position = position }
      inside(t, function(plain)
        if rawget(plain, "_layer") then
          errors.raise("gradcheck: input %d has a wrapper; wrap it in the function", position)
        end
        variable.like, variable.values = plain, flattened(plain, {})
        return plain
      end)
      floats[#floats + 1], wanting[#wanting + 1] = variable, t:requires_grad() and variable or nil
    end
  end
  if not floats[1] then errors.raise("gradcheck: none of the inputs is a float tensor") end
  return wanting[1] and wanting or floats
end

--- The float tensors that `f` gives for these values of the variables. Each call gets copies, which it may write.
---@param f function
---@param args table
---@param variables moth.testing.Variable[]
---@return fun(...: moth.Tensor): moth.Tensor[]
local function of_variables(f, args, variables)
  return function(...)
    local own, results = {}, {}
    for position = 1, args.n do
      local t = args[position]
      own[position] = t
      if moth.is_tensor(t) then own[position] = t:is_floating_point() and t:to("float64", { copy = true }) or t end
    end
    for i, variable in ipairs(variables) do
      local given = select(i, ...)
      own[variable.position] = inside(args[variable.position], function() return given:clone() end)
    end
    nodes.collect_floats({ f(unpack(own, 1, args.n)) }, results)
    if not results[1] then errors.raise("gradcheck: the function returned no float tensor") end
    for i, t in ipairs(results) do
      if t:dtype() ~= "float64" then
        errors.raise("gradcheck: result %d is %s, too coarse for finite differences; compute in float64", i, t:dtype())
      end
    end
    return results
  end
end

---@param variables moth.testing.Variable[]
---@return moth.Tensor[]
local function present(variables)
  local tensors = {}
  for i, variable in ipairs(variables) do
    tensors[i] = tensor_of(variable.values, variable.like)
  end
  return tensors
end

---@param variables moth.testing.Variable[]
---@param slopes fun(variable: moth.testing.Variable, at: integer): number[]
---@return moth.testing.Jacobian
local function by_element(variables, slopes)
  local jacobian = {}
  for i, variable in ipairs(variables) do
    jacobian[i] = {}
    for at = 1, #variable.values do
      jacobian[i][at] = slopes(variable, at)
    end
  end
  return jacobian
end

---@param run function
---@param variables moth.testing.Variable[]
---@param eps number
---@return moth.testing.Jacobian
local function by_differences(run, variables, eps)
  return by_element(variables, function(variable, at)
    local middle = variable.values[at]
    local function moved(step)
      variable.values[at] = middle + step
      local tensors = present(variables)
      variable.values[at] = middle
      return flattened(run(unpack(tensors)), {})
    end
    local slopes, below = moved(eps), moved(-eps)
    if #slopes ~= #below then errors.raise("gradcheck: the size of the results changes near these inputs") end
    for k, above in ipairs(slopes) do
      slopes[k] = above == below[k] and 0 or (above - below[k]) / (2 * eps)
    end
    return slopes
  end)
end

---@param run function
---@param variables moth.testing.Variable[]
---@return moth.testing.Jacobian
local function by_jvp(run, variables)
  return by_element(variables, function(variable, at)
    local tangents = {}
    for i, each in ipairs(variables) do
      tangents[i] = unit(each.like, each == variable and at or nil)
    end
    return flattened(select(2, moth.jvp(run, present(variables), tangents)), {})
  end)
end

--- Walks the graph as `backward` does, but leaves the `.grad` of whatever else the function uses.
---@param run function
---@param variables moth.testing.Variable[]
---@return moth.testing.Jacobian
local function by_backward(run, variables)
  local jacobian = by_element(variables, function() return {} end)
  local leaves = moth.map(present(variables), function(t) return t:requires_grad_() end)
  for _, result in ipairs(run(unpack(leaves))) do
    result = result:clone()
    while result.inner and not result._node do
      result = result.inner
    end
    for one = 1, result:numel() do
      local gradients = {}
      if result._node then
        chain.add(gradients, result._node, result._output, unit(result, one))
        moth.no_grad(chain.pull, { result._node }, gradients)
      end
      for i, leaf in ipairs(leaves) do
        local slopes = flattened(gradients[leaf._node], {})
        for at, row in ipairs(jacobian[i]) do
          row[#row + 1] = slopes[at] or 0
        end
      end
    end
  end
  return jacobian
end

---@param how string
---@param jacobian moth.testing.Jacobian
---@param expected moth.testing.Jacobian
---@param variables moth.testing.Variable[]
---@param within moth.testing.CloseOptions
local function check(how, jacobian, expected, variables, within)
  for i, variable in ipairs(variables) do
    local fault = close.difference(jacobian[i], expected[i], within)
    if fault then
      local text = "gradcheck: %s differs from finite differences for input %d, as [its element][result's element]: %s"
      errors.raise(text, how, variable.position, fault)
    end
  end
end

--- Raises unless the derivatives of `f` at `inputs` agree with central differences, in float64.
---@param f function it returns float tensors, alone or in lists
---@param inputs moth.Tensor|any[] its arguments
---@param options { eps: number?, atol: number?, rtol: number?, check_forward_ad: boolean? }?
---@return true
return function(f, inputs, options)
  errors.check(errors.is_callable(f), "gradcheck", "the first argument", "a function", f)
  errors.check(type(inputs) == "table", "gradcheck", "the inputs", "a tensor or a list of arguments", inputs)
  options = errors.options("gradcheck", options, OPTIONS)
  local eps, within = options.eps or 1e-6, { rtol = options.rtol or 1e-3, atol = options.atol or 1e-5 }
  errors.check(eps > 0, "gradcheck", "eps", "above 0", eps)
  close.check_tolerance("gradcheck", within)
  local args = moth.is_tensor(inputs) and { inputs, n = 1 }
    or { n = table.maxn(inputs), unpack(inputs, 1, table.maxn(inputs)) }
  local variables = variables_of(args)
  local run = of_variables(f, args, variables)
  local expected = by_differences(run, variables, eps)
  check("backward", moth.with(autograd, by_backward, run, variables), expected, variables, within)
  if options.check_forward_ad then check("jvp", by_jvp(run, variables), expected, variables, within) end
  return true
end
