--- The loop over time of a recurrent layer. `inputs` has, for each step and sequence, the input's share of each gate,
--- and a step adds its **products**, `linear(h, weight, bias)`. Besides each step's `h` and an LSTM's last `c`, the op
--- returns the **planes** that its derivative reads, as steps x planes x sequences x H. Those have gradients too, which
--- only a second derivative and `jvp` use.
local common = require("moth.builtins.support.common")
local moth = require("moth")

jit.off(true, true)

local infer, narrowed, widened = common.infer, common.narrowed, common.widened

local builtins = {} ---@type table<string, moth.Builtin>

--- `forward(inputs, products, h, c)` gives the next h, and the planes, of which an LSTM's fifth is the next c.
---
--- `backward(of_h, of_c, planes, total, h, c, next_h)` gives the gradients of the gates' sums as a list, and those that
--- reach the previous h and c other than by the products. `total(i, gradient)` adds that of plane i itself.
---@type table<string, { forward: function, backward: function }>
local CELLS = { lstm = {}, gru = {} }

for _, name in ipairs({ "tanh", "relu" }) do
  CELLS[name] = {
    forward = function(inputs, products) return moth[name](inputs + products), {} end,
    backward = function(of_h, _, _, _, _, _, next_h) return { moth[name .. "_backward"](of_h, next_h) } end,
  }
end

--- The gates that lie side by side in the rows of `x`.
local function gates_of(x, count) return unpack(x:reshape({ x:size(1), count, x:size(2) / count }):unbind(2)) end

function CELLS.lstm.forward(inputs, products, _, c)
  local i, f, g, o = gates_of(inputs + products, 4)
  i, f, g, o = i:sigmoid(), f:sigmoid(), g:tanh(), o:sigmoid()
  c = f * c + i * g
  return o * c:tanh(), { i, f, g, o, c }
end

function CELLS.lstm.backward(of_h, of_c, planes, total, _, c)
  local i, f, g, o, squashed = planes[1], planes[2], planes[3], planes[4], planes[5]:tanh()
  of_c = total(5, (of_h * o):tanh_backward(squashed) + (of_c or 0))
  local of_gates = {
    total(1, of_c * g):sigmoid_backward(i),
    total(2, of_c * c):sigmoid_backward(f),
    total(3, of_c * i):tanh_backward(g),
    total(4, of_h * squashed):sigmoid_backward(o),
  }
  return of_gates, nil, of_c * f
end

function CELLS.gru.forward(inputs, products, h)
  local r, z, n = gates_of(inputs, 3)
  local for_r, for_z, for_n = gates_of(products, 3)
  r, z = (r + for_r):sigmoid(), (z + for_z):sigmoid()
  n = (n + r * for_n):tanh()
  return n + z * (h - n), { r, z, n, for_n }
end

--- The reset gate scales a product but not its input, so the list has the inputs' gradients and then the products'.
function CELLS.gru.backward(of_h, _, planes, total, h)
  local r, z, n, for_n = unpack(planes)
  local kept = of_h * z
  local of_n = total(3, of_h - kept):tanh_backward(n)
  local of_r, of_z = total(1, of_n * for_n):sigmoid_backward(r), total(2, of_h * (h - n)):sigmoid_backward(z)
  return { of_r, of_z, of_n, of_r, of_z, total(4, of_n * r) }, kept
end

--- Checks the arguments, and converts 16-bit floats among them to float32.
local function prepared(name, ...)
  infer(name, ...)
  return unpack(moth.map({ ... }, widened), 1, select("#", ...))
end

local function unrolled(...)
  local inputs, h, c, weight, bias, cell = prepared("recurrence", ...)
  local dtype, outputs, saved = select(1, ...):dtype(), {}, {}
  for t, step in ipairs(inputs:unbind()) do
    local planes
    h, planes = CELLS[cell].forward(step, h:linear(weight, bias), h, c)
    outputs[t], c = h, planes[5]
    saved[t] = planes[1] and moth.stack(planes) or h:unsqueeze(1):narrow(1, 1, 0)
  end
  c = (c or h:narrow(2, 1, 0)):clone()
  return narrowed(moth.stack(outputs), dtype), narrowed(c, dtype), narrowed(moth.stack(saved), dtype)
end

--- `recurrence_backward`, with the gradient of the planes before its arguments, if there is one.
local function unrolled_backward(of_saved, ...)
  local grad, of_c, output, saved, first_h, first_c, weight, cell = prepared("recurrence_backward", ...)
  local dtype, grads, outputs, of_steps, of_h = select(1, ...):dtype(), grad:unbind(), output:unbind(), {}, nil
  for t = #grads, 1, -1 do
    local function total(i, gradient) return of_saved and gradient + of_saved[t][i] or gradient end
    local h, c = outputs[t - 1] or first_h, first_c and (t > 1 and saved[t - 1][5] or first_c)
    local of_gates, kept
    of_h = of_h and of_h + grads[t] or grads[t]
    of_gates, kept, of_c = CELLS[cell].backward(of_h, of_c, saved[t]:unbind(), total, h, c, outputs[t])
    of_steps[t] = moth.cat(of_gates, 2)
    of_h = of_steps[t]:slice(2, of_steps[t]:size(2) - weight:size(1) + 1):matmul(weight)
    of_h = kept and of_h + kept or of_h
  end
  of_c = of_c or of_h:narrow(2, 1, 0):clone()
  return narrowed(moth.stack(of_steps), dtype), narrowed(of_h, dtype), narrowed(of_c, dtype)
end

local function rule(grads, out, _, h, c, weight, _, cell)
  local output, width = out[1], weight:size(1)
  local arguments = { grads[1] or output:zeros_like(), grads[2] or nil, output, out[3], h, c, weight, cell }
  local of_gates, of_h, of_c
  if grads[3] then
    of_gates, of_h, of_c = unrolled_backward(grads[3], unpack(arguments, 1, 8))
  else
    of_gates, of_h, of_c = moth.recurrence_backward(unpack(arguments, 1, 8))
  end
  local of_inputs, of_products = of_gates, of_gates:flatten(1, 2)
  if cell == "gru" then
    of_inputs, of_products = of_gates:slice(3, 1, width), of_products:slice(2, width + 1)
  end
  local previous = rawequal(output:size(1), 1) and h or moth.cat({ h, output:slice(1, 1, -2):flatten(1, 2) })
  local of_weight = of_products:transpose(1, 2):matmul(previous)
  return { inputs = of_inputs, h = of_h, c = of_c, weight = of_weight, bias = of_products }
end

moth.op("recurrence").skips_zeros = true

builtins.recurrence = {
  composite = unrolled,
  vjp = { inputs = rule, h = rule, c = rule, weight = rule, bias = rule },
  flops = function(_, inputs, h) return 2 * inputs:numel() * h:size(2) end,
  lacks = "named nested",
}

builtins.recurrence_backward = {
  composite = function(...) return unrolled_backward(nil, ...) end,
  flops = function(_, grad, _, _, _, _, _, weight) return 2 * grad:numel() * weight:size(1) end,
  lacks = "named nested",
}

return builtins
