--- Finds out what a derivative rule reads of its parameters, so that a graph need hold no more. It looks at the rule's
--- bytecode, and so never runs the rule. The answer errs on the side of `VALUES`.
local metadata = require("moth.wrappers.autograd.metadata")
local util = require("jit.util")

jit.off(true, true)

local band, rshift = bit.band, bit.rshift

local reads = {
  --- The rule never uses the parameter.
  NOTHING = 1,
  --- The rule only calls methods such as `shape` on it; see metadata.lua.
  METADATA = 2,
  VALUES = 3,
}

--- LuaJIT's kinds of operand. Those from BASE to RBASE name a register that may be read, and parameters are the first.
local NONE, DESTINATION, BASE, VARIABLE, RBASE, STRING, FUNCTION = 0, 1, 2, 3, 4, 10, 12

---@alias moth.Operands { kinds: integer[], values: integer[] } of one instruction: A, B, and C or D

---@param fn function
---@param pc integer
---@return moth.Operands?
local function operands_at(fn, pc)
  local instruction, modes = util.funcbc(fn, pc)
  if not (instruction and modes) then return nil end
  local kinds = { band(modes, 7), band(rshift(modes, 3), 15), band(rshift(modes, 7), 15) }
  local last = band(rshift(instruction, 16), kinds[2] == NONE and 0xffff or 0xff)
  return { kinds = kinds, values = { band(rshift(instruction, 8), 0xff), rshift(instruction, 24), last } }
end

--- Whether two instructions start a call such as `x:shape()`: they copy `x` as the argument, and look the method up.
---@param fn function
---@param copy moth.Operands
---@param lookup moth.Operands?
---@return boolean
local function asks_metadata(fn, copy, lookup)
  local function has_kinds(of, b, c) return of.kinds[1] == DESTINATION and of.kinds[2] == b and of.kinds[3] == c end
  if not (lookup and has_kinds(copy, NONE, VARIABLE) and has_kinds(lookup, VARIABLE, STRING)) then return false end
  local is_call = lookup.values[2] == copy.values[3] and lookup.values[1] < copy.values[1]
  return is_call and metadata.methods[util.funck(fn, -lookup.values[3] - 1)] ~= nil
end

--- Whether a function that `fn` defines may capture a parameter. Stripped bytecode has no names to tell by.
---@param fn function
---@param child any its prototype
---@param parameter integer
---@return boolean
local function captures(fn, child, parameter)
  local name = debug.getlocal(fn, parameter)
  for i = 0, util.funcinfo(child).upvalues - 1 do
    if not name or util.funcuvname(child, i) == name then return true end
  end
  return false
end

---@param fn function|table
---@return { [integer]: integer, others: integer }
local function analyse(fn)
  local info = type(fn) == "function" and util.funcinfo(fn)
  if not (info and info.params) then return { others = reads.VALUES } end
  ---@cast fn function
  local found, pc = { others = info.isvararg and reads.VALUES or reads.NOTHING }, 1
  for i = 1, info.params do
    found[i] = reads.NOTHING
  end
  local function note(parameter, read) found[parameter] = found[parameter] and math.max(found[parameter], read) end
  while pc < info.bytecodes do
    local now = assert(operands_at(fn, pc))
    if asks_metadata(fn, now, operands_at(fn, pc + 1)) then
      note(now.values[3] + 1, reads.METADATA)
      pc = pc + 1
    else
      for i, kind in ipairs(now.kinds) do
        if kind >= BASE and kind <= RBASE then note(now.values[i] + 1, reads.VALUES) end
      end
      for i = 1, now.kinds[3] == FUNCTION and info.params or 0 do
        if captures(fn, util.funck(fn, -now.values[3] - 1), i) then note(i, reads.VALUES) end
      end
    end
    pc = pc + 1
  end
  return found
end

local known = setmetatable({}, { __mode = "k" })

--- What a rule reads of the parameter at a position.
---@param rule function|table
---@param position integer
---@return integer
function reads.of(rule, position)
  known[rule] = known[rule] or analyse(rule)
  return known[rule][position] or known[rule].others
end

return reads
