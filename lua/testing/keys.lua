--- Runs the samples of every op under a script's mode or wrapper, and on plain tensors, and compares.
local close = require("moth.testing.close")
local entries = require("moth.internal.entries")
local errors = require("moth.internal.errors")
local handlers_of = require("moth.internal.handler_tables").of
local moth = require("moth")

jit.off(true, true)

local keys = {}

---@class moth.testing.Options
---@field ops string[]? by default all that are built in
---@field dtype string? by default float32, or another for an op that does not take it
---@field rtol number?
---@field atol number?
---@field gradients boolean? true by default

---@class moth.testing.WrapperOptions: moth.testing.Options
---@field wrap (fun(t: moth.Tensor): moth.Tensor?)? nil leaves a tensor plain
---@field unwrap (fun(t: moth.Tensor): moth.Tensor)? for a wrapper whose tensors have no `totable`, nor an `inner`

--- Each list has the names of ops, sorted.
---@class moth.testing.Report
---@field name string of the key
---@field agree string[] on all their samples
---@field unsupported string[] some sample raised an error
---@field wrong string[] some sample gave another result or gradient, or hit a bug in the script
---@field skipped string[] no sample applied
---@field reasons table<string, string> for an op that is unsupported or wrong: the first such sample, and what happened
local Report = {}

