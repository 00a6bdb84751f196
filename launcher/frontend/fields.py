"""What the bodies of requests are built from."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, model_validator

Json = dict[str, Any]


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
