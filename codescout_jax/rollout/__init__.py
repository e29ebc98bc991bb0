"""Play episodes. From the trainer down to the model, each of these calls the next:

rollouts.Rollouts       gives the engine its weights, and shares the groups among hosts
source.AgentSource      hands over a batch of groups; `proxy.source` is the other kind of source
scheduler.Scheduler     decides which task starts when
runner.Runner           plays a group's episodes at once, and retries those that are lost
agent.play              the agent loop of one episode
policies.TokenPolicy    asks the engine for a reply, and records the call

`endpoint` is the policy that `eval` uses for a chat API. It records no tokens, and trains nothing.
"""
