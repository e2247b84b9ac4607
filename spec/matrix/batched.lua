--- The pass under vmap: a batch gives what a loop over its examples does.
local compare = require("spec.matrix.compare")
local moth = require("moth")

local SIZE = 3

--- With MOTH_SEEDS, every set of a case's tensors is batched in turn.
local IS_THOROUGH = os.getenv("MOTH_SEEDS") ~= nil

--- Each example's tensors. They differ where the bit of the tensor is set in `chosen`.
local function examples_of(case, chosen)
  local examples, shared = {}, case:tensors()
  for example = 1, SIZE do
    examples[example] = setmetatable({ seed = case.seed + example }, { __index = case }):draw()
    for i, t in ipairs(shared) do
      if bit.band(chosen, 2 ^ (i - 1)) == 0 then examples[example][i] = t:clone() end
    end
  end
  return examples
end

--- The examples lie along the last dimension, so that the rules meet strides.
local function stacked(case, examples, chosen)
  local tensors, dims = {}, {}
  for i, t in ipairs(examples[1]) do
    dims[i] = bit.band(chosen, 2 ^ (i - 1)) ~= 0 and (case.group.layouts and 1 or -1)
    tensors[i] = dims[i] and moth.stack({ t, examples[2][i], examples[3][i] }, dims[i]) or t:clone()
  end
  return tensors, dims
end

local function run_batched(case, examples, chosen)
  local tensors, dims = stacked(case, examples, chosen)
  local function outcome(own)
    local results = case:outcome(own)
    for i, t in ipairs(results) do
      local is_new = not case.writes and not case.op.returns[1].view_of
      assert(not is_new or t:is_contiguous(), ("result %d is not contiguous"):format(i))
    end
    return results
  end
  return moth.vmap(outcome, { dims })(tensors, moth.zeros({ SIZE }))
end

--- Holds the gradient of each example, and the gradient of their sum, against those of a loop.
local function check_gradients(case, chosen)
  local examples = examples_of(case, chosen)
  local tensors, dims = stacked(case, examples, chosen)
  local variables, expected = case:variables(tensors), {}
  for i, example in ipairs(examples) do
    expected[i] = compare.gradients(case, example)
    if not expected[i] then return end
  end
  local function picked(own)
    local list = {}
    for k, i in ipairs(variables) do
      list[k] = own[i]
    end
    return list
  end
  local function replaced(own, by)
    own = { unpack(own) }
    for k, i in ipairs(variables) do
      own[i] = by[k]
    end
    return own
  end
  local function loss(by, own) return moth.without("vmap", case.loss, case, replaced(own, by)) end -- one draw
  local each = moth.vmap(function(own) return (moth.grad(loss)(picked(own), own)) end, { dims })(tensors)
  local losses = moth.vmap(function(own) return loss(picked(own), own) end, { dims })
  local whole = moth.grad(function(by) return losses(replaced(tensors, by)):sum() end)(picked(tensors))
  for k, i in ipairs(variables) do
    local looped = moth.stack({ expected[1][k], expected[2][k], expected[3][k] })
    local total = dims[i] and moth.stack(looped:unbind(), dims[i]) or looped:sum(1)
    compare.same_gradients(case, compare.read({ looped, total }), { each[k], whole[k] })
  end
end

--- Whether a refusal is in order: the op reads elements, or would write a batch into one tensor.
local function may_refuse(case, message, is_all)
  if case.group.plain_only then return message:find("wrapper") end
  local reads = case.needs_data or case.op.tags.data_dependent
  return reads and message:find("inside vmap") or case.writes and not is_all and message:find("vmap cannot write")
end

local function check(case, chosen, is_all)
  local examples = examples_of(case, chosen)
  local ok, got = pcall(run_batched, case, examples, chosen)
  if not ok then return assert(may_refuse(case, got, is_all), got) end
  for example, tensors in ipairs(examples) do
    local expected = compare.read(case:outcome(tensors))
    local own = moth.map(got, function(t) return t[example] end)
    if case.group.values == "random" then
      compare.shapes(expected, own)
    else
      compare.values(case, expected, own)
    end
  end
  local is_smooth = chosen > 0 and not (case.is_rough or case.group.plain_only) and case.dtype == "float32"
  if is_smooth and (IS_THOROUGH or case.is_first and is_all) then check_gradients(case, chosen) end
end

return function(case)
  local all = 2 ^ #case.inputs - 1
  for chosen = math.min(all, 1), all do
    if IS_THOROUGH or chosen == all or chosen == case.seed % all + 1 then
      local ok, message = pcall(check, case, chosen, chosen == all)
      if not ok then error(("batching the tensors in the bit set %d: %s"):format(chosen, message), 0) end
    end
  end
end
