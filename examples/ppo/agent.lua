--- A recurrent actor and critic, and PPO's update of them.
local moth = require("moth")

local nn, Categorical = moth.nn, moth.distributions.Categorical

local CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, MOST_NORM = 0.2, 0.5, 0.01, 0.5

local Agent = nn.Module:extend("Agent")

function Agent:init(features, actions, width)
  self.memory = nn.GRU(features, width)
  self.actor = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, actions))
  self.critic = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
end

--- Gives the distribution of each step's action, the value of its state, and what the agent then remembers.
---@param observations moth.Tensor steps x carts x features
---@param state moth.Tensor 1 x carts x width
---@return moth.Distribution, moth.Tensor, moth.Tensor
function Agent:forward(observations, state)
  local features, remembered = self.memory(observations, state)
  return Categorical({ logits = self.actor(features) }), self.critic(features):squeeze(3), remembered
end

--- What some carts did in a stretch of steps. `state` is the agent's before it, and the rest have a row for each step.
---@class Experience
---@field state moth.Tensor
---@field observations moth.Tensor
---@field actions moth.Tensor
---@field log_probs moth.Tensor of the actions, when they were taken
---@field advantages moth.Tensor
---@field returns moth.Tensor
---@field alive moth.Tensor false for the steps after the end of an episode, which do not count

--- Makes the compiled function that takes one step of the optimizer on a batch, and returns the loss.
---@param optimizer moth.optim.Optimizer
---@return fun(batch: Experience): moth.Tensor
function Agent:learner(optimizer)
  local parameters = self:parameters()
  return moth.compile(function(batch)
    local policy, values = self(batch.observations, batch.state)
    local ratio = (policy:log_prob(batch.actions) - batch.log_probs):exp()
    local gain = moth.minimum(ratio * batch.advantages, ratio:clamp(1 - CLIP, 1 + CLIP) * batch.advantages)
    local losses = VALUE_WEIGHT * (values - batch.returns):square() - gain - ENTROPY_WEIGHT * policy:entropy()
    local loss = (losses * batch.alive):sum() / batch.alive:sum()
    loss:backward()
    moth.optim.clip_grad_norm_(parameters, MOST_NORM)
    optimizer:step()
    optimizer:zero_grad()
    return loss:detach()
  end)
end

return Agent
