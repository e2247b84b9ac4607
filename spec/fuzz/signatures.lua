--- What the public functions and methods take, by name, in the kinds of values.lua. `gives` is the kind of the first
--- result. One that is not listed gets any arguments.
local ffi = require("ffi")
local moth = require("moth")
local round = require("spec.fuzz.round")
local values = require("spec.fuzz.values")

jit.off(true, true)

local between, chance, pick, kinds, one_of = round.between, round.chance, round.pick, values.kinds, values.one_of

local SHARED_KEYS = { "autograd", "complex", "lazy", "named", "nested", "quantized" }

function kinds.shared_key() return require("moth.wrappers." .. pick(SHARED_KEYS)) end

function kinds.key() return round.recall(pick({ "mode", "mode", "wrapper" })) or kinds.shared_key() end

function kinds.structure() return (select(2, moth.tree.flatten({ moth.ones({}), { w = moth.ones({}), "s" } }))) end

kinds.transform = one_of("vmap named nested flops one autograd")
kinds.key_name = one_of("one two autograd vmap cpu meta sparse_cpu")
kinds.namespace = one_of("fuzz fuzz fuzz core")
kinds.own_op = one_of("a a a b b add to copy_ clone sum")
kinds.path = one_of("a.npy a.npz a.safetensors a.mothgraph a.json a.onnx a.pt")

local TYPES = round.words("Tensor Tensor(a) Tensor(a!) Tensor? Tensor[] Tensor?[] Tensor|Scalar int[2] dim[] str Any")
local RESULTS = { "Tensor", "Tensor", "Tensor", "Tensor(a)", "Tensor(a!)", "(Tensor, int)", "Tensor[]", "()", "Any" }

