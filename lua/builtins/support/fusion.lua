--- Fuses the ops of a composite, although the script has compiled nothing.
local moth = require("moth")
local native = require("moth.internal.native")
local tensor = require("moth.internal.tensor")

jit.off(true, true)

local fusion = {}

--- Smaller tensors stay in the cache from one op to the next.
local FEWEST_ELEMENTS = 2 ^ 17

local function fused_scope(fn, ...) return require("moth.graph.compile").fused_scope(fn, ...) end

--- Whether fusing pays for work on so many elements, with `x` among its tensors. A trace fuses by itself.
---@param x moth.Tensor
---@param elements any a number, or a dynamic size
---@return boolean
function fusion.pays(x, elements)
  return native.enter_fused ~= nil
    and not tensor.is_watched
    and type(elements) == "number"
    and elements >= FEWEST_ELEMENTS
    and not rawget(x, "_handlers")
    and x:device() == "cpu"
end

--- Calls a function in a scope, with its ops fused if `pays`.
---@param pays boolean
---@param fn function
---@return any ...
function fusion.scope(pays, fn, ...) return (pays and fused_scope or moth.scope)(fn, ...) end

--- A composite that is fused where its first tensor is large.
---@param composite function
---@return function
function fusion.where_large(composite)
  return function(x, ...)
    if fusion.pays(x, x:numel()) then return (fused_scope(composite, x, ...)) end
    return (composite(x, ...))
  end
end

return fusion
