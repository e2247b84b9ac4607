--- Each built-in op has a rule for each transform, or a tag that gives it one, or says in `lacks` that it has none.
local helpers = require("spec.support.helpers")
local moth = require("moth")
local ops = require("moth.internal.ops")
local vmap_default = require("moth.wrappers.batched.rules").default

local function has_tag(op, names)
  for name in names:gmatch("%S+") do
    if op.tags[name] then return true end
  end
end

local function has_rule(op, transform) return op:rule(transform) ~= nil end

--- For each transform, whether it can do the right thing for an op that has tensor arguments.
local IS_COVERED = {
  vjp = function(op)
    return has_rule(op.functional and ops.by_id[op.functional] or op, "vjp")
      or has_tag(op, "composite discrete")
      or op.returns[1].kind ~= "Tensor"
  end,
  vmap = function(op) return has_rule(op, "vmap") or vmap_default(op) or op.tags.composite end,
  named = function(op) return has_rule(op, "named") or has_tag(op, "pointwise reduction along_dim") end,
  nested = function(op) return has_rule(op, "nested") or has_tag(op, "pointwise reduction along_dim") end,
  neutral = function(op)
    return has_rule(op, "neutral") or has_rule(op, "nested") or not has_tag(op, "reduction along_dim")
  end,
  flops = function(op)
    local is_cheap = has_tag(moth.op(op.name), "pointwise reduction along_dim view factory random data_dependent")
    return is_cheap or has_rule(op, "flops")
  end,
  autocast = function(op)
    op = moth.op(op.name) -- the default overload decides
    return has_tag(op, "autocast_low autocast_float32 autocast_widest")
      or has_tag(op, "pointwise view factory random discrete data_dependent")
  end,
}

local function builtins()
  local list = {}
  for _, name in ipairs(moth.list_ops()) do
    for _, op in ipairs(ops.matching(name)) do
      list[#list + 1] = op.is_builtin and op or nil
    end
  end
  return list
end

describe("each built-in op", function()
  for transform, is_covered in pairs(IS_COVERED) do
    it(("has a rule for %s, or says that it lacks one"):format(transform), function()
      local silent, outdated = {}, {}
      for _, op in ipairs(builtins()) do
        local says_so = (op:rule("lacks") or ""):find("%f[%a]" .. transform .. "%f[%A]")
        local covered = not op.tensor_args[1] or is_covered(op)
        silent[#silent + 1] = not (covered or says_so) and op.full_name or nil
        outdated[#outdated + 1] = covered and says_so and op.overload == "" and op.full_name or nil
      end
      assert.same({ silent = {}, outdated = {} }, { silent = silent, outdated = outdated })
    end)
  end

  it("that draws numbers without a tensor has a rule for vmap", function()
    for _, op in ipairs(builtins()) do
      assert(not op.tags.random or IS_COVERED.vmap(op), op.full_name)
    end
  end)

  it("has only fields that something reads", function()
    local known = " schema tags composite vjp add_vjp reads_shapes vmap named nested neutral flops sandbox lacks "
    for _, op in ipairs(builtins()) do
      op:rule("lacks")
      for field in pairs(op.entry) do
        assert(known:find(" " .. field .. " ", 1, true), op.full_name .. " has the field " .. field)
      end
    end
  end)

  it("is kept from a mod if it may show old memory or has side effects, unless its entry names an op for it", function()
    local core = moth.library("core", { fragment = true })
    finally(function() core:close() end)
    for _, tag in ipairs({ "uninitialized", "side_effects", "pointwise" }) do
      core:def(tag .. "_op(Tensor x) -> Tensor", { tags = { [tag] = true } })
    end
    local view = moth.sandbox().moth
    assert.same(
      { "nil", "nil", "function" },
      { type(view.uninitialized_op), type(view.side_effects_op), type(view.pointwise_op) }
    )
    assert.same({ "nil", "function" }, { type(view.resize_), type(view.assert_all) })
  end)
end)

describe("a family", function()
  it("loads when one of its composites or rules is first needed, and loads no transform", function()
    local code = [[
      local moth = require("moth")
      local function loaded()
        local names = {}
        for name in pairs(package.loaded) do
          names[#names + 1] = name:match("^moth%.builtins%.(%w+)$") or name:match("^moth%.wrappers%.([bn]%w+)")
        end
        table.sort(names)
        print(table.concat(names, " "))
      end
      local x = (moth.ones({ 2 }) + 1):cumsum(1)
      loaded()
      x:logsumexp()
      loaded()
      x:requires_grad_():cumsum(1)
      loaded()]]
    assert.equal("\nreduce\norder reduce\n", (helpers.launch({ "-e", code })))
  end)
end)
