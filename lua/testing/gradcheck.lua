--- Derivatives against finite differences: each element of each result, by each element of each input.
local autograd = require("moth.wrappers.autograd")
local strided = require("moth.wrappers.autograd.chain").strided
local walk = require("moth.wrappers.autograd.walk")
local close = require("moth.testing.close")
local errors = require("moth.internal.errors")
local last_index = require("moth.internal.last_index")
local level = require("moth.wrappers.autograd.level")
local moth = require("moth")
local tree = require("moth.internal.tree")

jit.off(true, true)

local OPTIONS = { eps = "number", atol = "number", rtol = "number", check_forward_ad = "boolean" }

--- An input with respect to which derivatives are checked.
---@class moth.testing.Variable
---@field position integer among the float tensors in the arguments
---@field path string its place in the arguments
---@field values number[]
---@field like moth.Tensor

--- For each variable and each of its elements, the partial derivatives of all the numbers in the results.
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

local function is_float(value) return moth.is_tensor(value) and value:is_floating_point() end

--- Such as `2["w"]`, for a leaf in a list of arguments or results.
local function path_to(structure, position) return (assert(tree.path(structure, position)):gsub("^%[(%d+)%]", "%1")) end

--- The inputs that require grad or, if none does, all the float tensors.
---@param args table
---@return moth.testing.Variable[]
local function variables_of(args)
  local leaves, structure = tree.flatten("gradcheck", args, is_float)
  local floats, wanting = {}, {}
  for i, t in ipairs(leaves) do
    local plain, path = level.unwrapped(t), path_to(structure, i)
    if rawget(plain, "_handlers") then
      errors.raise("gradcheck: input %s has a wrapper; wrap it in the function", path)
    end
    floats[i] = { position = i, path = path, like = plain, values = flattened(plain, {}) }
    wanting[#wanting + 1] = plain:requires_grad() and floats[i] or nil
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
  local leaves, structure = tree.flatten("gradcheck", args, is_float)
  return function(...)
    local given, copies = {}, {}
    for i, variable in ipairs(variables) do
      given[variable.position] = select(i, ...)
    end
    for i, t in ipairs(leaves) do
      copies[i] = level.inside(t, function(plain) return (given[i] or plain):to("float64", { copy = true }) end)
    end
    local own = tree.unflatten(structure, copies)
    local results, returned = tree.flatten("gradcheck", { f(unpack(own, 1, table.maxn(own))) }, is_float)
    for i, t in ipairs(results) do
      if t:dtype() ~= "float64" then
        local text = "gradcheck: result %s is %s, too coarse for finite differences; compute in float64"
        errors.raise(text, path_to(returned, i), t:dtype())
      end
      results[i] = strided(level.unwrapped(t))
    end
    return results[1] and results or errors.raise("gradcheck: the function returned no float tensor")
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
    result = level.unwrapped(unit(result):copy_(result)) -- the plain tensor that a wrapper's stands for
    for one = 1, result:numel() do
      local pass = walk.new("backward", true)
      if result:requires_grad() then
        pass.totals:add(result._node, level.unwrapped(unit(result, one)))
        moth.no_grad(walk.run, pass)
      end
      for i, leaf in ipairs(leaves) do
        local slopes = flattened({ (pass.totals:take(level.unwrapped(leaf)._node)) }, {})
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
    local err = close.difference(jacobian[i], expected[i], within)
    if err then
      local text = "gradcheck: %s differs from finite differences for input %s, as [its element][result's element]: %s"
      errors.raise(text, how, variable.path, err)
    end
  end
end

--- Raises unless the derivatives of `f` at `inputs` agree with central differences, in float64.
---@param f function returns float tensors, alone or in tables
---@param inputs moth.Tensor|table the list of its arguments; a tensor, or a table with names, is the only one
---@param options { eps: number?, atol: number?, rtol: number?, check_forward_ad: boolean? }?
---@return true
return function(f, inputs, options)
  errors.check(errors.is_callable(f), "gradcheck", "the first argument", "a function", f)
  errors.check(type(inputs) == "table", "gradcheck", "the inputs", "a tensor or a list of arguments", inputs)
  options = errors.options("gradcheck", options, OPTIONS)
  local eps, within = options.eps or 1e-6, { rtol = options.rtol or 1e-3, atol = options.atol or 1e-5 }
  errors.check(eps > 0, "gradcheck", "eps", "above 0", eps)
  close.check_tolerance("gradcheck", within)
  local args = (moth.is_tensor(inputs) or last_index(inputs) == 0) and { inputs } or inputs
  local variables = variables_of(args)
  local run = of_variables(f, args, variables)
  local expected = by_differences(run, variables, eps)
  check("backward", moth.with(autograd, by_backward, run, variables), expected, variables, within)
  if options.check_forward_ad then check("jvp", by_jvp(run, variables), expected, variables, within) end
  return true
end
