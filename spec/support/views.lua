--- What each view does, in plain Lua, with random arguments.
local reference = require("spec.support.reference")

local integer = reference.integer

jit.off(true, true) -- compiled, Debian 12's string.sub can take a negative end for one beyond the string

local function with(list, dim, value)
  local copy = { unpack(list) }
  copy[dim] = value
  return copy
end

local function inserted(list, dim, value)
  local copy = { unpack(list) }
  table.insert(copy, dim, value)
  return copy
end

local function removed(list, dim)
  local copy = { unpack(list) }
  table.remove(copy, dim)
  return copy
end

--- A dimension or an index, counted from either end.
local function either(position, count) return integer(0, 1) == 0 and position or position - count - 1 end

-- Each takes a shape and one of its dimensions, and gives the op's arguments, the result's shape, and a function from
-- an index of the result to that of its source.
return {
  detach = function(shape)
    return {}, shape, function(index) return index end
  end,
  select = function(shape, dim)
    local at = integer(1, shape[dim])
    local args = { either(dim, #shape), either(at, shape[dim]) }
    return args, removed(shape, dim), function(index) return inserted(index, dim, at) end
  end,
  slice = function(shape, dim)
    local first, last, step = integer(-6, 3), integer(-3, 6), integer(1, 3)
    local chosen = ("123456789"):sub(1, shape[dim]):sub(first, last)
    return { dim, first, last, step },
      with(shape, dim, math.ceil(#chosen / step)),
      function(index) return with(index, dim, tonumber(chosen:sub(1, 1)) + (index[dim] - 1) * step) end
  end,
  narrow = function(shape, dim)
    local start = integer(1, shape[dim])
    local length = integer(0, shape[dim] - start + 1)
    return { dim, either(start, shape[dim]), length },
      with(shape, dim, length),
      function(index) return with(index, dim, index[dim] + start - 1) end
  end,
  unsqueeze = function(shape)
    local dim = integer(1, #shape + 1)
    return { either(dim, #shape + 1) }, inserted(shape, dim, 1), function(index) return removed(index, dim) end
  end,
  squeeze = function(shape, dim)
    local gone = shape[dim] == 1
    return { dim },
      gone and removed(shape, dim) or shape,
      function(index) return gone and inserted(index, dim, 1) or index end
  end,
  transpose = function(shape, dim)
    local other = integer(1, #shape)
    local function swapped(list) return with(with(list, dim, list[other]), other, list[dim]) end
    return { dim, either(other, #shape) }, swapped(shape), swapped
  end,
  permute = function(shape)
    local order, result = reference.permutation(#shape), {}
    for dim, from in ipairs(order) do
      result[dim] = shape[from]
    end
    return { order },
      result,
      function(index)
        local source = {}
        for dim, from in ipairs(order) do
          source[from] = index[dim]
        end
        return source
      end
  end,
  expand = function(shape, dim)
    local result = inserted(with(shape, dim, shape[dim] == 1 and 3 or shape[dim]), 1, 2)
    return { shape[dim] == 1 and result or with(result, dim + 1, -1) }, result, function(index) return index end
  end,
  diagonal = function(shape)
    local offset, last = integer(-2, 2), #shape
    local down, across = math.max(-offset, 0), math.max(offset, 0)
    local size = math.max(math.min(shape[last] - down, shape[1] - across), 0)
    return { offset, -1, 1 },
      with(removed(shape, 1), last - 1, size),
      function(index) return with(inserted(index, 1, index[last - 1] + across), last, index[last - 1] + down) end
  end,
}
