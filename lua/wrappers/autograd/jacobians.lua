--- `moth.jacrev`, `moth.jacfwd` and `moth.hessian`: a backward or a forward pass under `vmap`, over a basis. A
--- **block** is the Jacobian of one tensor of the result by one of the argument, and has the shapes of both, in that
--- order.
local errors = require("moth.internal.errors")
local level = require("moth.wrappers.autograd.level")
local moth = require("moth")
local reverse = require("moth.wrappers.autograd.reverse")
local tree = require("moth.internal.tree")

jit.off(true, true)

local jacobians = {}

--- `count` tensors like `t`, stacked. From the one after `skipped` on, each has a 1 at the next element.
---@param t moth.Tensor
---@param count integer
---@param skipped integer
---@return moth.Tensor
local function basis(t, count, skipped)
  local options = { device = t:device() }
  local ones = moth.range(1, count, options):unsqueeze(2):eq(moth.range(skipped + 1, skipped + t:numel(), options))
  return (ones:to(t:dtype()):view({ count, unpack(t:shape()) }))
end

---@param block moth.Tensor
---@param output moth.Tensor
---@param input moth.Tensor
---@return moth.Tensor
local function shaped(block, output, input)
  local shape = output:shape()
  return (block:contiguous():view(table.move(input:shape(), 1, input:ndim(), #shape + 1, shape)))
end

--- The tensors of a tree without their outer wrappers, and its structure. They must be floats.
---@param caller string
---@param name string
---@param value any
---@return moth.Tensor[]
---@return moth.Structure
local function plain_leaves(caller, name, value)
  local leaves, structure = level.variables(caller, name, value)
  return moth.map(leaves, level.unwrapped), structure
end

---@param caller string
---@param f function
---@return any ...
local function by_rows(caller, f, x, ...)
  local recording, inputs = reverse.record(caller, f, x, ...), plain_leaves(caller, "the first argument", x)
  local outputs, rows = plain_leaves(caller, "the result", tree.unflatten(recording.outputs, recording.roots, true)), {}
  for i, output in ipairs(outputs) do
    local function row(seed)
      return (plain_leaves(caller, "the gradient", reverse.pull(recording, { [i] = seed }, true)))
    end
    local blocks = moth.vmap(row)(basis(output, output:numel(), 0))
    for k, block in ipairs(blocks) do
      blocks[k] = shaped(block, output, inputs[k])
    end
    rows[i] = tree.unflatten(recording.inputs, blocks)
  end
  return tree.unflatten(recording.outputs, rows, true), unpack(recording.further, 1, recording.further.n)
end

--- Makes a function that gives the Jacobian of `f` by its first argument, with a backward pass for all rows at once.
---@param f function
---@return function
function jacobians.jacrev(f, extra)
  reverse.check_function("jacrev", f, extra)
  return function(x, ...) return by_rows("jacrev", f, x, ...) end
end

--- Makes a function that gives the second derivatives of `f` by its first argument.
---@param f function
---@return function
function jacobians.hessian(f, extra)
  reverse.check_function("hessian", f, extra)
  local function first(x, ...) return by_rows("hessian", f, x, ...) end
  return function(x, ...) return by_rows("hessian", first, x, ...) end
end

local function pack(...) return { n = select("#", ...), ... } end

---@param f function
---@return any ...
local function by_columns(f, x, ...)
  local args, inputs, structure = pack(...), plain_leaves("jacfwd", "the first argument", x)
  local starts, total, directions, results, outputs, arrangement = {}, 0, {}, {}, {}, nil
  for i, input in ipairs(inputs) do
    starts[i], total = total, total + input:numel()
  end
  errors.check(inputs[1], "jacfwd", "the first argument", "a tensor or a table with some", x)
  for i, input in ipairs(inputs) do
    directions[i] = basis(input, total, starts[i])
  end
  local function at(point) return f(point, unpack(args, 1, args.n)) end
  local function column(tangents)
    -- Without this vmap's level, a random op draws once for all columns.
    results =
      pack(moth.without(tangents[1]._handlers.key, moth.jvp, at, { x }, { tree.unflatten(structure, tangents) }))
    outputs, arrangement = plain_leaves("jacfwd", "the result", results[2])
    return outputs
  end
  local rows = moth.vmap(column, 1, -1)(directions)
  for i, output in ipairs(plain_leaves("jacfwd", "the result", results[1])) do
    local blocks = {}
    for k, input in ipairs(inputs) do
      blocks[k] = shaped(rows[i]:narrow(-1, starts[k] + 1, input:numel()), output, input)
    end
    rows[i] = tree.unflatten(structure, blocks)
  end
  return tree.unflatten(assert(arrangement), rows, true), unpack(results, 3, results.n)
end

--- As `jacrev`, with a forward pass for all columns at once.
---@param f function
---@return function
function jacobians.jacfwd(f, extra)
  reverse.check_function("jacfwd", f, extra)
  return function(x, ...) return by_columns(f, x, ...) end
end

return jacobians
