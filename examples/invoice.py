from datetime import date
from decimal import Decimal

from pydantic import BaseModel, Field, field_validator


class Invoice(BaseModel):
    number: str
    seller: str = Field(description="The company that sent the invoice")
    issued: date
    total: Decimal = Field(description="The amount to pay, with tax")

    @field_validator("total")
    @classmethod
    def in_cents(cls, total: Decimal) -> Decimal:
        if total <= 0:
            raise ValueError("the total must be above 0")
        return round(total, 2)
