"""The tokens of a prompt that is not to be answered, and so need not fit the context."""

from launcher.frontend.chat import Chat, write_chat
from launcher.frontend.model import ServedModel
from launcher.frontend.prompt.tokens import past_the_context, tokenize
from launcher.frontend.request import Continuation, Conversation
from launcher.frontend.spec import check_model_name


def write_unanswered(model: ServedModel, request: Conversation | Continuation) -> Chat | list[int]:
    """A plain prompt's tokens, or a `Chat`, which still needs `with_images`."""
    with past_the_context(model) as roomy:
        if isinstance(request, Conversation):
            return write_chat(roomy, request)
        check_model_name(model, request.options.model)
        [text] = request.prompt
        assert isinstance(text, str)
        return tokenize(roomy, text, "prompt", add_special_tokens=request.add_special_tokens, may_be_empty=True)
