--- Orders the steps of each graph, drops those that no output needs, and notes where each value is last used.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local patterns = require("moth.onnx.patterns")

jit.off(true, true)

--- The slot behind any number of Identity nodes. Those on the way are then given it directly.
local function resolved(slot, aliases)
  local passed = {}
  while aliases[slot] do
    if passed[slot] then errors.raise("its nodes form a cycle") end
    passed[slot], slot = true, aliases[slot]
  end
  for each in entries(passed) do
    aliases[each] = slot
  end
  return slot
end

--- The steps that the outputs need, each after those that it uses, and otherwise in the file's order.
---@param graph moth.onnx.Graph
---@param producers table<integer, moth.onnx.Step>
---@return moth.onnx.Step[]
local function needed_in_order(graph, producers)
  local is_needed, pending, order, progress = {}, { { uses = graph.outputs } }, {}, {}
  for _, step in ipairs(pending) do
    for _, slot in ipairs(step.uses) do
      local producer = producers[slot]
      if producer and not is_needed[producer] then
        is_needed[producer], pending[#pending + 1] = true, producer
      end
    end
  end
  for _, first in ipairs(graph.steps) do
    local open = { is_needed[first] and not progress[first] and first or nil }
    while open[1] do
      local step = open[#open] --[[@as moth.onnx.Step]]
      progress[step] = (progress[step] or 0) + 1
      local producer = producers[step.uses[progress[step]]]
      if progress[step] > #step.uses then
        order[#order + 1], open[#open] = step, nil
      elseif producer and not progress[producer] then
        open[#open + 1] = producer
      elseif producer and progress[producer] <= #producer.uses then
        errors.raise("its nodes form a cycle, through %s", step.label)
      end
    end
  end
  return order
end

---@param graph moth.onnx.Graph
---@param aliases table<integer, integer>
---@param constants table<integer, moth.onnx.Constant>
local function schedule(graph, aliases, constants)
  local producers, is_seen = {}, {}
  for _, step in ipairs(graph.steps) do
    step.uses = {}
    for i, slot in ipairs(step.inputs) do
      step.inputs[i] = resolved(slot, aliases)
      step.uses[#step.uses + 1] = step.inputs[i] or nil
      step.attributes.stored[i] = constants[step.inputs[i]] and constants[step.inputs[i]].stored
    end
    for _, inner in ipairs(step.graphs) do
      schedule(inner, aliases, constants)
      table.move(inner.outer_uses, 1, #inner.outer_uses, #step.uses + 1, step.uses)
    end
    for _, slot in ipairs(step.outputs) do
      producers[slot] = slot and step or nil
    end
  end
  for i, slot in ipairs(graph.outputs) do
    graph.outputs[i] = resolved(slot, aliases)
  end
  graph.steps = needed_in_order(graph, producers)
  patterns(graph, producers)
  graph.steps, graph.outer_uses = needed_in_order(graph, producers), {}
  for i = #graph.steps + 1, 1, -1 do
    local step = graph.steps[i] or { uses = graph.outputs }
    step.last_uses = {}
    for _, slot in ipairs(step.uses) do
      if not is_seen[slot] then table.insert(producers[slot] and step.last_uses or graph.outer_uses, slot) end
      is_seen[slot] = true
    end
  end
end

return schedule
