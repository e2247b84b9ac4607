--- einsum: reads an equation, and contracts its operands two at a time by matmul.
local common = require("moth.builtins.support.common")
local errors = require("moth.internal.errors")
local size_math = require("moth.builtins.support.size_math")

jit.off(true, true)

local raise, concat = errors.raise, table.concat

--- A tensor, and a label for each of its dimensions. A label is one character: a letter or, for the dimensions of an
--- ellipsis, a digit that counts them from the last, so that they broadcast.
---@class moth.einsum.Term
---@field x moth.Tensor
---@field labels string

---@alias moth.einsum.Sizes table<string, integer>

local ELLIPSIS_LABELS = "87654321"

local function position(labels, label) return (labels:find(label, 1, true)) end

--- Those of `labels` that are in `others`, and the rest.
---@param labels string
---@param others string
---@return string inside
---@return string outside
local function partition(labels, others)
  local inside, outside = "", ""
  for label in labels:gmatch(".") do
    if position(others, label) then
      inside = inside .. label
    else
      outside = outside .. label
    end
  end
  return inside, outside
end

--- The labels of some subscripts, given how many dimensions their ellipsis stands for.
---@param subscripts string
---@param covered integer
---@return string
local function labels_of(subscripts, covered)
  if subscripts:gsub("%.%.%.", "", 1):find("[^A-Za-z]") then
    raise("subscripts are letters and at most one '...', got %s", errors.show(subscripts))
  end
  return (subscripts:gsub("%.%.%.", covered > 0 and ELLIPSIS_LABELS:sub(-covered) or ""))
end

