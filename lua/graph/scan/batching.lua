--- The `vmap` rule of a scan: one loop, whose body is batched. Every carry and every result gets the batch.
local loops = require("moth.graph.scan.loop")
local moth = require("moth")
local replay = require("moth.graph.replay")
local scan = require("moth.graph.scan.op")

jit.off(true, true)

---@type moth.BatchingRule
return function(level, call)
  local loop, count, given, captured_numbers = unpack(call, 1, 4)
  local inputs, dims, marks = {}, {}, {}
  for i, t in ipairs(given) do
    dims[i] = (level:is(t) or i <= loop.carries) and 1
    inputs[i] = level:is(t) and t.inner or dims[i] and t:expand({ level.size, unpack(t:shape()) }) or t
    if dims[i] and i > loop.carries and i <= loop.carries + loop.xs then inputs[i] = inputs[i]:transpose(1, 2) end
    marks[i] = dims[i] and "b" or "-"
  end
  local function step(flat) return (replay.op_by_op(loop.body, loops.joined(flat, captured_numbers))) end
  local function batched_step(flat)
    -- A random body may have no batched input, so an empty tensor tells vmap the size.
    return (moth.vmap(step, { dims, 1 })(flat, moth.empty({ level.size, 0 })))
  end
  local carries, xs, others = loops.split(inputs, loop.carries, loop.xs)
  local variant = loop:variant(
    "vmap" .. table.concat(marks),
    inputs,
    { level.size, unpack(captured_numbers) },
    function() return scan.derive(carries, xs, others, loop.reverse, batched_step) end
  )
  local results = scan.run_variant(variant, count, inputs)
  for i = loop.carries + 1, #results do
    results[i] = results[i]:transpose(1, 2)
  end
  return results
end
