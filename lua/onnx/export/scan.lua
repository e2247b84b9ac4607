--- Translates a scan as a Loop, which unlike ONNX's Scan also takes a number of steps without any rows.
local numbers = require("moth.graph.numbers")
local onnx = require("moth.onnx.export.nodes")
local sizes = require("moth.graph.sizes")

jit.off(true, true)

--- A size that the body has read is not known outside it, so a stacked result is asked for its own.
---@param translation moth.onnx.Translation
---@param t moth.Tensor
---@param shape any[]
local function read_again(translation, t, shape)
  local value, own = translation.values[t], { unpack(shape) }
  for dim, size in ipairs(shape) do
    if dim > 1 and numbers.is_tracer(size) and not translation.names[numbers.argument(size, translation)] then
      own[dim] = sizes.read(translation, "size", { value, dim }, numbers.plain(size), numbers.probe(size))
    end
  end
  sizes.declare(translation, value, own)
end

---@param translation moth.onnx.Translation
---@param loop moth.Loop
---@param count any
---@param tensors moth.Tensor[]
---@param captured any[] numbers
---@return moth.Tensor[]
return function(translation, loop, count, tensors, captured)
  local steps, values, own_shapes = onnx.cast(translation:argument(count), "int64"), translation:argument(tensors), {}
  for i, t in ipairs(tensors) do
    own_shapes[i] = translation:adopted(t):shape()
  end
  local body = { inputs = {} }
  translation:in_scope(body, function()
    local function input(dtype, shape)
      table.insert(body.inputs, onnx.value({}, dtype):like({ shape = shape }))
      return body.inputs[#body.inputs]
    end
    local step, goes_on, inputs = input("int64", {}), input("bool", {}), {}
    for i, value in ipairs(values) do
      local is_row = i > loop.carries and i <= loop.carries + loop.xs
      local own = is_row and onnx.cast(onnx.Gather(value, loop.reverse and steps - 1 - step or step), value.dtype)
        or i <= loop.carries and input(value.dtype, value.shape)
      inputs[i] = translation:stand_in(own or value, { unpack(own_shapes[i], is_row and 2 or 1) }, "an input of a scan")
    end
    local outputs = translation:run(loop.body, table.move(captured, 1, #captured, #inputs + 1, inputs))
    for i = loop.carries + 1, #outputs do
      own_shapes[i] = { count, unpack(outputs[i]:shape()) }
    end
    return { goes_on, unpack(translation:argument(outputs)) }
  end)
  local first = onnx.node("Loop", { steps, onnx.cast(true, "bool"), unpack(values, 1, loop.carries) }, { body = body })
  local results = {}
  first.node.outputs = #body.outputs - 1
  for i = 1, first.node.outputs do
    local value, shape = first:output(i, body.outputs[i + 1].dtype), own_shapes[i]
    if i > loop.carries and loop.reverse then
      value = onnx.cast(onnx.Slice(value, { -1 }, { -2 ^ 53 }, { 0 }, { -1 }), value.dtype)
    end
    results[i] = translation:stand_in(value, shape)
    if i > loop.carries then read_again(translation, results[i], shape) end
  end
  return results
end