---@return string
function Report:__tostring()
  local totals = "%s: %d ops agree, %d are unsupported, %d are wrong, %d were skipped"
  local lines = { totals:format(self.name, #self.agree, #self.unsupported, #self.wrong, #self.skipped) }
  lines[2] = self.unsupported[1] and "unsupported: " .. table.concat(self.unsupported, " ")
  for _, name in ipairs(self.wrong) do
    lines[#lines + 1] = "wrong: " .. self.reasons[name]
  end
  return table.concat(lines, "\n")
end

--- The mode or wrapper under test, and how a case's calls reach it.
---@class moth.testing.Subject
---@field key moth.Key
---@field options moth.testing.WrapperOptions
---@field is_included boolean? for every call, and not only those without tensors
---@field wrap function? unless it is a mode
---@field was_reached boolean? by a sample of the op at hand

--- Loose enough for a composite in place of a fused kernel.
local TOLERANCES = { float16 = 2e-2, bfloat16 = 1e-1, float32 = 1e-4, float64 = 1e-9 }

--- Parts of the errors that Lua or the dispatcher raises for a bug in a script. No script raises these on purpose.
local BUG_MESSAGES = {
  ": attempt to ",
  ": bad argument #",
  "stack overflow",
  "but the schema says",
  "are nested",
  "unwrap it first",
  "check_wrapper: ",
}

---@param t moth.Tensor
---@return { dtype: string, shape: string, values: any }
local function described(t)
  return { dtype = t:dtype(), shape = "{" .. table.concat(t:shape(), ", ") .. "}", values = t:totable() }
end

--- The tensor to read for `t`.
---@param t moth.Tensor
---@param subject moth.testing.Subject
---@return moth.Tensor
local function readable(t, subject)
  if not (subject.wrap and subject.key:is(t)) then return t end
  if subject.options.unwrap then return subject.options.unwrap(t) end
  return not pcall(t.totable, t) and t.inner or t
end

--- The plain tensor through which the gradient of `t` flows. Raises if there is none.
---@param t moth.Tensor
---@param subject moth.testing.Subject
---@return moth.Tensor
local function differentiable(t, subject)
  t = readable(t, subject)
  if not (subject.wrap and subject.key:is(t)) then return t end
  local is_same = t.inner and t.inner:requires_grad() == t:requires_grad()
  if is_same and not close.difference(described(t), described(t.inner), { equal_nan = true }) then return t.inner end
  return errors.raise("its inner tensor is not its value")
end

--- Runs a case on the tensors that `prepare` makes, and gives its results and then its arguments, as `finish` makes
--- them. The key gets no other op, so that one which it has wrong is not blamed on the rest.
---@param case moth.testing.Case
---@param tensors moth.Tensor[]
---@param finish fun(t: moth.Tensor): any
---@param subject moth.testing.Subject? nil for plain tensors
---@param prepare (fun(tensors: moth.Tensor[]): moth.Tensor[])?
---@return { results: any[], arguments: any[] }
local function run_case(case, tensors, finish, subject, prepare)
  if not (subject and prepare) then return moth.map({ results = case:run(tensors), arguments = tensors }, finish) end
  local function run()
    local prepared = moth.without(subject.key, prepare, tensors)
    local outcome = { results = case:run(prepared), arguments = prepared }
    return moth.without(subject.key, moth.map, outcome, finish)
  end
  if tensors[1] and not subject.is_included then return run() end
  subject.was_reached = true
  return moth.with(subject.key, run)
end

---@param case moth.testing.Case
---@param subject moth.testing.Subject?
---@param prepare function?
---@return table<string, any>
local function values_of(case, subject, prepare)
  local function read(t) return described(subject and readable(t, subject) or t) end
  return run_case(case, case:tensors(), read, subject, prepare)
end

--- The gradients of one number that depends on all the results; none if there is no such number.
---@param case moth.testing.Case
---@param subject moth.testing.Subject?
---@param prepare function?
---@return table<string, any>
local function gradients_of(case, subject, prepare)
  local leaves, found = case:tensors(), {}
  local variables = case:variables(leaves)
  for _, i in ipairs(variables) do
    leaves[i]:requires_grad_()
  end
  local function open(t) return subject and differentiable(t, subject) or t end
  local loss = case:weigh(run_case(case, moth.map(leaves, moth.clone), open, subject, prepare).results)
  if loss and loss:requires_grad() then loss:backward() end
  for _, i in ipairs(variables) do
    found[i] = described(leaves[i].grad or leaves[i]:zeros_like())
  end
  return { gradients = found }
end

--- Says how an outcome differs from the plain one. A script may draw other random numbers.
---@param case moth.testing.Case
---@param got table<string, any>
---@param expected table<string, any>
---@param options moth.testing.Options
---@return string?
local function difference(case, got, expected, options)
  local loosest = TOLERANCES[case.dtype] or 0
  for part, arrays in entries(expected) do
    for i, array in entries(arrays) do
      loosest = math.max(loosest, TOLERANCES[array.dtype] or 0)
      if case.group.values and got[part][i] then got[part][i].values = array.values end
    end
  end
  local within = { rtol = options.rtol or loosest, atol = options.atol or loosest, equal_nan = true }
  return close.difference(got, expected, within)
end

--- The ways to hand a case's tensors to a key: for a wrapper, all of them wrapped, and then each alone.
---@param case moth.testing.Case
---@param subject moth.testing.Subject
---@return (fun(tensors: moth.Tensor[]): moth.Tensor[])[]
local function preparations(case, subject)
  local list = {}
  for slot = 0, subject.wrap and case.inputs[2] and #case.inputs or 0 do
    list[slot + 1] = function(tensors)
      local prepared = {}
      for i, t in ipairs(tensors) do
        prepared[i] = subject.wrap and (slot == 0 or slot == i) and subject.wrap(t) or t
        subject.was_reached = subject.was_reached or prepared[i] ~= t
      end
      return prepared
    end
  end
  return list
end

--- Gives "wrong" or "unsupported", and why; or nil if the case agrees. A gradient that is refused counts as neither.
---@param case moth.testing.Case
---@param subject moth.testing.Subject
---@return string?
---@return string?
local function judge(case, subject)
  local function verdict(expected, ok, got)
    if ok then
      local err = difference(case, got, expected, subject.options)
      return err and "wrong", err
    end
    for _, sign in ipairs(BUG_MESSAGES) do
      if tostring(got):find(sign, 1, true) then return "wrong", tostring(got) end
    end
    return "unsupported", tostring(got)
  end
  local is_smooth = subject.options.gradients ~= false
    and not (case.is_rough or case.group.gradient or case.group.values)
  local values, gradients, refusal = values_of(case), is_smooth and gradients_of(case), nil
  for _, prepare in ipairs(preparations(case, subject)) do
    local kind, reason = verdict(values, pcall(values_of, case, subject, prepare))
    refusal = refusal or reason
    if not kind and gradients then
      kind, reason = verdict(gradients, pcall(gradients_of, case, subject, prepare))
    end
    if kind == "wrong" then return kind, reason end
  end
  return refusal and "unsupported", refusal
end

---@param subject moth.testing.Subject
---@param names string[]
---@return moth.testing.Report
local function survey(subject, names)
  local cases = require("moth.testing.cases")
  local report = { name = subject.key.name, agree = {}, unsupported = {}, wrong = {}, skipped = {}, reasons = {} }
  for _, name in ipairs(names) do
    local list = cases.of(name, subject.options.dtype or 1, subject.options.dtype or 1)
    local worst = "agree"
    subject.was_reached = false
    for _, case in ipairs(list) do
      local kind, reason = judge(case, subject)
      if kind and kind ~= worst then
        worst, report.reasons[name] = kind, ("%s in %s: %s"):format(case.call, case.dtype, reason)
      end
      if worst == "wrong" then break end
    end
    table.insert(report[worst == "agree" and not subject.was_reached and "skipped" or worst] --[[@as table]], name)
  end
  return setmetatable(report, Report)
end

--- Checks the options, and surveys with autograd on. The samples reseed the default generator, so that is put back.
---@param caller string
---@param subject moth.testing.Subject
---@return moth.testing.Report
local function run(caller, subject)
  local options, names = subject.options, {}
  close.check_tolerance(caller, options)
  local is_dtype = not options.dtype or pcall(moth.empty, {}, { dtype = options.dtype })
  errors.check(is_dtype, caller, "dtype", "a dtype", options.dtype)
  for i, name in ipairs(options.ops or require("moth.testing.cases").ops()) do
    local is_builtin = type(name) == "string" and moth.ops.core[name]
    errors.check(is_builtin, caller, "each of ops", "the name of a built-in op", name)
    names[i] = name
  end
  table.sort(names)
  local state = moth.default_generator:get_state()
  local ok, report = pcall(moth.with, require("moth.wrappers.autograd"), survey, subject, names)
  moth.default_generator:set_state(state)
  if not ok then error(report, 0) end
  return report
end

local MODE_OPTIONS = { ops = "table", dtype = "string", rtol = "number", atol = "number", gradients = "boolean" }
local WRAPPER_OPTIONS = { wrap = "function", unwrap = "function" }
for name, kind in entries(MODE_OPTIONS) do
  WRAPPER_OPTIONS[name] = kind
end

--- Reports which ops give under a mode what they give without it.
---@param mode moth.Mode|fun(): moth.Mode
---@param options moth.testing.Options?
---@return moth.testing.Report
function keys.check_mode(mode, options)
  if type(mode) == "function" then mode = mode() end
  local handlers = handlers_of(mode)
  errors.check(handlers and handlers.kind == "mode", "check_mode", "the first argument", "a mode", mode)
  options = errors.options("check_mode", options, MODE_OPTIONS)
  return run("check_mode", { key = mode, options = options, is_included = true })
end

--- Reports which ops give on a wrapper's tensors what they give on plain ones.
---@param wrapper moth.Wrapper
---@param options moth.testing.WrapperOptions?
---@return moth.testing.Report
function keys.check_wrapper(wrapper, options)
  local kind = handlers_of(wrapper) and getmetatable(wrapper).kind
  errors.check(kind == "wrapper" or kind == "level", "check_wrapper", "the first argument", "a wrapper", wrapper)
  options = errors.options("check_wrapper", options, WRAPPER_OPTIONS)
  local function wrap(t)
    if not options.wrap then return wrapper:wrap(t) end
    local wrapped = options.wrap(t)
    errors.check(not wrapped or moth.is_tensor(wrapped), "check_wrapper", "the result of wrap", "a tensor", wrapped)
    return wrapped
  end
  return run("check_wrapper", { key = wrapper, options = options, wrap = wrap, is_included = kind == "level" })
end

return keys
