--- Pretrained models: reading their files in the forms that Hugging Face uses, and loading them without a copy.
local json = require("dkjson")
local moth = require("moth")

local hub = {}

-- What often stands in a file's place, by how it starts.
local WRONG_FILES = {
  ["^%s*$"] = "it is empty",
  ["^%s*<[!?Hh]"] = "it is a web page, as a failed download leaves; fetch the file again",
  ["^version https://git%-lfs"] = "it is a Git LFS pointer; fetch the file itself with `git lfs pull`",
  ["^\255\254"] = "it is UTF-16 text; save it as UTF-8",
  ["^\254\255"] = "it is UTF-16 text; save it as UTF-8",
}

---@param path string
---@return boolean
function hub.exists(path)
  local file = io.open(path, "rb")
  return file ~= nil and file:close() == true
end

--- The bytes of a file, without a byte-order mark.
---@param path string
---@return string
function hub.read(path)
  local file, fault = io.open(path, "rb")
  if not file then error("cannot open " .. fault, 0) end
  local bytes, reason = file:read("*a")
  file:close()
  if not bytes then error(("cannot read %s: %s"):format(path, reason), 0) end
  bytes = bytes:gsub("^\239\187\191", "")
  for start, cause in pairs(WRONG_FILES) do
    if bytes:find(start) then error(path .. ": " .. cause, 0) end
  end
  return bytes
end

--- An iterator over the lines that are not blank, each trimmed and with its number. LF, CRLF and CR all end a line.
---@param path string
---@return fun(): string?, integer
function hub.lines(path)
  local next_line, number = hub.read(path):gsub("\r+\n", "\n"):gmatch("([^\r\n]*)[\r\n]?"), 0
  return function()
    for line in next_line do
      number = number + 1
      if line:find("%S") then return line:match("^%s*(.*%S)"), number end
    end
    return nil, number
  end
end

---@param path string
---@param text string? that of the file, if it has been read
---@return table
function hub.read_json(path, text)
  text = text or hub.read(path)
  local value, after, fault = json.decode(text)
  if not fault and (type(value) ~= "table" or value[1] ~= nil) then
    fault = "expected a name and a colon for each value"
  end
  if not fault and text:find("%S", after) then fault = "more text follows its closing brace" end
  return fault and error(("%s is no JSON object: %s"):format(path, fault), 0) or value --[[@as table]]
end

---@param value any
---@param least integer
---@return boolean
function hub.is_integer(value, least) return type(value) == "number" and value >= least and value % 1 == 0 end

--- Returns a function that raises unless a setting in a model's config.json is `valid`.
---@param folder string
---@param settings table the config, or a table within it
---@param file string? in place of config.json
---@return fun(name: string, wanted: any, valid: any)
function hub.checker(folder, settings, file)
  return function(name, wanted, valid)
    if valid then return end
    local got = settings[name] == nil and "nothing" or json.encode(settings[name])
    error(("%s/%s: %s must be %s, got %.80s"):format(folder, file or "config.json", name, wanted, got), 0)
  end
end

--- Under this mode a new tensor has a shape but no elements, so a model takes no memory or time to build.
local on_meta = moth.mode({
  name = "on_meta",
  fallback = function(_, call)
    for i, argument in ipairs(call.op.args) do
      if argument.name == "device" then call[i] = "meta" end
    end
    return call:forward()
  end,
})

--- Builds a model around its weights, ready for inference.
---@param class moth.nn.Module
---@param folder string where the config and the weights are from
---@param config table
---@param weights table<string, moth.Tensor>
---@param device string?
---@return moth.nn.Module
function hub.build(class, folder, config, weights, device)
  local model = moth.with(on_meta, function() return class(config):requires_grad_(false) end)
  local ok, fault = pcall(model.load_state_dict, model, weights, { assign = true })
  if not ok then error(("%s/model.safetensors does not fit config.json: %s"):format(folder, fault), 0) end
  return model:to(device or "cpu"):eval()
end

return hub
