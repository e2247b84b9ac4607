--- Writes the files of released_spec.lua, with the release of Moth that runs it, and is the job that they belong to.
--- usage: moth spec/io/files/released/write.lua FOLDER
local moth = require("moth")

local job = {}

function job.tensors()
  local all = {}
  for dtype in ("bool uint8 int8 int32 int64 float16 float32 float64"):gmatch("%S+") do
    all[dtype] = moth.range(0, 5):view({ 2, 3 }):to(dtype)
  end
  return all
end

--- Its parts, and a step that draws no random numbers.
function job.training(optimizer_name)
  local model = moth.nn.Linear(2, 2, { dtype = "float64" })
  moth.map(model:parameters(), function(t) return t:detach():fill_(0.5) end)
  local options = { lr = 0.1, momentum = optimizer_name ~= "Adam" and 0.9 or nil }
  local optimizer = moth.optim[optimizer_name](model:parameters(), options)
  local function step()
    model(moth.tensor({ 1, 2 }, { dtype = "float64" })):square():sum():backward()
    optimizer:step()
    optimizer:zero_grad()
  end
  return { model = model, optimizer = optimizer, stream = moth.generator(7) }, step
end

local folder = ...
if folder:find("released%.write$") then return job end -- it has been required

local function save(name, content) moth.save(folder .. "/" .. name, content) end

save("tensors.safetensors", job.tensors())
save("tensors.npz", job.tensors())
save("tensor.npy", job.tensors().float32)
for _, name in ipairs({ "SGD", "Adam", moth.optim.RMSprop and "RMSprop" }) do
  local parts, step = job.training(name)
  step()
  moth.rand({ 3 }, { generator = parts.stream })
  save(name .. ".safetensors", parts.optimizer:state_dict())
  save("generator.npy", parts.stream:get_state())
  moth.distributed.save_checkpoint(folder .. "/checkpoint_" .. name .. ".safetensors", parts, 1)
end
if moth.optim.RMSprop then
  local schedule = moth.optim.lr_scheduler.StepLR(job.training("SGD").optimizer, 1, 0.5)
  schedule:step()
  save("schedule.safetensors", schedule:state_dict())
  save("tensors.pt", job.tensors())
  local diverge = require("moth.modes.diverge")()
  moth.with(diverge, job.tensors)
  diverge:save(folder .. "/diverge.txt")
end
