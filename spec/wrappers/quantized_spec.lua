local helpers = require("spec.support.helpers")
local moth = require("moth")
local quantized = require("moth.wrappers.quantized")

local nn = moth.nn

local function same(wanted, got) moth.testing.assert_close(got, wanted, { rtol = 0, atol = 0 }) end

local function near(wanted, got) moth.testing.assert_close(got, wanted, { rtol = 1e-4, atol = 1e-4 }) end

local function relative_error(q, weight) return ((q - weight):square():sum() / weight:square():sum()):sqrt():item() end

local function raises(text, fn, ...)
  local args = { ... }
  helpers.raises(function() fn(unpack(args)) end, text)
end

local Tied = nn.Module:extend("Tied")

function Tied:init(device)
  local place = { device = device }
  self.embed = nn.Embedding(11, 40, place)
  self.body = nn.Sequential(nn.Linear(40, 70, place), nn.LayerNorm(70, place), nn.Linear(70, 40, place))
  self.head = nn.Linear(40, 11, { bias = false, device = device })
  self.head.weight = self.embed.weight
end

function Tied:forward(ids) return self.head(self.body(self.embed(ids))) end

local function bits_of(t) return quantized:is(t) and (t.blocks:size(-1) - 2) / 4 or nil end

describe("a quantized tensor", function()
  local weight, x

  before_each(function()
    moth.seed(1)
    weight, x = moth.randn({ 50, 70 }), moth.randn({ 3, 70 })
  end)

  it("has its weight's shape and dtype, in 8.5 or 4.5 bits for each element", function()
    local q = quantized:from(weight:to("bfloat16"))
    assert.same({ { 50, 70 }, "bfloat16", { 50, 3, 34 } }, { q:shape(), q:dtype(), q.blocks:shape() })
    assert.same({ 50, 3, 18 }, quantized:from(weight, { bits = 4 }).blocks:shape())
  end)

  it("is near its weight at any magnitude, and keeps zeros", function()
    for _, size in ipairs({ 1e-30, 1e-6, 1, 1e30 }) do
      local scaled = weight:to("float64") * size
      assert.is_true(relative_error(quantized:from(scaled), scaled) < 0.006)
      assert.is_true(relative_error(quantized:from(scaled, { bits = 4 }), scaled) < 0.075) -- even steps give 0.085
    end
    weight[2], weight[{ 3, 5 }] = 0, 0
    for _, bits in ipairs({ 8, 4 }) do
      assert.equal(0, (quantized:from(weight, { bits = bits }) * weight:eq(0)):abs():sum():item())
    end
  end)

  it("keeps the largest numbers of a dtype finite", function()
    for dtype, largest in pairs({ float16 = 65504, bfloat16 = 3.38e38, float32 = 3.4e38 }) do
      local huge = (weight:clamp(-1, 1) * largest):to(dtype)
      assert.is_true(relative_error(quantized:from(huge):to("float64"), huge:to("float64")) < 0.01)
      assert.is_true(quantized:from(huge, { bits = 4 }):isfinite():all():item())
    end
  end)

  for _, bits in ipairs({ 8, 4 }) do
    it("of " .. bits .. " bits multiplies and looks up as its dequantised copy", function()
      local q, bias, ids =
        quantized:from(weight, { bits = bits }), moth.randn({ 50 }), moth.tensor({ { 50, 2 } }):to("int64")
      local copy = q:clone()
      near(x:linear(copy, bias), x:linear(q, bias))
      near(x[1]:linear(copy), x[1]:linear(q))
      near(x:matmul(copy:t()), x:matmul(q:t()))
      same(moth.embedding(ids, copy), moth.embedding(ids, q))
    end)

    it("of " .. bits .. " bits does not hide a NaN or an infinity", function()
      weight[{ 2, 3 }], weight[{ 4, 70 }] = 0 / 0, -math.huge
      local q = quantized:from(weight, { bits = bits })
      for _, input in ipairs({ x[1], x, x:tile({ 9, 1 }) }) do
        assert.same({ { 2 }, { 4 } }, input:linear(q):view({ -1, 50 })[1]:isnan():nonzero():totable())
        input:select(-1, 69):fill_(math.huge)
        assert.is_false(input:linear(q):isfinite():any():item())
        input:select(-1, 69):fill_(1)
      end
    end)
  end

  it("refuses writes, also through a view", function()
    local q = quantized:from(weight)
    for _, target in ipairs({ q, q[1], q:t():narrow(1, 1, 2), q:reshape({ -1 }), q:contiguous(), q:detach() }) do
      raises("read-only", moth.add_, target, 1)
    end
    raises("read-only", function() q[{ 1, 1 }] = 0 end)
    same(q + 1, q:clone():add_(1))
    same(q:t() + 1, q:t():to("float64"):add_(1):to("float32"))
  end)

  it("names what is wrong", function()
    local q = quantized:from(weight)
    raises("bits must be 8 or 4, got 3", quantized.from, quantized, weight, { bits = 3 })
    raises("with a colon", quantized.from, weight)
    raises("int64", quantized.from, quantized, weight:to("int64"))
    raises("needs a weight of Nx69", moth.linear, x:narrow(2, 1, 69), q)
    raises("float64", moth.linear, x:to("float64"), q)
    raises("out of range", moth.embedding, moth.tensor({ 51 }):to("int64"), q)
    raises("do not hold rows of 97", moth.dequantize, q.blocks, 97)
    raises("needs uint8 blocks", moth.dequantize, weight, 70)
  end)

  it("stays quantized when its dtype changes, or rows are picked or joined", function()
    local q = quantized:from(weight, { bits = 4 })
    assert.same({ 4, "float16" }, { bits_of(q:to("float16")), q:to("float16"):dtype() })
    local joined = moth.cat({
      quantized:from(weight:narrow(1, 1, 9), { bits = 4 }),
      quantized:from(weight:slice(1, 10), { bits = 4 }),
    })
    same(q.blocks, joined.blocks)
    same(q.blocks, moth.cat(q:chunk(3, -2)).blocks)
    assert.equal("quantized(shape={70}, bits=4, dtype=float32)", tostring(q[7]))
    same(q:clone()[7], q[7]:clone())
    same(q:clone():narrow(2, 30, 5), q:narrow(-1, 30, 5):clone())
    same(q:clone():tile({ 1, 2 }), moth.cat({ q, q }, -1))
    same(moth.cat({ q:clone(), weight }), moth.cat({ q, weight }))
  end)

  it("gives the input its gradient, and works under the transforms", function()
    local q = quantized:from(weight, { bits = 4 })
    local function with(w)
      return function(input) return input:linear(w):tanh():sum() end
    end
    local f, g = with(q), with(q:clone())
    near(moth.grad(g)(x), moth.grad(f)(x))
    near(select(2, moth.jvp(g, x, x)), select(2, moth.jvp(f, x, x)))
    near(moth.vmap(moth.grad(g))(x), moth.vmap(moth.grad(f))(x))
    near(g(x * 2), moth.trace(f, x)(x * 2))
    local experts = quantized:from(moth.randn({ 3, 5, 70 }))
    near(moth.vmap(moth.linear)(x, experts:clone()), moth.vmap(moth.linear)(x, experts))
    local low = moth.with(require("moth.modes.autocast")(), moth.linear, x, q)
    same(x:to("bfloat16"):linear(q:to("bfloat16")), low)
  end)

  it("raises where its own gradient is wanted", function()
    local q = quantized:from(weight)
    local function loss(w) return x:linear(w):sum() end
    raises("has no gradient", moth.grad(loss), q)
    raises("has no gradient", moth.jvp, loss, q, q)
    raises("has no gradient", loss, q:requires_grad_())
    near(loss(quantized:from(weight)), moth.no_grad(loss, q))
  end)

  it("is no break in a compiled function", function()
    local model, ids = quantized:convert(Tied(), { bits = 4 }), moth.tensor({ 3, 11 }):to("int64")
    local step = moth.compile(function(input) return model(input):exp() end)
    for _ = 1, 3 do
      near(model(ids):exp(), moth.no_grad(step, ids))
    end
    assert.same({}, moth.compile_stats(step).breaks)
  end)

  it("lets LoRA train over it", function()
    local layer = quantized:convert(nn.Linear(70, 50, { bias = false }), { bits = 4 })
    local before = layer.weight.blocks:clone()
    layer.down, layer.up = nn.Parameter(moth.randn({ 3, 70 }) / 8), nn.Parameter(moth.zeros({ 70, 3 }))
    local target = layer(x + moth.randn({ 70 }))
    local function loss() return moth.mse_loss(layer(x + x:linear(layer.down):linear(layer.up)), target) end
    local optimizer, first = moth.optim.Adam(layer:parameters(), { lr = 0.03 }), loss():item()
    for _ = 1, 100 do
      loss():backward()
      optimizer:step()
      optimizer:zero_grad()
    end
    assert.is_true(loss():item() < first / 100)
    same(before, layer.weight.blocks)
  end)
end)