--- Labels an operand, and takes its diagonal wherever a label repeats.
---@param x moth.Tensor
---@param subscripts string
---@param index integer
---@return moth.einsum.Term
local function read_term(x, subscripts, index)
  local labels = labels_of(subscripts, x:ndim() - #subscripts + 3)
  if #labels ~= x:ndim() then
    raise("%q does not suit operand %d, which is %s", subscripts, index, common.shape_of(x))
  end
  while true do
    local first, last, label = labels:find("(.).-%1")
    if not (first and last) then return { x = x, labels = labels } end
    if x:size(first) ~= x:size(last) then
      raise("'%s' repeats in operand %d, but its sizes differ in %s", label, index, common.shape_of(x))
    end
    x = x:diagonal(0, first, last)
    labels = labels:sub(1, first - 1) .. labels:sub(first + 1, last - 1) .. labels:sub(last + 1) .. label
  end
end

--- Finds the size of each label. A term loses the dimensions in which it is only broadcast.
---@param terms moth.einsum.Term[]
---@return moth.einsum.Sizes
local function settle_sizes(terms)
  local sizes = {}
  for index, term in ipairs(terms) do
    for dim, size in ipairs(term.x:shape()) do
      local label = term.labels:sub(dim, dim)
      local before = sizes[label] or 1
      sizes[label] = size_math.broadcast(before, size)
        or raise("'%s' has size %.0f in operand %d, but %.0f before it", label:gsub("%d", "..."), size, index, before)
    end
  end
  for _, term in ipairs(terms) do
    for dim = #term.labels, 1, -1 do
      if term.x:size(dim) ~= sizes[term.labels:sub(dim, dim)] then
        term.x, term.labels = term.x:squeeze(dim), term.labels:sub(1, dim - 1) .. term.labels:sub(dim + 1)
      end
    end
  end
  return sizes
end

--- Without subscripts, the result has the ellipsis, and then in alphabetical order each letter that occurs once.
---@param subscripts string?
---@param inputs string
---@param sizes moth.einsum.Sizes
---@return string
local function read_output(subscripts, inputs, sizes)
  if not subscripts then
    local once = {}
    for letter in inputs:gmatch("[A-Za-z]") do
      if not inputs:find(letter .. ".*" .. letter) then once[#once + 1] = letter end
    end
    table.sort(once)
    subscripts = "..." .. concat(once)
  end
  local covered = 0
  while sizes[tostring(covered + 1)] do
    covered = covered + 1
  end
  local labels = labels_of(subscripts, covered)
  for label in labels:gmatch(".") do
    if not sizes[label] then raise("'%s' is in the result, but in no operand", label) end
    if labels:find(label .. ".*" .. label) then raise("'%s' is in the result twice", label) end
  end
  return labels
end

---@param labels string
---@param sizes moth.einsum.Sizes
---@return integer
local function volume(labels, sizes)
  local count = 1
  for label in labels:gmatch(".") do
    count = count * sizes[label]
  end
  return count
end

--- The term's tensor in the order of `labels`, with a size of 1 for each that it lacks.
---@param term moth.einsum.Term
---@param labels string
---@return moth.Tensor
local function arranged(term, labels)
  if term.labels == labels then return term.x end
  local order, shape = {}, {}
  for label in labels:gmatch(".") do
    local dim = position(term.labels, label)
    order[#order + 1], shape[#shape + 1] = dim, dim and term.x:size(dim) or 1
  end
  return term.x:permute(order):view(shape)
end

---@param term moth.einsum.Term
---@param needed string
---@param dtype string?
---@return moth.einsum.Term
local function summed_to(term, needed, dtype)
  local kept, gone = partition(term.labels, needed)
  local dims = {}
  for label in gone:gmatch(".") do
    dims[#dims + 1] = position(term.labels, label)
  end
  return dims[1] and { x = term.x:sum(dims, { dtype = dtype }), labels = kept } or term
end

--- Multiplies two terms, and sums over the labels that are not needed afterwards.
---@param a moth.einsum.Term
---@param b moth.einsum.Term
---@param needed string
---@param sizes moth.einsum.Sizes
---@return moth.einsum.Term
local function contract(a, b, needed, sizes)
  a, b = summed_to(a, needed .. b.labels, a.x:dtype()), summed_to(b, needed .. a.labels, b.x:dtype())
  local shared, rows = partition(a.labels, b.labels)
  local _, columns = partition(b.labels, a.labels)
  local batch, inner = partition(shared, needed)
  if inner == "" then
    local labels = partition(needed, a.labels .. b.labels)
    return { x = arranged(a, labels) * arranged(b, labels), labels = labels }
  end
  local function matrices(term, down, across)
    local shape = { volume(batch, sizes), volume(down, sizes), volume(across, sizes) }
    return arranged(term, batch .. down .. across):reshape(shape)
  end
  local labels, shape = batch .. rows .. columns, {}
  for label in labels:gmatch(".") do
    shape[#shape + 1] = sizes[label]
  end
  return { x = matrices(a, rows, inner):matmul(matrices(b, inner, columns)):view(shape), labels = labels }
end

--- The labels that the result needs, and those of all terms but two.
---@param terms moth.einsum.Term[]
---@param output string
---@return string
local function needed_beside(terms, output, first, second)
  for i, term in ipairs(terms) do
    if i ~= first and i ~= second then output = output .. select(2, partition(term.labels, output)) end
  end
  return output
end

--- The cost of one element of an intermediate result, in time and memory, counted in multiplications of a matmul.
local ELEMENT_COST = 32

--- The positions of the two terms that cost the least to contract.
---@param terms moth.einsum.Term[]
---@param output string
---@param sizes moth.einsum.Sizes
---@return integer first
---@return integer second
local function cheapest(terms, output, sizes)
  local least, first, second = math.huge, 1, 2
  for i = 1, terms[3] and #terms or 0 do
    for j = i + 1, #terms do
      local labels = terms[i].labels .. select(2, partition(terms[j].labels, terms[i].labels))
      local kept = partition(labels, needed_beside(terms, output, i, j))
      local cost = size_math.example(volume(labels, sizes) + ELEMENT_COST * volume(kept, sizes))
      if cost < least then
        least, first, second = cost, i, j
      end
    end
  end
  return first, second
end

---@param equation string
---@param operands moth.Tensor[]
---@return moth.Tensor
return function(equation, operands)
  equation = equation:gsub(" ", "")
  local inputs, output = equation:match("^(.-)%->(.*)$")
  inputs = inputs or equation
  local terms, count = {}, select(2, inputs:gsub(",", ",")) + 1
  if count ~= #operands then raise("%s is for %d operands, got %d", errors.show(equation), count, #operands) end
  for subscripts in (inputs .. ","):gmatch("(.-),") do
    terms[#terms + 1] = read_term(operands[#terms + 1], subscripts, #terms + 1)
  end
  local sizes = settle_sizes(terms)
  output = read_output(output, inputs, sizes)
  while terms[2] do
    local first, second = cheapest(terms, output, sizes)
    local needed, b = needed_beside(terms, output, first, second), table.remove(terms, second)
    table.insert(terms, 1, contract(table.remove(terms, first), b, needed, sizes))
  end
  local result = arranged(summed_to(terms[1], output), output)
  return operands[2] and result:contiguous() or result:clone()
end
