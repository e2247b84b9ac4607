--- `moth.dynamic`: marks the dimensions of an example whose sizes may differ between the runs of a graph.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local tensor = require("moth.internal.tensor")

---@class moth.Dynamic
---@field example moth.Tensor
---@field names table<integer, string> by dimension, from 1
local Dynamic = {}

local dynamic = {}

---@param value any
---@return boolean
function dynamic.is(value) return getmetatable(value) == Dynamic end

--- An example for `moth.trace`. Dimensions of one name must have one size.
---@param example moth.Tensor
---@param names table<integer, string> by dimension
---@return moth.Dynamic
function dynamic.dynamic(example, names)
  tensor.reject(example, "dynamic")
  errors.check(errors.is_table(names), "dynamic", "the names", 'a table such as { [1] = "batch" }', names)
  local own, ndim = {}, example:ndim()
  for dim, name in entries(names) do
    local is_dim = errors.is_whole(dim, -ndim) and dim ~= 0 and dim <= ndim
    errors.check(is_dim, "dynamic", "each key", ("one of the example's %d dimensions"):format(ndim), dim)
    errors.check(type(name) == "string" and name:find("^[%a_][%w_]*$"), "dynamic", "each name", "an identifier", name)
    dim = dim < 0 and dim + ndim + 1 or dim
    if own[dim] then errors.raise("dynamic: dimension %d is given twice", dim) end
    own[dim] = name
  end
  return setmetatable({ example = example, names = own }, Dynamic)
end

return dynamic
