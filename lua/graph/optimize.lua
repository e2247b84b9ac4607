--- Removes a graph's dead and repeated work.
--
-- Writes make this a matter of memory rather than of values. So each value belongs to a region: a new result has its
-- own, a view has that of its base, and all inputs and constants share one, since at a replay any two may overlap.
local form = require("moth.graph.form")

jit.off(true, true)

local OUTSIDE = {}

---@class moth.Regions
---@field of table<moth.GraphValue, table>
---@field written table<table, true>
---@field returned table<table, true>

---@param nodes moth.GraphNode[]
---@param outputs any[]
---@return moth.Regions
local function regions_of(nodes, outputs)
  local of = setmetatable({}, { __index = function(_, value) return value.is_literal and value or OUTSIDE end })
  local regions = { of = of, written = {}, returned = {} }
  for _, node in ipairs(nodes) do
    for _, value in ipairs(form.made(node)) do
      if value.node == node then of[value] = value end
    end
    for i, result in ipairs(node.op.returns) do
      local base = result.view_of and form.values(node.args[result.view_of])[1]
      for _, value in ipairs(base and form.values(node.results[i]) or {}) do
        of[value] = of[base]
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

---@param item any
---@param number_of fun(value: moth.GraphValue): string
---@return string
local function key_of(item, number_of)
  if form.is_value(item) then return number_of(item) end
  if type(item) == "number" then return ("%a"):format(item) end
  if type(item) == "table" and getmetatable(item) then return ("%p"):format(item) end
  if type(item) ~= "table" then return type(item) == "string" and ("%q"):format(item) or tostring(item) end
  local parts = {}
  for i = 1, table.maxn(item) do
    parts[i] = key_of(item[i], number_of)
  end
  return "{" .. table.concat(parts, ",") .. "}"
end

--- The nodes that may repeat another, or be repeated. One that is the only user of a value, which no other equals, is
--- not among them, and that spares most nodes the search.
---@param nodes moth.GraphNode[]
---@return table<moth.GraphNode, true>
local function possible_repeats(nodes)
  local uses, possible = {}, {}
  for _, node in ipairs(nodes) do
    for _, value in ipairs(form.used(node)) do
      uses[value] = (uses[value] or 0) + 1
    end
  end
  for _, node in ipairs(nodes) do
    local is_alone = false
    for _, value in ipairs(form.used(node)) do
      is_alone = is_alone or (uses[value] == 1 and not possible[value.node] and not value.is_literal)
    end
    if not is_alone then possible[node] = true end
  end
  return possible
end

--- Leaves out each node that repeats an earlier one, with no write to its arguments in between.
---@param nodes moth.GraphNode[]
---@param regions moth.Regions
---@return moth.GraphNode[]
---@return table<moth.GraphValue, moth.GraphValue> replacements
local function without_repeats(nodes, regions)
  local kept, replacements, writes, seen, of = {}, {}, {}, {}, regions.of
  local possible = possible_repeats(nodes)
  local function number_of(value)
    return ("%p:%d"):format(replacements[value] or value, not value.number and writes[of[value]] or 0)
  end
  for _, node in ipairs(nodes) do
    local written = form.written(node)
    local can_serve, can_go = possible[node] and not written[1] and not form.has_effect(node.op, node.args), true
    for _, value in ipairs(can_serve and form.made(node) or written) do
      can_serve = can_serve and not regions.written[of[value]]
      can_go = can_go and not regions.returned[of[value]]
    end
    local key = can_serve and node.op.full_name .. tostring(node.no_grad or false) .. key_of(node.args, number_of)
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
  local function use(values)
    for _, value in ipairs(values) do
      value = replacements[value] or value
      used[value], read[regions.of[value]] = true, true
    end
  end
  use(form.values(outputs))
  for i = #nodes, 1, -1 do
    local node, is_live = nodes[i], false
    for _, value in ipairs(form.made(node)) do
      is_live = is_live or (value.node == node and used[value])
    end
    for _, value in ipairs(form.written(node)) do
      is_live = is_live or read[regions.of[value]]
    end
    if is_live or form.has_effect(node.op, node.args) then
      live[#live + 1] = node
      use(form.used(node))
    end
  end
  local kept = {}
  for i = 1, #live do
    kept[i] = live[#live + 1 - i]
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
