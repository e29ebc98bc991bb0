"""The one agent loop."""

import inspect
import math
from collections.abc import Sequence

from codescout_jax.chat.messages import Message
from codescout_jax.envs.protocol import Env, Outcome, Session
from codescout_jax.envs.rewards import TurnTokens, turn_tokens
from codescout_jax.episodes.records import Ending, Episode
from codescout_jax.errors import CodeScoutError
from codescout_jax.rollout.long_issues import IssueLimit
from codescout_jax.rollout.policies import ContextFullError, Policy
from codescout_jax.tasks.task import Task


async def play(
    env: Env,
    task: Task,
    policy: Policy,
    *,
    max_turns: int,
    remind: bool = False,
    issue_limit: IssueLimit | None = None,
) -> Episode:
    """Play and grade one episode. A failure of the infrastructure is raised, never graded."""
    async with env.session(task) as session:
        messages = list(session.messages)
        stats = {}
        if issue_limit:
            messages = list(issue_limit.apply(messages, session.tools, task.problem_statement))
            stats["issue/shortened"] = float(messages != session.messages)

        ending = Ending.TURN_LIMIT
        turns = 0
        while turns < max_turns:
            if remind and turns == max_turns - 1:
                messages.append({"role": "user", "content": env.last_turn_reminder})
            try:
                reply = await policy.reply(messages, session.tools)
            except ContextFullError:
                ending = Ending.CONTEXT_LIMIT
                turns = max(turns, len(policy.calls))  # A reply that was cut off counts too.
                break
            turns += 1
            messages.append(reply.message())
            result = await session.step(reply)
            if isinstance(result, Ending):
                ending = result
                break
            messages += result
        outcome = await grade(session, ending, turns, messages, turn_tokens(policy.calls))

    if hasattr(policy, "cut_replies"):  # A script has no limit on its replies.
        stats["turns/cut"] = float(policy.cut_replies)
    if not math.isfinite(outcome.reward):
        raise CodeScoutError(
            f"The reward of {task.instance_id} is {outcome.reward}. Its parts: {outcome.parts}"
        )
    return Episode(
        task_id=task.instance_id,
        calls=policy.calls,
        messages=messages,
        tools=session.tools,
        ending=ending,
        reward=outcome.reward,
        reward_parts=outcome.parts,
        stats=outcome.stats | stats,
        info=outcome.info | _by_turn(task, outcome, turns),
        answer=outcome.answer,
        untrained=outcome.untrained,
    )


def _by_turn(task: Task, outcome: Outcome, turns: int) -> dict[str, list[float]]:
    earned = [float(reward) for reward in outcome.turn_rewards]
    if len(earned) > turns or not all(map(math.isfinite, earned)):
        raise CodeScoutError(
            f"{task.instance_id} had {turns} turns, and got the turn_rewards {earned}. "
            "Give at most one finite number a turn."
        )
    return {"turn_rewards": earned} if earned else {}


async def grade(
    session: Session,
    ending: Ending,
    turns: int,
    messages: Sequence[Message],
    tokens: Sequence[TurnTokens],
) -> Outcome:
    """A user's session need not take the transcript, or its tokens."""
    offered = {"messages": tuple(messages), "tokens": tokens}
    parameters = inspect.signature(session.grade).parameters
    wanted = {name: value for name, value in offered.items() if name in parameters}
    return await session.grade(ending, turns, **wanted)