local function damaged(text)
  local at = between(1, #text)
  return text:sub(1, at - 1) .. string.char(between(0, 255)):rep(between(0, 2)) .. text:sub(at + between(0, 3))
end

function kinds.schema()
  local second = pick({ "", "", ", float y=1", ", *, device? y=None", ", " .. pick(TYPES) .. " y" })
  local name, first = pick({ "a", "a", "b", "a.other" }), chance(0.7) and "Tensor" or pick(TYPES)
  local text = ("%s(%s x%s) -> %s"):format(name, first, second, pick(RESULTS))
  return chance(round.rudeness) and damaged(text) or text
end

function kinds.bytes()
  local file = assert(io.open(kinds.path(), "rb"))
  local bytes = file:read("*a")
  file:close()
  return chance(0.5) and damaged(bytes) or bytes
end

kinds.element = one_of("float double int32_t uint8_t int16_t char")

function kinds.array() return ffi.new(kinds.element() .. "[?]", pick({ 0, 1, 7, 64, 1024 })) end

function kinds.stride() return chance(0.8) and pick({ 0, 4, 8, 8, 24 }) or kinds.int() end

function kinds.state()
  return chance(0.7) and round.recall("state") or values.make({ weight = "Tensor", bias = "Tensor" })
end

function kinds.savable() return values.make(pick({ "Tensor", "state", "state", "graph" })) end

function kinds.parameters()
  return chance(0.3) and round.recall("module"):parameters()
    or values.make(pick({ { "leaf", "leaf" }, "Tensor[]", { { params = "leaf[]" } } }))
end

function kinds.dims()
  return values.make(pick({ "dim", "dim?", "bool", "dim[]", { in_dims = "dim[]", out_dims = "dim" } }))
end

local READ = { device = "device", filter = "fn", metadata = "bool" }
local CLOSE = { rtol = "float", atol = "float" }
local CHECK = { dtype = "dtype", gradients = "bool", wrap = "fn", unwrap = "fn" }
local ADAM = { "parameters", { lr = "float", betas = { "float", "float" }, eps = "float" }, gives = "optimizer" }
local CHANCES = { "Tensor", gives = "distribution", or_else = { { logits = "Tensor" }, gives = "distribution" } }
local PARTS = { model = "module", optimizer = "optimizer", stream = "generator" }
local DESCRIPTION = { shape = "shape", dtype = "dtype", device = "device" }

local signatures = {
  mode = { "mode_definition", gives = "mode" },
  wrapper = { "wrapper_definition", gives = "wrapper" },
  key = { "key_name" },
  with = { "key", "fn", "Tensor", "Tensor?" },
  without = { "key", "fn", "Tensor" },
  map = { "tree", "fn", or_else = { "fn", "tree", "tree?" } },
  flatten = { or_else = { "tree" } },
  op = { "op_name", gives = "op" },
  explain = { "op_name", "Tensor", "Tensor|Scalar?" },
  scope = { "fn", "Tensor" },
  unscoped = { "fn", "Tensor" },
  no_grad = { "fn", "Tensor" },
  configure = { { threads = "int", max_bytes = "int", gc = "str", entry = "str", deterministic = "bool" } },
  seed = { "int" },
  raise = { "format", "Any?" },
  generator = { "int", gives = "generator" },
  meter = { gives = "meter" },
  reload = { "key", "path", { read = "reader", check = "fn", options = "Any" } },
  save = { "path", "savable", { metadata = { a = "str" }, compress = "bool" } },
  load = { "path", READ, gives = "state" },
  decode = { "bytes", READ, gives = "state" },
  to_dlpack = { "Tensor", { versioned = "bool" } },
  from_dlpack = { "Any", { versioned = "bool" } },
  from_pointer = { "array", "shape", { dtype = "dtype", byte_strides = "stride[]", owner = "Any" } },
  load_library = { "path" },
  sandbox = { gives = "sandbox" },
  give = { "tree" },
  take = { "tree" },

  library = { "namespace", { fragment = "bool" }, gives = "library" },
  def = { "schema", { tags = { pointwise = "bool", reduction = "bool", view = "bool" } }, gives = "registration" },
  impl = { "own_op", "key_name", "fn", gives = "registration", or_else = { "own_op", "fn", gives = "registration" } },
  rule = { "own_op", "transform", "fn", gives = "registration" },
  derivative = { "own_op", "rules", gives = "registration" },

  update = { "wrapper_definition" },
  include = { "bool" },
  exclude = { "bool" },
  wrap = { "tree", { names = "str[]", other = "tree" } },
  new = { DESCRIPTION, { other = "tree" } },
  from = { "Tensor[]", or_else = { "Tensor", "Tensor?" } },
  polar = { "Tensor", "Tensor" },
  convert = { "module", { bits = "int", filter = "fn" } },
  from_packed = { "Tensor", "int[]" },
  from_padded = { "Tensor", "int[]" },
  rules_of = { "op" },
  record_sources = { "mode" },
  watch_gradients = { "fn" },
  check_options = { "str", { ms = "float" }, { ms = "str" } },
  format_table = { "str", "str[][]" },
  format_amount = { "float", "str[]" },
  format_shape = { "Tensor" },
  format_bytes = { "float" },
  format_text = { "str" },
  add_methods = { "mode", { report = "fn" } },
  under_wrappers = { "handler", "mode_definition", gives = "mode" },

  held = { "Tensor", "str?" },
  holding = { "Tensor", { inner = "Tensor", other = "tree" }, "shape?" },
  format_module = { "str?" },

  compile = { "fn", gives = "function" },
  compile_stats = { "function" },
  grad = { "fn", gives = "function" },
  value_and_grad = { "fn", gives = "function" },
  vmap = { "fn", "dims?", "dims?", gives = "function" },
  jvp = { "fn", "tree", "tree" },
  vjp = { "fn", "tree" },
  jacrev = { "fn", gives = "function" },
  jacfwd = { "fn", gives = "function" },
  hessian = { "fn", gives = "function" },
  checkpoint = { "fn", "tree", "tree?" },
  scan = { "fn", "tree", "tree", or_else = { "scan_step", "leaf", "rows" } },
  named = { "str[]?", "str[]?", gives = "graph" },
  save_loops = { "path" },
  dynamic = { "Tensor", "str[]" },
  trace = { "fn", "tree", "tree?", gives = "graph" },
  rewrite = { "rewrite_rule", gives = "graph" },
  optimize = { gives = "graph" },
  run = { "Tensor[]" },
  graph = { "Tensor?", gives = "graph" },
  node = { "call", "value_of" },
  snapshot = { "Tensor", gives = "value" },
  of = { "value[]", gives = "graph" },
  recorder = { gives = "mode" },
  has_parts = { "call" },

  backward = { "Tensor?", { retain_graph = "bool" } },
  register_hook = { "fn", gives = "handle" },
  register_forward_hook = { "fn", gives = "handle" },
  register_forward_pre_hook = { "fn", gives = "handle" },
  apply = { "fn" },
  requires_grad_ = { "bool?" },
  size = { "dim" },
  shares_storage = { "Tensor" },
  get = { "int", "int?" },
  set = { "int", "int", "float?" },
  rename = { "str[]?" },
  refine_names = { "str[]" },
  align_to = { "str[]" },
  unflatten = { "dim", { { "str", "int" }, { "str", "int" } }, or_else = { "structure", "Tensor[]" } },
  to_padded = { "float?", "int[]?" },
  manual_seed = { "int" },
  arg = { "argument" },
  error = { "format", "Any?" },

  Sequential = { "module", "module?", gives = "module" },
  ModuleList = { "module[]", gives = "module" },
  ModuleDict = { { a = "module", b = "module" }, gives = "module" },
  TransformerEncoder = { "module", "int", "module?", gives = "module" },
  TransformerDecoder = { "module", "int", "module?", gives = "module" },
  append = { "module" },
  extend = { "str", gives = "function" },
  to = { "dtype", or_else = { "device" } },
  state_dict = { gives = "state" },
  load_state_dict = { "state", { strict = "bool", assign = "bool" } },
  functional_call = { "module", "state", "Tensor" },
  isinstance = { "module", "function" },
  SGD = { "parameters", { lr = "float", momentum = "float", nesterov = "bool" }, gives = "optimizer" },
  Adam = ADAM,
  AdamW = ADAM,
  RMSprop = { "parameters", { lr = "float", momentum = "float", centered = "bool" }, gives = "optimizer" },
  StepLR = { "optimizer", "int", "float?", gives = "scheduler" },
  LinearLR = { "optimizer", "float?", "float?", "int?", gives = "scheduler" },
  CosineAnnealingLR = { "optimizer", "int", "float?", gives = "scheduler" },
  LambdaLR = { "optimizer", "rate", gives = "scheduler" },
  SequentialLR = { "optimizer", { "scheduler", "scheduler" }, { "int" }, gives = "scheduler" },
  add_param_group = { { params = "parameters", lr = "float" } },
  clip_grad_norm_ = { "parameters", "float", { norm_type = "float" } },
  clip_grad_value_ = { "parameters", "float" },

  Normal = { "Tensor|Scalar", "Tensor|Scalar", { validate_args = "bool" }, gives = "distribution" },
  Uniform = { "Tensor|Scalar", "Tensor|Scalar", { validate_args = "bool" }, gives = "distribution" },
  Bernoulli = CHANCES,
  Categorical = CHANCES,
  sample = { "shape?", { generator = "Generator" } },
  rsample = { "shape?", { generator = "Generator" } },
  log_prob = { "Tensor|Scalar" },
  kl_divergence = { "distribution", "distribution" },
  batches = { "tree", "int", { shuffle = "bool", drop_last = "bool", dim = "dim" }, gives = "function" },
  stft = { "Tensor", "int", "int?", { window = "Tensor", center = "bool", onesided = "bool" } },
  calculate_gain = { "str", "float?" },
  register = { "str", "fn" },

  get_device_name = { "any_device?" },
  synchronize = { "any_device?" },
  memory = { "any_device?" },
  record_event = { "any_device?" },
  all_reduce = { "Tensor", "str?" },
  broadcast = { "Tensor", "int?" },
  all_gather = { "Tensor" },
  send = { "Tensor", "int" },
  recv = { "Tensor", "int" },
  shard = { "Tensor", "dim?" },
  broadcast_module = { "module" },
  average_gradients = { "parameters", { weight = "float", bucket_bytes = "int" } },
  save_checkpoint = { "checkpoint", PARTS, "int" },
  load_checkpoint = { "checkpoint", PARTS },

  assert_close = { "tree", "tree", CLOSE },
  gradcheck = { "fn", { "leaf", "tree?" }, { eps = "float", check_forward_ad = "bool" } },
  check_wrapper = { "wrapper", CHECK },
  check_mode = { "mode", CHECK },

  -- What calls.lua makes of Lua's syntax.
  __call = { "tree", "tree?" },
  __index = { "int" },
  __newindex = { "int", "Any", or_else = { "field", "tree" } },
}

kinds.any_device = one_of("cpu meta cuda:999 cuda:-1 cuda: gpu")
kinds.checkpoint = one_of("a.safetensors")
kinds.format = one_of("text %s %d %q%q 100%")
kinds.argument = one_of("x a b dim shape")
kinds.field = one_of("grad grad inner names lr weight bias head ms training")

function kinds.rate()
  return function() return values.make("float") end
end

for owner, signature in pairs({
  [moth.nn.init] = { "Tensor", "float?", "float?" },
  [moth.linalg] = { "Tensor", or_else = { "Tensor", "Tensor" } },
  [moth.fft] = { "Tensor", "int?", "dim?", or_else = { "Tensor", "int[]?", "dim[]?", or_else = { "int", "float?" } } },
}) do
  for _, name in ipairs(round.sorted_keys(owner)) do
    signatures[name] = signatures[name] or signature
  end
end

for _, name in ipairs(round.sorted_keys(moth.nn)) do
  local is_class = type(moth.nn[name]) == "table"
  local fixed = { "int", "int", "int?", { dtype = "dtype", device = "device" }, gives = "module" }
  fixed.or_else = { "int?", gives = "module", or_else = { "int", "int", gives = "module" } }
  signatures[name] = signatures[name] or is_class and fixed or nil
end

for name, options in pairs({
  autocast = { dtype = "dtype" },
  budget = { ms = "float" },
  diverge = { tolerance = "float" },
  flops = { by_module = "bool" },
  log = { write = "fn" },
  memory = { by_module = "bool" },
  nan = {},
  profile = { by_line = "bool", by_module = "bool", trace = "path", max_events = "int" },
  stats = {},
  trace = {},
}) do
  signatures["modes." .. name] = { options, gives = "mode" }
end

return signatures
