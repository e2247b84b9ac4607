--- Moth: tensors, ops, and scripts that intercept them. Each op is also a function here, such as `moth.add`.
require("moth.internal.finalizers") -- before any native object is made
local blocks = require("moth.internal.blocks")
local call = require("moth.internal.call")
local errors = require("moth.internal.errors")
local generator = require("moth.internal.generator")
local native = require("moth.internal.native")
local keys = require("moth.internal.keys")
local handler_tables = require("moth.internal.handler_tables")
local library = require("moth.internal.library")
local memory = require("moth.internal.memory")
local ops = require("moth.internal.ops")
local scope = require("moth.internal.scope")
local tensor = require("moth.internal.tensor")

---@class moth
---@field cuda moth.cuda
---@field fft moth.fft
---@field linalg table<string, function>
---@field stft fun(x: moth.Tensor, n_fft: integer|table, ...: any): moth.Tensor
---@field nn moth.nn
---@field optim moth.optim
---@field compile fun(fn: function|table): function
---@field compile_stats fun(fn: function): moth.CompileStats
---@field save_loops fun(path: string)
---@field wait_for_loops fun(): integer, integer
---@field trace fun(fn: function|table, ...: any): moth.Graph
---@field dynamic fun(example: moth.Tensor, names: table<integer, string>): moth.Dynamic
---@field scan fun(fn: function|table, carry: any, xs: any): any, any
---@field graph moth.graph
---@field tree moth.tree
---@field grad fun(fn: function): function
---@field value_and_grad fun(fn: function): function
---@field jvp fun(fn: function, primals: any, tangents: any): any, any, ...
---@field vjp fun(fn: function, x: any, ...: any): any, (fun(gradient: any): any), ...
---@field jacrev fun(fn: function): function
---@field jacfwd fun(fn: function): function
---@field hessian fun(fn: function): function
---@field checkpoint fun(fn: function|table, ...: any): ...
---@field vmap fun(fn: function, in_dims: moth.Dims?, out_dims: moth.Dims?): function
---@field data moth.data
---@field distributed moth.distributed
---@field distributions moth.distributions
---@field reload function
---@field meter fun(): moth.Meter
---@field sandbox fun(): moth.Sandbox
---@field testing moth.testing
local moth = {
  version = native.version,
  is_tensor = tensor.is_tensor,
  from_pointer = require("moth.internal.host").from_pointer,

  default_generator = generator.default,
  seed = generator.seed,
  generator = generator.new,

  mode = keys.mode,
  wrapper = keys.wrapper,
  key = keys.find,
  fallthrough = handler_tables.fallthrough,
  with = blocks.with,
  without = blocks.without,
  map = call.map,
  raise = errors.raise_above,

  library = library.open,
  ops = library.namespaces,
  op = function(name) return ops.find("op", name) end,
  list_ops = ops.list,

  scope = scope.scope,
  unscoped = scope.unscoped,
  memory = memory.report,
  configure = memory.configure,
  clock = native.clock,
  prepare_luajit = require("moth.internal.vm"),
}

