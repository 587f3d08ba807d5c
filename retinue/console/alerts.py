"""Alertmanager's webhook. Each firing of an alert is published once, and so is its end."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from retinue.bulk import each
from retinue.console.access import ClientDependency, Operator
from retinue.console.api import Tenant
from retinue.schemas.errors import Unavailable
from retinue.schemas.values.value import digest

Status = Literal["firing", "resolved"]

_SECONDS = 8

router = APIRouter()


class Alert(BaseModel):
    status: Status | None = None
    labels: dict[str, str]
    annotations: dict[str, str] | None = None
    starts_at: datetime = Field(alias="startsAt")
    url: str = Field("", alias="generatorURL")

    def message(self, status: Status) -> dict[str, Any]:
        """The message to publish.

        Alertmanager sends no id, but an alert's labels and start identify one firing.
        """
        zone = self.starts_at.tzinfo or UTC
        began = round(self.starts_at.replace(tzinfo=zone).timestamp(), 3)
        return {
            "firing": digest(self.labels, began)[:24],
            "name": self.labels.get("alertname", ""),
            "status": self.status or status,
            "host": self.labels.get("host") or self.labels.get("instance", ""),
            "labels": self.labels,
            "annotations": self.annotations or {},
            "starts_at": self.starts_at.isoformat(),
            "url": self.url,
        }


class Group(BaseModel):
    status: Status = "firing"
    alerts: list[Alert]


class Taken(BaseModel):
    published: int = 0
    repeated: int = 0


@router.post("/alerts")
async def take_alerts(
    group: Group, caller: Operator, client: ClientDependency, tenant: Annotated[Tenant, Query()] = None
) -> Taken:
    """Publishes on `alert.firing` and `alert.resolved`. Without Temporal it replies 503, to be sent again."""
    taken, owner = Taken(), caller.tenant_for(tenant)

    async def publish(alert: Alert) -> None:
        message = alert.message(group.status)
        topic, id = f"alert.{message['status']}", f"alert-{message['firing']}-{message['status']}"
        async with asyncio.timeout(_SECONDS):
            sent = await client.publish(
                topic, message, id=id, tenant=owner, sender=caller.name, kind="alert", wait=False
            )
        taken.repeated += sent.duplicate
        taken.published += not sent.duplicate

    try:
        await each(group.alerts, publish, 8)
    except TimeoutError:
        raise Unavailable("Temporal does not answer") from None
    return taken
