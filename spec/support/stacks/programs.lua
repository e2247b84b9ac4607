--- Random programs of two float64 tensors, of shapes {2, 3} and {3}.
local reference = require("spec.support.reference")

local pick = reference.pick

--- Each makes a tensor of {2, 3} from two earlier ones, `a` and `b`. It also has the arguments `x` and `c`, the plain
--- tensors `k` and `i`, and a library's op `twist`, which has a derivative of its own.
local STEPS = {
  "a + b * c",
  "a * b - k",
  "a / (b:square() + 1)",
  "(a:abs() + 0.5) ^ b:tanh()",
  "moth.atan2(a, b:exp())",
  "a:sin():lerp(b, c:sigmoid())",
  "moth.where(a:gt(k), a:gelu(), b:elu())",
  "a:maximum(k):clamp(-1, 1) + b:relu()",
  "a:softplus() - b:sum(1)",
  "a - b:mean(2, true) * b:var(1)",
  "a * b:relu():prod(2, true)",
  "a + b:amax(2, true) + b:logsumexp(1)",
  "a * (b + k):norm()",
  "(a + k):sort(2) + b:cumsum(2)",
  "a + (b + k):topk(1, 2) + (b + k):min(1)",
  "a:matmul(b:t()):matmul(k)",
  "a:linear(b:t():matmul(k), c)",
  "a:matmul(c):outer(c) + b",
  "moth.einsum('ij,kj,kl->il', a, b, k)",
  "a:softmax(2) + b:log_softmax(1)",
  "(a + k):layer_norm({ 3 }, c, b[1], 0.1)",
  "moth.batch_norm(a, nil, nil, c, b[2], true, 0.1, 0.1)",
  "a + moth.cross_entropy(b, i)",
  "moth.scaled_dot_product_attention(a, b, x, { is_causal = true })",
  "a:unsqueeze(1):conv2d(b:reshape({ 1, 1, 2, 3 }), nil, 1, 1):slice(2, 2)[1]",
  "a + (b + k):unsqueeze(1):max_pool2d(2, 1):sum()",
  "a:t():reshape({ 2, 3 }) + b:flip(2):roll(1, 1)",
  "moth.cat({ a[2]:unsqueeze(1), b:narrow(1, 1, 1) }) + c:expand({ 2, 3 })",
  "moth.stack(a:unbind(2), 2) * b:diagonal():unsqueeze(2)",
  "a:tril() + b:pad({ 1, -1 })",
  "a:index({ false, i }):matmul(b)",
  "a:index_put({ false, i }, b:slice(2, 2))",
  "a:index_add(2, i, b:slice(2, 1, 2))",
  "a:gather(2, (b + k):argsort(2))",
  "a:scatter(2, i:unsqueeze(2), b)",
  "a + b:index({ false, (c + k[1]):argmax():unsqueeze(1) })",
  "twist(a, c) + b",
  "moth.scope(function() return a:exp():log1p() + b end)",
  "(a + b):mul_(b):sigmoid_()",
  "(a * b):zeros_like():add_(a):sub_(b)",
  "a * b:gt(k) + moth.no_grad(moth.sign, b + k)",
}

--- These some layers must refuse.
local RISKY = {
  "k:clone():add_(a) * b",
  "(function() local y = a + b; y[1] = c; return y end)()",
  "(function() local y = a + b; local row = y[2]; y:mul_(2); return row + y end)()",
  "(function() local y = a + b; local square = y * y; y:add_(1); return square + y end)()",
  "(function() local y = a:zeros_like(); y:select(2, 1):copy_(b[1][1]); return y end)()",
}

--- The text of a function of `x` and `c`.
return function()
  local names, lines = { "x", "(x * c)" }, {}
  for step = 1, reference.integer(1, 5) do
    local operands = { a = names[#names], b = pick(names) }
    local text = pick(reference.integer(1, 25) == 1 and RISKY or STEPS)
    text = text:gsub("%f[%w_][ab]%f[^%w_]", operands)
    lines[step], names[#names + 1] = ("local v%d = (%s):tanh() * 2"):format(step, text), "v" .. step
  end
  return ("%s\nreturn %s"):format(table.concat(lines, "\n"), names[#names])
end
