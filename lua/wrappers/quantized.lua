--- Weights in 8 or 4 bits. `linear` and `embedding` read the blocks as they are, and other ops get the dequantised
--- tensor.
local modes = require("moth.modes")
local moth = require("moth")

---@class moth.QuantizedTensor: moth.Tensor
---@field blocks moth.Tensor uint8: for each row, its blocks of 32 codes and a scale
---@field like moth.Tensor has no elements. It has the tensor's dtype, and its shape with a last size of 0 added, so
---  that a module's `to` converts the tensor, and a file records its width

---@class moth.Quantized: moth.Wrapper
local Quantized = moth.wrapper({ name = "quantized", tensors = { "blocks", "like" } })

--- A view of a quantized tensor. It is a view of a dequantised copy, so a write to it would be lost.
local View = moth.wrapper({ name = "quantized_view" })

---@param blocks moth.Tensor
---@param width integer
---@param dtype string
---@return moth.QuantizedTensor
local function make(blocks, width, dtype)
  local shape = blocks:shape()
  shape[#shape - 1], shape[#shape] = width, 0
  local like = moth.zeros(shape, { dtype = dtype, device = blocks:device() })
  shape[#shape] = nil
  local description = { shape = shape, dtype = dtype, device = blocks:device() }
  return Quantized:new(description, { blocks = blocks, like = like }) --[[@as moth.QuantizedTensor]]
end

--- Raises if a tensor's own gradient is wanted, as that would be lost.
---@param t moth.QuantizedTensor
---@return moth.Tensor
local function blocks_of(t)
  if not (moth.is_tensor(t.like) and moth.is_tensor(t.blocks)) then
    moth.raise("this quantized tensor has no blocks; make one by quantized:from")
  end
  if t.like:requires_grad() and moth.is_grad_enabled() then
    moth.raise("a quantized tensor has no gradient; freeze it with :requires_grad_(false), or train its :clone()")
  end
  return t.blocks
end

---@param t any
---@return moth.Tensor
local function plain(t)
  if not Quantized:is(t) then return View:is(t) and t.inner or t end
  return (moth.dequantize(blocks_of(t), t:size(-1), { dtype = t:dtype() }))
end

-- Ops

---@type moth.Handler
local function on_plain(_, call)
  for i, arg in ipairs(call.op.args) do
    if arg.written and (Quantized:is(call[i]) or View:is(call[i])) then
      call:error("a quantized tensor and its views are read-only; write to its :clone(), and quantise that")
    end
  end
  local result, first = moth.map(call, plain):forward(), call.op.returns[1]
  local source = first and first.view_of and call[first.view_of]
  if not (Quantized:is(source) or View:is(source)) then return result end
  local is_copy = call.op.name == "to"
    and (call:arg("copy") or result:dtype() ~= source:dtype() or result:device() ~= source:device())
  return is_copy and result or View:wrap(result)
end

---@param t any
---@return boolean
local function is_matrix(t) return Quantized:is(t) and t:ndim() == 2 end

local ops = {}

---@type moth.Handler
function ops.linear(self, call)
  local x, weight, bias = call[1], call[2], call[3]
  local fits = is_matrix(weight) and x:dtype() == weight:dtype() and x:ndim() > 0 and x:size(-1) == weight:size(2)
  if not fits then return (on_plain(self, call)) end
  return (moth.quantized_linear(x, blocks_of(weight), bias))
end

---@type moth.Handler
function ops.embedding(self, call)
  local indices, weight = call[1], call[2]
  if not is_matrix(weight) then return (on_plain(self, call)) end
  local rows = moth.embedding(indices, blocks_of(weight):flatten(2), call[3])
  rows = rows:unflatten(-1, { weight.blocks:size(2), weight.blocks:size(3) })
  return (moth.dequantize(rows, weight:size(2), { dtype = weight:dtype() }))
end

--- Rows that have blocks of one kind are joined as they are.
---@type moth.Handler
function ops.cat(self, call)
  local out, first, blocks = call:infer(), call[1][1], {}
  local dim = call[2] < 0 and call[2] + #out.shape + 1 or call[2]
  for i, t in ipairs(call[1]) do
    local is_alike = self:is(t) and t:ndim() == #out.shape and t.blocks:size(-1) == first.blocks:size(-1)
    if dim == #out.shape or not is_alike then return (on_plain(self, call)) end
    blocks[i] = blocks_of(t)
  end
  return (make(moth.cat(blocks, dim), first:size(-1), out.dtype))
end

--- An op that picks whole rows picks their blocks.
---@type moth.Handler
local function on_rows(self, call)
  local t, at = call[1], call.op.dim_args[1]
  local dim = self:is(t) and type(call[at]) == "number" and (call[at] < 0 and call[at] + t:ndim() + 1 or call[at])
  if not dim or dim < 1 or dim >= t:ndim() then return (on_plain(self, call)) end
  call[1], call[at] = blocks_of(t), dim
  return (moth.map(call:forward(), function(blocks) return make(blocks, t:size(-1), t:dtype()) end))
end

for name in ("select slice narrow chunk split unbind index_select"):gmatch("%S+") do
  ops[name] = on_rows
end

---@type moth.Handler
function ops.contiguous(_, call) return call[1] end

---@param blocks moth.Tensor
---@return integer
local function bits_of(blocks) return blocks:shape()[blocks:ndim()] == 18 and 4 or 8 end

---@param t moth.QuantizedTensor
---@return string
local function describe(t)
  return ("quantized(shape={%s}, bits=%d, dtype=%s)"):format(
    table.concat(t:shape(), ", "),
    bits_of(moth.no_grad(blocks_of, t)),
    t:dtype()
  )
end

Quantized:update({ ops = ops, fallback = on_plain, methods = { __tostring = describe } })
View:update({ fallback = on_plain })

-- Making quantized tensors

---@param caller string
---@param bits any
---@return integer
local function checked_bits(caller, bits)
  if bits ~= 8 and bits ~= 4 then moth.raise("%s: bits must be 8 or 4, got %s", caller, tostring(bits)) end
  return bits
end

---@param weight moth.Tensor
---@param bits integer
---@return moth.QuantizedTensor
local function quantize(weight, bits) return (make(moth.quantize(weight, bits), weight:size(-1), weight:dtype())) end

--- Quantises a float tensor, in blocks along its last dimension.
---@param weight moth.Tensor
---@param options { bits: integer? }? 8 by default, or 4
---@return moth.QuantizedTensor
function Quantized:from(weight, options)
  if self ~= Quantized or not moth.is_tensor(weight) then moth.raise("from: call it with a colon, on a tensor") end
  return (quantize(weight, checked_bits("from", modes.check_options("from", options, { bits = "number" }).bits or 8)))
end

function Quantized.wrap() moth.raise("wrap: a quantized tensor holds no plain one; make it with quantized:from") end

-- Modules

--- A field of a module that holds a parameter.
---@alias moth.QuantizedPlace { module: moth.nn.Module, field: string, name: string }

--- For each parameter that is neither quantized nor of another wrapper with parts, all the places that it has.
---@param caller string
---@param model moth.nn.Module
---@return moth.QuantizedPlace[][]
local function places_by_parameter(caller, model)
  local Module = moth.nn.Module ---@type any
  if not moth.nn.isinstance(model, Module) then moth.raise("%s: call it with a colon, on a module", caller) end
  local groups, by_tensor = {}, {}
  for path, module in model:named_modules() do
    for field, t in module:named_parameters({ recurse = false }) do
      if rawequal(module[field], t) then
        by_tensor[t] = by_tensor[t] or {}
        if not by_tensor[t][1] then groups[#groups + 1] = by_tensor[t] end
        table.insert(
          by_tensor[t],
          { module = module, field = field, name = path == "" and field or path .. "." .. field }
        )
      end
    end
  end
  return groups
end

---@param places moth.QuantizedPlace[]
---@return moth.Tensor
local function parameter_at(places) return places[1].module[places[1].field] end

---@param places moth.QuantizedPlace[]
---@param t moth.Tensor
local function put(places, t)
  for _, place in ipairs(places) do
    place.module[place.field] = t
  end
end

--- Whether `convert` takes the parameter in this place.
---@param place moth.QuantizedPlace
---@return boolean
local function is_weight(place)
  local nn, module = moth.nn, place.module
  if nn.isinstance(module, nn.MultiheadAttention) then return place.field:find("_proj_weight$") ~= nil end
  return place.field == "weight" and (nn.isinstance(module, nn.Linear) or nn.isinstance(module, nn.Embedding))
end

--- The most bits that any place of a parameter asks for, false if the filter declines it, or nil if it is no weight.
---@param places moth.QuantizedPlace[]
---@param bits integer
---@param filter function?
---@return integer|false|nil
local function bits_for(places, bits, filter)
  local most
  for _, place in ipairs(places) do
    if is_weight(place) then
      local is_embedding = moth.nn.isinstance(place.module, moth.nn.Embedding)
      local answer = not filter or filter(place.name, place.module)
      if not answer then return false end
      most =
        math.max(most or 0, type(answer) == "number" and checked_bits("convert", answer) or is_embedding and 8 or bits)
    end
  end
  return most
end

--- The bytes of replaced weights that may wait for the collector.
local MOST_GARBAGE = 16e6

--- Quantises the weight of each linear, embedding and attention layer, in place. A tied weight stays tied.
---@param model moth.nn.Module
---@param options { bits: integer?, filter: (fun(name: string, module: moth.nn.Module): any)? }?
---@return moth.nn.Module model
function Quantized.convert(_, model, options)
  local groups = places_by_parameter("convert", model)
  options = modes.check_options("convert", options, { bits = "number", filter = "function" })
  local bits, chosen, garbage = checked_bits("convert", options.bits or 8), {}, 0
  for i, places in ipairs(groups) do
    chosen[i] = bits_for(places, bits, options.filter)
  end
  if table.maxn(chosen) == 0 then
    moth.raise("convert: the model has no float weight of a linear, embedding or attention layer; use quantized:from")
  end
  for i, places in ipairs(groups) do
    if chosen[i] then
      garbage = garbage + parameter_at(places):numel() * parameter_at(places):element_size()
      put(places, quantize(parameter_at(places), chosen[i]))
    end
    if garbage > MOST_GARBAGE then
      garbage = 0
      moth.empty_cache()
    end
  end
  return model
end

--- The bits that a parameter has in a state, if it is quantized there.
---@param places moth.QuantizedPlace[]
---@param state any
---@return integer?
local function stored_bits(places, state)
  for _, place in ipairs(type(state) == "table" and places or {}) do
    local blocks = state[place.name .. ".blocks"]
    if moth.is_tensor(blocks) then return bits_of(blocks) end
  end
end

--- As `model:load_state_dict`, but each parameter that is quantized in `state` becomes so in the model.
---@param model moth.nn.Module
---@param state table<string, moth.Tensor>
---@param options { strict: boolean?, assign: boolean? }?
---@return string[] missing
---@return string[] unexpected
function Quantized.load_state_dict(_, model, state, options)
  local groups, replaced = places_by_parameter("load_state_dict", model), {}
  local function load()
    for _, places in ipairs(groups) do
      local t, bits = parameter_at(places), stored_bits(places, state)
      if bits then
        local blocks = moth.empty(moth.op("quantize"):infer(t, bits).shape, { dtype = "uint8", device = t:device() })
        replaced[#replaced + 1] = { places, t }
        put(places, make(blocks, t:size(-1), t:dtype()))
      end
    end
    return model:load_state_dict(state, options)
  end
  local ok, missing, unexpected = pcall(load)
  if ok then return missing, unexpected end
  for _, each in ipairs(replaced) do
    put(each[1], each[2])
  end
  error(missing, 0)
end

return Quantized
