--- RNN, GRU and LSTM. PyTorch's forms of them run on the op `recurrence`, and the others as a scan of their steps.
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local moth = require("moth")
local support = require("moth.onnx.operators.support")

local raise = errors.raise

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

--- For each activation, its function of `(x, alpha, beta)`, and the defaults of those that it takes.
local ACTIVATIONS = {
  affine = { function(x, alpha, beta) return x * alpha + beta end, 1, 0 },
  elu = { moth.elu, 1 },
  hardsigmoid = { function(x, alpha, beta) return (x * alpha + beta):hardtanh(0, 1) end, 0.2, 0.5 },
  leakyrelu = { moth.leaky_relu, 0.01 },
  relu = { moth.relu },
  scaledtanh = { function(x, alpha, beta) return (x * beta):tanh() * alpha end, 1, 1 },
  sigmoid = { moth.sigmoid },
  softplus = { moth.softplus },
  softsign = { moth.softsign },
  tanh = { moth.tanh },
  thresholdedrelu = { function(x, alpha) return moth.where(x:gt(alpha), x, 0) end, 1 },
}

--- The activations of all directions, as functions and as names. The listed alphas and betas go to those that take one.
---@return function[]
---@return string[]
local function activations_of(a, usual, directions)
  local functions, names, used = {}, {}, { 0, 0 }
  for i = 1, #usual * directions do
    names[i] = (a.activations and a.activations[i] or usual[(i - 1) % #usual + 1]):lower()
    local rule, settings = support.choose({ activation = names[i] }, "activation", ACTIVATIONS), {}
    for j = 1, #rule - 1 do
      used[j] = used[j] + 1
      settings[j] = (a[j == 1 and "activation_alpha" or "activation_beta"] or {})[used[j]] or rule[j + 1]
    end
    local clip = (#usual < 3 or i % 3 ~= 0) and a.clip -- an LSTM's third activation is that of its state, not of a gate
    functions[i] = function(x) return rule[1](clip and x:clamp(-clip, clip) or x, unpack(settings)) end
  end
  return functions, names
end

--- `order` has ONNX's gates in Moth's order. `step(cell, inputs, h, c)` gives the next `h` and `c`, where `cell`
--- lists one direction's activations, and has its `weight`, `bias` and `peepholes`, and the attributes `a`.
local CELLS = {
  RNN = { order = { 1 }, usual = { "tanh" }, kernels = { tanh = "tanh", relu = "relu" }, attributes = "" },
  GRU = { order = { 2, 1, 3 }, usual = { "sigmoid", "tanh" }, attributes = "linear_before_reset=0" },
  LSTM = { order = { 1, 3, 4, 2 }, usual = { "sigmoid", "tanh", "tanh" }, attributes = "input_forget=0" },
}
CELLS.GRU.kernels, CELLS.LSTM.kernels = { ["sigmoid tanh"] = "gru" }, { ["sigmoid tanh tanh"] = "lstm" }

function CELLS.RNN.step(cell, inputs, h) return cell[1](inputs + h:linear(cell.weight, cell.bias)) end

function CELLS.GRU.step(cell, inputs, h)
  local weights, biases = cell.weight:chunk(3), cell.bias and cell.bias:chunk(3) or {}
  local z, r, n = unpack(inputs:chunk(3, 2))
  z, r = cell[1](z + h:linear(weights[1], biases[1])), cell[1](r + h:linear(weights[2], biases[2]))
  n = cell[2](
    n
      + (
        cell.a.linear_before_reset ~= 0 and r * h:linear(weights[3], biases[3]) or (r * h):linear(weights[3], biases[3])
      )
  )
  return n + z * (h - n)
end

function CELLS.LSTM.step(cell, inputs, h, c)
  local peepholes = cell.peepholes and cell.peepholes:chunk(3)
  local function gate(sum, which, state) return cell[1](peepholes and sum + peepholes[which] * state or sum) end
  local i, o, f, g = unpack((inputs + h:linear(cell.weight, cell.bias)):chunk(4, 2))
  i = gate(i, 1, c)
  c = (cell.a.input_forget ~= 0 and 1 - i or gate(f, 3, c)) * c + i * cell[2](g)
  return gate(o, 2, c) * cell[3](c), c
end

--- A sequence stands still, and gives zeros, where `is_live` is false.
local function scanned(kind, cell, inputs, h, c, is_live)
  local function step(state, row)
    local next_h, next_c = kind.step(cell, row.inputs, state.h, state.c)
    if not row.is_live then return { h = next_h, c = next_c }, next_h end
    local function live(new, old) return new and moth.where(row.is_live, new, old) end
    return { h = live(next_h, state.h), c = live(next_c, state.c) }, live(next_h, 0)
  end
  local last, outputs = moth.scan(step, { h = h, c = c }, { inputs = inputs, is_live = is_live })
  return outputs, last.h, last.c
end

local function reordered(t, order)
  if not t or #order == 1 then return t end
  local gates, list = t:chunk(#order), {}
  for i, from in ipairs(order) do
    list[i] = gates[from]
  end
  return (moth.cat(list))
end

local DIRECTIONS = { forward = { false }, reverse = { true }, bidirectional = { false, true } }

for name, kind in entries(CELLS) do
  local function compute(a, x, w, r, biases, lengths, first_h, first_c, peepholes)
    local directions, is_batch_first = support.choose(a, "direction", DIRECTIONS), a.layout ~= 0
    local function swapped(t) return t and is_batch_first and t:transpose(1, 2) or t end
    x, first_h, first_c = swapped(x), swapped(first_h), swapped(first_c)
    if x:ndim() ~= 3 or r:ndim() ~= 3 then raise("its input and weights must have 3 dimensions") end
    local functions, names = activations_of(a, kind.usual, #directions)
    local zeros = moth.zeros({ x:size(2), r:size(3) }, { dtype = x:dtype(), device = x:device() })
    local is_live = lengths and support.iota(x:size(1), x):unsqueeze(2):lt(lengths):unsqueeze(3)
    local is_usual = not (lengths or peepholes or a.clip) and a.linear_before_reset ~= 0 and (a.input_forget or 0) == 0
    local ys, hs, cs = {}, {}, {}
    for d, is_reversed in ipairs(directions) do
      local function in_time(t) return t and is_reversed and t:flip(1) or t end
      local first, last = (d - 1) * #kind.usual + 1, d * #kind.usual
      local kernel, bias =
        is_usual and kind.kernels[table.concat(names, " ", first, last)], biases and biases[d]:chunk(2) or {}
      local h, c = first_h and first_h[d] or zeros, name == "LSTM" and (first_c and first_c[d] or zeros) or nil
      if kernel then
        local inputs = in_time(x):linear(reordered(w[d], kind.order), reordered(bias[1], kind.order))
        ys[d], cs[d] = inputs:recurrence(h, c, reordered(r[d], kind.order), reordered(bias[2], kind.order), kernel)
        hs[d] = ys[d][-1]
      else
        local cell = {
          a = a,
          weight = r[d],
          bias = bias[2],
          peepholes = peepholes and peepholes[d],
          unpack(functions, first, last),
        }
        ys[d], hs[d], cs[d] = scanned(kind, cell, in_time(x):linear(w[d], bias[1]), h, c, in_time(is_live))
      end
      ys[d] = in_time(ys[d])
    end
    local y = moth.stack(ys, 2)
    return is_batch_first and y:permute({ 3, 1, 2, 4 }) or y,
      swapped(moth.stack(hs)),
      name == "LSTM" and swapped(moth.stack(cs))
  end
  operators[name] = {
    "x w r biases? lengths? h? "
      .. (name == "LSTM" and "c? peepholes?" or "")
      .. "| direction=forward hidden_size? layout=0 "
      .. "clip? activations:strings? activation_alpha:list? activation_beta:list? "
      .. kind.attributes,
    compute,
  }
end

return operators
