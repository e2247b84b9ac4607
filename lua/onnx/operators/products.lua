--- Matrix products.
local common = require("moth.builtins.support.common")
local moth = require("moth")

local narrowed = common.narrowed

jit.off(true, true)

local operators = {} ---@type table<string, moth.onnx.Operator>

operators.MatMul = { "a b", function(_, a, b) return a:matmul(b) end }

operators.Gemm = {
  "x weight bias? | alpha=1 beta=1 transA=0 transB=0",
  function(a, x, weight, bias)
    x, weight = a.transA ~= 0 and x:t() or x, a.transB ~= 0 and weight or weight:t()
    local is_row = bias and bias:ndim() == 1 and rawequal(bias:size(1), weight:size(1))
    if a.alpha == 1 and (not bias or a.beta == 1 and is_row) then return x:linear(weight, bias) end
    local y = x:linear(weight) * a.alpha
    return narrowed(bias and a.beta ~= 0 and y + bias * a.beta or y, x:dtype())
  end,
}

operators.Einsum = { "first others... | equation:string", function(a, ...) return moth.einsum(a.equation, { ... }) end }

operators.Det = { "x", function(_, x) return narrowed(common.widened(x):linalg_det(), x:dtype()) end }

return operators
