--- Whether two recordings of a scan's body do the same. **Twins** map the values of one to those of the other.
local form = require("moth.graph.form")
local native = require("moth.internal.native")

jit.off(true, true)

local getmetatable, type, rawequal = getmetatable, type, rawequal

local sameness = {}

local NO_TWINS = {}

--- Whether an argument repeats an earlier one. 0 and -0 differ, and NaN repeats NaN.
---@param twins table<moth.GraphValue, moth.GraphValue>
---@return boolean
local function repeats(item, earlier, twins)
  local kind = type(item)
  if kind ~= type(earlier) then return false end
  if kind == "number" then
    return item == earlier and (item ~= 0 or 1 / item == 1 / earlier) or item ~= item and earlier ~= earlier
  end
  if kind ~= "table" then
    return rawequal(item, earlier) or kind == "cdata" and native.is_int64(item) and item == earlier
  end
  if getmetatable(item) then
    local is_same = (twins[item] or item) == earlier
    return is_same or rawget(item, "body") and rawget(earlier, "body") and sameness.is_same(item, earlier) or false
  end
  local count = table.maxn(item)
  for i = 1, count do
    if not repeats(item[i], earlier[i], twins) then return false end
  end
  return count == table.maxn(earlier)
end

---@param node moth.GraphNode
---@param earlier moth.GraphNode?
---@param twins table<moth.GraphValue, moth.GraphValue> which gets the results
---@return boolean
local function node_repeats(node, earlier, twins)
  if not (earlier and node.op == earlier.op and node.no_grad == earlier.no_grad) then return false end
  if not repeats(node.args, earlier.args, twins) then return false end
  form.bind(node.results, earlier.results, twins)
  return true
end

---@param value moth.GraphValue|moth.BodyInput
---@param other moth.GraphValue
---@return boolean
local function is_alike(value, other)
  return value.dtype == other.dtype and value.device == other.device and repeats(value.shape, other.shape, NO_TWINS)
end

--- Whether two loops do the same work on the same shapes.
---@param loop moth.Loop
---@param other moth.Loop
---@return boolean
function sameness.is_same(loop, other)
  local a, b, twins = loop.body, other.body, {}
  if #a.nodes ~= #b.nodes or #a.inputs ~= #b.inputs or loop.carries ~= other.carries or loop.xs ~= other.xs then
    return false
  end
  form.bind(a.inputs, b.inputs, twins)
  for i, node in ipairs(a.nodes) do
    if not node_repeats(node, b.nodes[i], twins) then return false end
  end
  for i, input in ipairs(a.inputs) do
    if not is_alike(input, b.inputs[i]) then return false end
  end
  return loop.reverse == other.reverse and repeats(a.outputs, b.outputs, twins)
end

sameness.repeats, sameness.node_repeats, sameness.is_alike = repeats, node_repeats, is_alike

return sameness
