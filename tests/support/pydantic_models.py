"""Varied pydantic models, and their schemas as people pass them."""

import datetime as dt
import enum
import ipaddress
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic import BaseModel, Field
from pydantic.json_schema import GenerateJsonSchema

Short = Annotated[str, Field(min_length=1, max_length=3)]
Small = Annotated[int, Field(gt=-20, le=99)]


class WithDigits(GenerateJsonSchema):
    """From 2.14 on, pydantic describes a Decimal's string only if it is asked to, as the manual says."""

    def get_decimal_pattern(self, schema):
        return self.build_decimal_pattern(schema)


def schema_of(model, mode="validation"):
    generator = GenerateJsonSchema if model is Ledger else WithDigits
    return pydantic.TypeAdapter(model).json_schema(mode=mode, schema_generator=generator)


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    DARK_GREEN = "green, dark"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Booking(BaseModel):
    day: dt.date
    at: dt.time
    made: pydantic.AwareDatetime
    cancelled: dt.datetime | None = None
    stay: dt.timedelta


class Invoice(BaseModel):
    total: Decimal
    price: Annotated[Decimal, Field(max_digits=5, decimal_places=2)]
    rate: Annotated[Decimal, Field(gt=0, lt=1, decimal_places=3)]
    weight: Annotated[Decimal, Field(max_digits=3)] | None
    share: Annotated[Decimal, Field(max_digits=2, decimal_places=2)]


class Ledger(BaseModel):
    """With the schema that pydantic gives unasked."""

    opening_balance: Decimal
    limit: Decimal | None
    entries: Annotated[list[Decimal], Field(max_length=2)]


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Small = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    born: dt.date | None = None


class Basket(BaseModel):
    kind: Literal["basket"] = "basket"
    holds: list["Pet"] = Field([], max_length=2)


Pet = Annotated[Cat | Dog | Basket, Field(discriminator="kind")]


class Home(BaseModel):
    pet: Pet
    guest: Pet | None


class Palette(BaseModel):
    level: Level
    used: Annotated[set[Colour], Field(min_length=2)]
    counts: dict[Colour, Small]
    flags: frozenset[bool]
    pair: tuple[Literal["x", 1, None], Short]


class Measure(BaseModel):
    chance: Annotated[float, Field(gt=0, lt=1)]
    step: Annotated[float, Field(ge=-3, lt=7, multiple_of=0.25)]
    code: Annotated[str, Field(pattern=r"^\d\D\w\W\s\S$")]
    blob: Annotated[bytes, Field(max_length=3)]
    secret: Annotated[pydantic.SecretStr, Field(max_length=2)]


class Host(BaseModel):
    id: uuid.UUID
    session: pydantic.UUID4
    address: pydantic.IPvAnyAddress
    network: ipaddress.IPv4Network
    wider: ipaddress.IPv6Network


class Links(BaseModel):
    page: pydantic.HttpUrl
    anywhere: pydantic.AnyUrl
    path: Path
    seen: dict[dt.date, bool]
    by_word: dict[Annotated[str, Field(pattern="^[a-z]{2}$")], bool]


BRIEF = [Booking, Invoice, Ledger, Home, Palette, Measure, Host]  # a random model brings these to an end
MODELS = [*BRIEF, Links]
