"""The token route's two steps: from a request to a prompt, and from that to a stream's source."""

from functools import partial

from msgspec.structs import asdict, replace

from thinkroute.actors.policies.guarantees import CompiledRequirements
from thinkroute.router.models.engine import Engine, TokenJob
from thinkroute.router.models.prompt import TokenPrompt
from thinkroute.router.models.requirements import ignorable
from thinkroute.router.models.source import SharedJobFields, StreamSetup
from thinkroute.router.models.tokens.generation import Generation
from thinkroute.router.models.tokens.plan import Plan
from thinkroute.router.models.tokens.refused import RefusedGrammars
from thinkroute.router.models.tokens.steering import Failover
from thinkroute.router.prompts.renderer import Renderer
from thinkroute.schemas import Options, Request


class TokenRoute:
    """`thinking_budget` is the default for requests, and `retries` is how often a lost reply may continue."""

    def __init__(
        self, renderer: Renderer, thinking_budget: int | None, retries: int, *, rescue: bool
    ) -> None:
        self._renderer = renderer
        self._thinking_budget = thinking_budget
        self._retries = retries
        self._rescue = rescue
        self._refused_grammars = RefusedGrammars()

    def prepare(
        self, request: Request, requirements: CompiledRequirements, engine: Engine, context: int
    ) -> TokenPrompt:
        renderer, ignored = self._renderer, ignorable(engine.unsupported(request))
        rendered = renderer.render(request, context)
        plan = Plan(
            request,
            requirements,
            renderer,
            rendered.phase,
            grammars=engine.grammars,
            budget=self._thinking_budget,
            rescue=self._rescue,
        )
        ids = renderer.continued(rendered, plan.opening, request, context)
        room = context - len(ids)
        return TokenPrompt(
            request=request,
            ids=ids,
            max_tokens=min(request.sampling.max_tokens or room, room),
            ignored=tuple(dict.fromkeys([*rendered.ignored, *ignored])),
            fallbacks=rendered.fallbacks,
            exact_turns=rendered.exact_turns,
            plan=plan,
            awaited=None if request.prefill else renderer.awaited(rendered, plan.opening, request, context),
        )

    def set_up(
        self,
        prompt: TokenPrompt,
        engine: Engine,
        shared: SharedJobFields,
        options: Options,
        stream_interval: int,
    ) -> StreamSetup:
        renderer, steering = self._renderer, prompt.plan.steering(prompt.max_tokens)
        job = TokenJob(
            ids=prompt.ids,
            max_tokens=prompt.max_tokens,
            stop_ids=renderer.stop_ids,
            markers=renderer.markers,
            stream_interval=stream_interval,
            needs_ids=options.tokens,
            logprobs=prompt.request.logprobs,
            **shared,
            **asdict(steering.constraint),
        )
        generation = Generation(
            engine,
            job,
            unprintable=renderer.unprintable_ids,
            encoder=renderer.encoder,
            options=options,
            rules=steering.rules,
            failover=Failover(self._retries),
            refused_grammars=self._refused_grammars,
            length_cause=None if prompt.max_tokens == prompt.request.sampling.max_tokens else "context",
            remember=prompt.awaited and partial(renderer.remember, prompt.request, prompt.awaited, options),
        )
        first_options = replace(options, constrained=True) if steering.constraint.on_answer else options
        return StreamSetup(generation, renderer.dialect, first_options, steering.policies)
