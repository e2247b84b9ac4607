--- Removes a graph's dead and repeated work.
--
-- Writes make this a matter of memory rather than of values. So each value belongs to a region: a new result has its
-- own, a view has that of its base, and all inputs and constants share one, since at a replay any two may overlap.
local form = require("moth.internal.graph.form")

jit.off(true, true)

local OUTSIDE = {}

---@class moth.Regions
---@field of table<moth.GraphValue, table>
---@field written table<table, true>
---@field returned table<table, true>

--- The region of the argument that a node's result may be a view of, if there is one.
---@param node moth.GraphNode
---@param index integer of the result
---@param of table<moth.GraphValue, table>
---@return table?
local function viewed_region(node, index, of)
  local alias = node.op.returns[index].type:match("%(%w+")
  for i, arg in ipairs(alias and node.op.args or {}) do
    local base = arg.type:find(alias, 1, true) and form.values(node.args[i])[1]
    if base then return of[base] end
  end
end

---@param nodes moth.GraphNode[]
---@param outputs any[]
---@return moth.Regions
local function regions_of(nodes, outputs)
  local of = setmetatable({}, { __index = function(_, value) return value.is_literal and value or OUTSIDE end })
  local regions = { of = of, written = {}, returned = {} }
  for _, node in ipairs(nodes) do
    for i = 1, #node.op.returns do
      for _, value in ipairs(form.values(node.results[i])) do
        if value.node == node then of[value] = viewed_region(node, i, of) or value end
      end
    end
    for _, value in ipairs(form.written(node)) do
      regions.written[of[value]] = true
    end
  end
  for _, value in ipairs(form.values(outputs)) do
    regions.returned[of[value]] = true
  end
  return regions
end

--- Whether a node must run even if nothing uses it: it draws, checks, or may act on an object or on the world.
---@param node moth.GraphNode
---@return boolean
local function has_effect(node)
  local op = node.op
  if op.tags.random or op.name == "assert_all" or not (op.returns[1] or op.tags.inplace) then return true end
  for i = 1, #op.args do
    if type(node.args[i]) == "userdata" or op.args[i].type:find("^Any") then return true end
  end
  return false
end

---@param item any
---@param number_of fun(value: moth.GraphValue): string
---@return string
local function key_of(item, number_of)
  if form.is_value(item) then return number_of(item) end
  if type(item) == "number" then return ("%a"):format(item) end
  if type(item) ~= "table" then return type(item) == "string" and ("%q"):format(item) or tostring(item) end
  local parts = {}
  for i = 1, table.maxn(item) do
    parts[i] = key_of(item[i], number_of)
  end
  return "{" .. table.concat(parts, ",") .. "}"
end

--- Leaves out each node that repeats an earlier one, with no write to its arguments in between.
---@param nodes moth.GraphNode[]
---@param regions moth.Regions
---@return moth.GraphNode[]
---@return table<moth.GraphValue, moth.GraphValue> replacements
local function without_repeats(nodes, regions)
  local kept, replacements, writes, seen, of = {}, {}, {}, {}, regions.of
  local function number_of(value)
    return ("%p:%d"):format(replacements[value] or value, not value.number and writes[of[value]] or 0)
  end
  for _, node in ipairs(nodes) do
    local written = form.written(node)
    local can_serve, can_go = not written[1] and not has_effect(node), true
    for _, value in ipairs(can_serve and form.values(node.results) or written) do
      can_serve = can_serve and not regions.written[of[value]]
      can_go = can_go and not regions.returned[of[value]]
    end
    local key = can_serve and node.op.schema .. tostring(node.no_grad or false) .. key_of(node.args, number_of)
    local earlier = seen[key]
    if can_serve and node.op.name == "clone" and node.args[1].is_literal then earlier = node.args end
    if earlier and can_go then
      form.bind(node.results, earlier, replacements)
    else
      kept[#kept + 1] = node
      if key then seen[key] = seen[key] or node.results end
    end
    for _, value in ipairs(written) do
      writes[of[value]] = (writes[of[value]] or 0) + 1
    end
  end
  return kept, replacements
end

---@param nodes moth.GraphNode[]
---@param outputs any[]
---@param regions moth.Regions
---@param replacements table<moth.GraphValue, moth.GraphValue>
---@return moth.GraphNode[]
local function without_dead(nodes, outputs, regions, replacements)
  local used, read, live = {}, { [OUTSIDE] = true }, {}
  local function use(item)
    for _, value in ipairs(form.values(item)) do
      value = replacements[value] or value
      used[value], read[regions.of[value]] = true, true
    end
  end
  use(outputs)
  for i = #nodes, 1, -1 do
    local node = nodes[i]
    live[node] = has_effect(node)
    for _, value in ipairs(form.values(node.results)) do
      live[node] = live[node] or (value.node == node and used[value])
    end
    for _, value in ipairs(form.written(node)) do
      live[node] = live[node] or read[regions.of[value]]
    end
    if live[node] then use(node.args) end
  end
  local kept = {}
  for _, node in ipairs(nodes) do
    if live[node] then kept[#kept + 1] = node end
  end
  return kept
end

--- Returns the nodes that must run, and for each value of the others that is still needed, the one to use instead.
---@param nodes moth.GraphNode[]
---@param outputs any[]
---@return moth.GraphNode[]
---@return table<moth.GraphValue, moth.GraphValue> replacements
return function(nodes, outputs)
  local regions = regions_of(nodes, outputs)
  local kept, replacements = without_repeats(nodes, regions)
  return without_dead(kept, outputs, regions, replacements), replacements
end
