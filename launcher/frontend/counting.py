"""The tokens of a prompt that is not to be answered, and so need not fit the context."""

from dataclasses import replace

from launcher.frontend.chat import Chat, write_chat
from launcher.frontend.errors import ContextOverflow
from launcher.frontend.model import ServedModel
from launcher.frontend.request import Continuation, Conversation
from launcher.frontend.spec import check_model_name, tokenize

MAX_COUNTED_TOKENS = 1 << 18  # or the context, if that is longer. A tokenizer's memory grows with its text.


def write_unanswered(model: ServedModel, request: Conversation | Continuation) -> Chat | list[int]:
    """A chat has yet to get its images."""
    most = max(MAX_COUNTED_TOKENS, model.max_model_len)
    roomy = replace(model, max_model_len=most + 1)
    try:
        if isinstance(request, Conversation):
            return write_chat(roomy, request)
        check_model_name(model, request.options.model)
        [text] = request.prompt
        assert isinstance(text, str)
        return tokenize(roomy, text, "prompt", add_special_tokens=request.add_special_tokens, may_be_empty=True)
    except ContextOverflow as error:
        demand = f"'{error.param}' takes over {most} tokens, which is too many even to count"
        raise ContextOverflow(model.max_model_len, str(error.param), error.prompt_tokens, demand) from None
