--- Pretrained models: reading their files in the forms that Hugging Face uses, and loading them without a copy.
local json = require("dkjson")
local moth = require("moth")

local hub = {}

---@param path string
---@return string
function hub.read(path)
  local file, fault = io.open(path, "rb")
  if not file then error("cannot open " .. fault, 0) end
  local bytes, reason = file:read("*a")
  file:close()
  return bytes or error(("cannot read %s: %s"):format(path, reason), 0)
end

---@param path string
---@return table
function hub.read_json(path)
  local value, _, fault = json.decode(hub.read(path))
  return type(value) == "table" and value or error(("%s is no JSON object: %s"):format(path, fault or value), 0)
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
---@param config table
---@param weights table<string, moth.Tensor>
---@param device string?
---@return moth.nn.Module
function hub.build(class, config, weights, device)
  local model = moth.with(on_meta, function() return class(config) end)
  model:load_state_dict(weights, { assign = true })
  return model:to(device or "cpu"):requires_grad_(false):eval()
end

return hub