--- Each of these modules returns the value of its field, or, if its name is another, a table that has the field.
local LOADED_ON_USE = {
  checkpoint = "moth.wrappers.autograd.checkpoint",
  compile = "moth.graph.compile",
  compile_stats = "moth.graph.compile",
  cuda = "moth.cuda",
  save_loops = "moth.graph.loops",
  wait_for_loops = "moth.graph.loops",
  data = "moth.data",
  distributed = "moth.distributed",
  distributions = "moth.distributions",
  dynamic = "moth.graph.dynamic",
  fft = "moth.fft",
  grad = "moth.wrappers.autograd.reverse",
  graph = "moth.graph",
  hessian = "moth.wrappers.autograd.jacobians",
  jacfwd = "moth.wrappers.autograd.jacobians",
  jacrev = "moth.wrappers.autograd.jacobians",
  jvp = "moth.wrappers.autograd.jvp",
  linalg = "moth.linalg",
  meter = "moth.internal.meter",
  nn = "moth.nn",
  optim = "moth.optim",
  reload = "moth.reload",
  sandbox = "moth.sandbox",
  scan = "moth.graph.scan",
  stft = "moth.fft.stft",
  testing = "moth.testing",
  trace = "moth.graph.trace",
  tree = "moth.tree",
  value_and_grad = "moth.wrappers.autograd.reverse",
  vjp = "moth.wrappers.autograd.reverse",
  vmap = "moth.wrappers.batched.vmap",
}
setmetatable(moth, {
  loaded_on_use = LOADED_ON_USE, -- for the prompt to complete
  __index = function(_, name)
    if not LOADED_ON_USE[name] then return library.namespaces.core[name] end
    local module = require(LOADED_ON_USE[name])
    moth[name] = LOADED_ON_USE[name] ~= "moth." .. name and type(module) == "table" and rawget(module, name) or module
    return moth[name]
  end,
})

-- The scripts below are written against the module, as a user's are.
package.loaded.moth = moth
require("moth.builtins.support.primitives")
if package.preload["moth.builtins"] then require("moth.builtins") end
library.publish_builtins(moth)
if native.left_out_modules then require("moth.internal.left_out") end
require("moth.internal.sugar")
local autograd = require("moth.wrappers.autograd")

--- Lists the keys that a call would reach if each forwarded it, the highest first.
---@param name string
---@return moth.Explanation[]
function moth.explain(name, ...) return require("moth.internal.explain").explain(name, ...) end

--- Loads a native library, unless that has been done. What it adds serves every Lua state.
---@param path string
function moth.load_library(path)
  errors.check(type(path) == "string" and not path:find("%z"), "load_library", "the path", "a string", path)
  native.load_library(path)
end

--- Reads a file of tensors, a model or a graph. Its content tells its format.
---@param path string
---@param options table?
---@return any
---@return table<string, string>? metadata
function moth.load(path, options) return require("moth.io").load(path, options) end

--- Reads a file as `load` does, from a string of its bytes.
---@param bytes string
---@param options table?
---@return any
---@return table<string, string>? metadata
function moth.decode(bytes, options) return require("moth.io").decode(bytes, options) end

--- Writes tensors or a graph, in the format that its extension names.
---@param path string
---@param tensors moth.Tensor|table<string, moth.Tensor>
---@param options table?
function moth.save(path, tensors, options) require("moth.io").save(path, tensors, options) end

--- Shares a tensor's elements as a `DLManagedTensor *`, or a `DLManagedTensorVersioned *`. The consumer deletes it.
---@param t moth.Tensor
---@param options { versioned: boolean? }?
---@return ffi.cdata*
function moth.to_dlpack(t, options) return (require("moth.internal.dlpack").to(t, options)) end

--- Makes a tensor from a DLPack pointer, and takes ownership of that pointer.
---@param pointer ffi.cdata*|lightuserdata
---@param options { versioned: boolean? }?
---@return moth.Tensor
function moth.from_dlpack(pointer, options) return (require("moth.internal.dlpack").from(pointer, options)) end

--- Calls `fn` without recording gradients, and returns its results.
---@param fn function|table
---@return any ...
function moth.no_grad(fn, ...)
  errors.check(errors.is_callable(fn), "no_grad", "the first argument", "a function", fn)
  return blocks.without(autograd, fn, ...)
end

--- Collects garbage, and gives the memory that is cached back to the system.
function moth.empty_cache() native.empty_cache() end

--- Whether an op on a tensor that requires grad would be recorded here: false under `no_grad`.
---@return boolean
function moth.is_grad_enabled() return native.is_grad_enabled() end

--- C calls this when a native library has changed. One may have been loaded already, so catch up once now.
function native.on_change() require("moth.internal.plugins")() end
native.catch_up()

return moth
