-- Learns to balance a pole on a cart by proximal policy optimization (PPO). The agent sees no velocities, so its policy
-- is recurrent. All the carts move together, as tensors, in stretches of a few steps. An episode starts only with a
-- stretch, so that the recurrent layer can learn from a whole stretch in one call.
local Agent = require("ppo.agent")
local cartpole = require("ppo.cartpole")
local chart = require("ppo.chart")
local flags = require("flags")
local moth = require("moth")

local parser = flags.parser("Learns cart-pole by PPO with a recurrent policy, and draws the learning curve.")
parser:option("--iterations", "Each plays a stretch of steps, and learns from it.", "100", flags.integer(1))
parser:option("--seed", "Of the random numbers.", "1", flags.integer(0))
parser:option("--picture", "The SVG file to write.", "ppo.svg")
local options = parser:parse()

local CARTS, STRETCH, LONGEST = 128, 25, 500 -- an episode ends after LONGEST steps
local WIDTH, EPOCHS, BATCH = 32, 4, 32 -- a batch has the stretches of so many carts
local DISCOUNT, SMOOTHING = 0.98, 0.95 -- gamma and lambda of the advantages
local REWARD = 1 - DISCOUNT -- for each step, so that values lie from 0 to 1

moth.seed(options.seed)
local agent = Agent(cartpole.FEATURES, cartpole.ACTIONS, WIDTH):to(options.device)
local optimizer = moth.optim.Adam(agent:parameters(), { lr = 5e-3 })
local schedule = moth.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.iterations)
local learn = agent:learner(optimizer)

--- One step of the agent and of every cart. Returns the carts, the agent's state, and a record of the step.
local act = moth.compile(function(carts, state)
  local observations = cartpole.observe(carts):unsqueeze(1)
  local policy, values, remembered = agent(observations, state)
  local actions = policy:sample()
  local record = { observations = observations, actions = actions, log_probs = policy:log_prob(actions) }
  record.values, record.alive = values, carts.alive:unsqueeze(1)
  return cartpole.step(carts, actions[1]), remembered, record
end)

--- Plays a stretch, and estimates each action's advantage from the steps after it.
---@param carts Carts
---@param state moth.Tensor
---@return Carts, moth.Tensor, Experience
local function play(carts, state)
  local experience, steps = { state = state }, {}
  for t = 1, STRETCH do
    carts, state, steps[t] = act(carts, state)
  end
  local advantage, later = 0, select(3, act(carts, state))
  for t = STRETCH, 1, -1 do
    local step = steps[t]
    advantage = REWARD + DISCOUNT * (later.values + SMOOTHING * advantage) * later.alive - step.values
    step.advantages, step.returns, later = advantage, advantage + step.values, step
  end
  for _, name in ipairs({ "observations", "actions", "log_probs", "advantages", "returns", "alive" }) do
    local rows = {}
    for t, step in ipairs(steps) do
      rows[t] = step[name]
    end
    experience[name] = moth.cat(rows)
  end
  local counted = experience.advantages[experience.alive]
  experience.advantages = (experience.advantages - counted:mean()) / (counted:std() + 1e-8)
  return carts, state, experience
end

--- Plays and learns. `lengths` has the length of each cart's last episode, or of its present one if that is longer.
local function iterate(carts, state, lengths)
  local experience
  carts, state, experience = moth.no_grad(play, carts, state)
  for _ = 1, EPOCHS do
    for batch in moth.data.batches(experience, BATCH, { dim = 2 }) do
      moth.scope(learn, batch)
    end
  end
  schedule:step()
  local ended = carts.alive:logical_not():logical_or(carts.age:ge(LONGEST))
  state[{ 1, ended }] = 0
  return cartpole.restart(carts, ended), state, moth.where(ended, carts.age, lengths:maximum(carts.age))
end

local carts = cartpole.new(CARTS, options.device)
local state, lengths = moth.zeros({ 1, CARTS, WIDTH }, { device = options.device }), carts.age
local curve, start = {}, moth.clock()
for i = 1, options.iterations do
  carts, state, lengths = moth.scope(iterate, carts, state, lengths)
  curve[i] = lengths:mean():item()
  if i == 1 or i % 10 == 0 then print(("iteration %d: episodes last %.1f steps"):format(i, curve[i])) end
end
print(("%d steps took %.1f s"):format(options.iterations * STRETCH * CARTS, moth.clock() - start))
chart.write(options.picture, curve, LONGEST, "Steps for which the pole stays up, on average")
print("wrote " .. options.picture)
