"""What a server cannot be asked. Nothing heavy is imported here, so that a refusal comes at once."""

from engine.errors import InputError
from engine.methods.facets import PROMPT
from engine.methods.spec import Chain
from engine.requests import Generate, Request

NO_LOG_PROBS = "a chat API does not give the log-probabilities of a prompt's tokens"


def refuse_unless_prompt_method(spec: str) -> None:
    for link in Chain.parse(spec).links:
        changes_nothing = link.method.is_baseline and not link.method.strips
        if not (changes_nothing or link.method.facet is PROMPT):
            raise InputError(
                f"{link.name} acts inside the model, which an endpoint does not expose. "
                "A served model runs native, and methods that cut the prompt, such as truncate"
            )


def servable(request: Request) -> Generate:
    """The same request, unless a server would have to ignore a part of it."""
    if not isinstance(request, Generate):
        raise InputError(f"a served model cannot score a text: {NO_LOG_PROBS}")
    if request.min_new_tokens or request.stop_ids:
        name = "min_new_tokens" if request.min_new_tokens else "stop_ids"
        raise InputError(f"a chat API has no {name}: the server decides which tokens end an output")
    refuse_unless_prompt_method(request.scaling)
    return request
