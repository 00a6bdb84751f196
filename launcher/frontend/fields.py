"""What the bodies of requests are built from."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from launcher.frontend.errors import invalid, printable

Json = dict[str, Any]
INT32_END = 2**31


def well_formed(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds a lone surrogate, which is not Unicode text") from None
    return text


def plain_json(value: Json) -> Json:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        raise ValueError("it holds a number that is not finite, or is nested too deeply") from None
    well_formed(text)
    return value


Text = Annotated[str, AfterValidator(well_formed)]
PlainJson = Annotated[Json, AfterValidator(plain_json)]


def unsupported(why: str) -> BeforeValidator:
    """For a field that is refused unless it asks for nothing."""

    def refuse(value: object) -> object:
        if value:
            raise ValueError(why)
        return value

    return BeforeValidator(refuse)


Unsupported = Annotated[Any, Field(description="Not supported.")]


class JsonObject(BaseModel):
    # Null means the same as a field left out.
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("it must be an object")
        names = (field.alias or name for name, field in cls.model_fields.items())
        return {name: value[name] for name in names if value.get(name) is not None}


Body = TypeVar("Body", bound=JsonObject)


def validate(kind: type[Body], fields: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(fields)
    except ValidationError as failure:
        error = failure.errors(include_input=False, include_url=False, include_context=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    problem = error["msg"].removeprefix("Value error, ")
    raise invalid(printable(path.removeprefix(".")), problem[0].lower() + problem[1:])
