"""What each client is asked to do. The scripts beside this take a server's URL, and fail with an exception."""

import sys
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel, Field

BASE_URL = f"{sys.argv[1]}/v1"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER_QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
TOO_LONG = [{"role": "user", "content": "word " * 3000}]
RESULT = "It is 17 degrees and sunny in Paris."
SHORT = {"temperature": 0, "max_tokens": 48}


class Capital(BaseModel):
    city: str = Field(max_length=20)
    continent: Literal["Europe", "Asia"]


class Weather(BaseModel):
    """Get the weather in a city."""

    city: str = Field(max_length=20)


@contextmanager
def raising(kind):
    try:
        yield
    except kind as error:
        assert "maximum context length" in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")
