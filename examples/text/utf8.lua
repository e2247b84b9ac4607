--- Makes whole characters of bytes that arrive in pieces.

local REPLACEMENT = "\239\191\189"

-- The range of the byte after a leading one, where it is not 0x80 to 0xBF.
local LOWEST, HIGHEST = { [0xE0] = 0xA0, [0xF0] = 0x90 }, { [0xED] = 0x9F, [0xF4] = 0x8F }

--- Returns a function that takes the next bytes, or nil at the end, and gives the characters that are complete. What is
--- not UTF-8 becomes U+FFFD.
---@return fun(bytes: string?): string
return function()
  local held, missing, low, high = "", 0, 0, 0

  local function take(char)
    local byte = char:byte()
    if missing > 0 and byte >= low and byte <= high then
      held, missing, low, high = held .. char, missing - 1, 0x80, 0xBF
      return missing == 0 and held or ""
    end
    local broken = missing > 0 and REPLACEMENT or ""
    missing = (byte < 0xC2 or byte > 0xF4) and 0 or byte < 0xE0 and 1 or byte < 0xF0 and 2 or 3
    held, low, high = char, LOWEST[byte] or 0x80, HIGHEST[byte] or 0xBF
    return broken .. (byte < 0x80 and char or missing == 0 and REPLACEMENT or "")
  end

  return function(bytes) return bytes and (bytes:gsub(".", take)) or take("\0"):sub(1, -2) end
end