describe("quantized:convert", function()
  local ids = moth.tensor({ 3, 11, 1 }):to("int64"):keep()

  before_each(function() moth.seed(1) end)

  it("converts linear layers and embeddings in place, and keeps ties", function()
    local model = Tied()
    local wanted = model(ids)
    assert.equal(model, moth.scope(quantized.convert, quantized, model))
    assert.is_true(rawequal(model.head.weight, model.embed.weight))
    assert.same({ 8, 8 }, { bits_of(model.embed.weight), bits_of(model.body[1].weight), bits_of(model.body[2].weight) })
    assert.is_true(relative_error(model(ids), wanted) < 0.02)
    assert.equal("bfloat16", model:to("bfloat16")(ids):dtype())
    local copy = require("moth.nn.copy")(model)
    same(model(ids), copy(ids))
    assert.is_true(quantized:is(copy.head.weight) and rawequal(copy.head.weight, copy.embed.weight))
  end)

  it("keeps an embedding in 8 bits, unless the filter says otherwise", function()
    local model = quantized:convert(Tied(), { bits = 4, filter = function(name) return name ~= "body.2.weight" end })
    assert.same({ 8, 4 }, { bits_of(model.head.weight), bits_of(model.body[1].weight), bits_of(model.body[3].weight) })
    assert.equal(4, bits_of(quantized:convert(Tied(), { filter = function() return 4 end }).embed.weight))
    model =
      quantized:convert(Tied(), { filter = function(_, module) return not nn.isinstance(module, nn.Embedding) end })
    assert.is_nil(bits_of(model.head.weight))
  end)

  it("converts the projections of attention", function()
    local layer, x, memory = nn.TransformerDecoderLayer(40, 4, 64):eval(), moth.randn({ 3, 40 }), moth.randn({ 5, 40 })
    local wanted = layer(x, memory)
    assert.equal(8, bits_of(quantized:convert(layer).multihead_attn.in_proj_weight))
    assert.is_true(relative_error(layer(x, memory), wanted) < 0.01)
  end)

  it("changes nothing if it raises", function()
    local model = Tied()
    raises(
      "got 5",
      quantized.convert,
      quantized,
      model,
      { filter = function(name) return name ~= "body.2.weight" or 5 end }
    )
    assert.is_nil(bits_of(model.embed.weight))
    raises("no float weight", quantized.convert, quantized, nn.Conv2d(3, 3, 3))
    raises("on a module", quantized.convert, model)
  end)

  it("gives a state that loads into a converted model, or a fresh one", function()
    local model, path = quantized:convert(Tied(), { bits = 4 }), os.tmpname()
    finally(function()
      os.remove(path)
      os.remove(path .. ".safetensors")
    end)
    moth.save(path .. ".safetensors", model:state_dict())
    local state = moth.load(path .. ".safetensors")
    local converted, fresh, hollow = quantized:convert(Tied(), { bits = 4 }), Tied(), Tied("meta")
    converted:load_state_dict(state)
    quantized:load_state_dict(fresh, state)
    quantized:load_state_dict(hollow, state, { assign = true })
    for _, other in ipairs({ converted, fresh, hollow }) do
      same(model(ids), other(ids))
      assert.is_true(rawequal(other.head.weight, other.embed.weight))
    end
  end)

  -- The file has the state of a module with these two parameters, and their dequantised values.
  it("reads the first stored format, and still writes it", function()
    local state, model = moth.load("spec/io/files/quantized_1.safetensors"), nn.Module()
    local weight = moth.range(1, 80, { dtype = "float32" }):view({ 2, 40 }) % 23 - 9.5
    model.eight, model.four = nn.Parameter(weight:clone()), nn.Parameter(weight:clone())
    quantized:load_state_dict(model, state, { strict = false })
    same(state.eight_values, model.eight:clone())
    same(state.four_values, model.four:clone())
    same(state["eight.blocks"], quantized:from(weight).blocks)
    same(state["four.blocks"], quantized:from(weight, { bits = 4 }).blocks)
  end)

  it("refuses a state of another width, and leaves the model as it was", function()
    local layer = nn.Linear(33, 2)
    raises(
      "weight.like must have the shape {2, 33, 0}",
      quantized.load_state_dict,
      quantized,
      layer,
      quantized:convert(nn.Linear(40, 2)):state_dict()
    )
    assert.is_nil(bits_of(layer.weight))
    assert.equal(2, #layer:parameters())
  end)
end)
